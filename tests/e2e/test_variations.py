"""Small programs, each with one bug or a healthy near-miss, kept in variations/*.txt.

A program starts at `=== name` and runs after variations/prelude.txt; `train()` is added if it trains nothing itself.
Its header lines say what must be found. Without `finds` it is healthy.

    # finds: KIND CAUSE [PARAMETER...]   the one error or warning, which blames a line marked CAUSE; `a.*` is a's two
    # notes: KIND CAUSE                  the one note
    # not judged: KIND...                what a program without `finds` leaves open
    # says: TEXT / # omits: TEXT         in the printed report
    # under: plain ddp search            run once with each: no wrapper, DDP, DDP with find_unused_parameters
    # ranks: N
    # until: VERSION                     the newest torch that is known to have the bug
    # since: VERSION                     the oldest torch that can run it
    # python: VERSION                    the oldest Python that the program can be recorded on
    # options: OPTION...                 of `gradblame run`
"""

import re
from pathlib import Path

import pytest
import recordings
from harness import blamed_line, gradblame, marked_lines, python_release, record, torch_release

FOLDER = Path(__file__).parent / "variations"
PRELUDE = (FOLDER / "prelude.txt").read_text()


def header(source, key):
    return re.findall(rf"^# {key}: (.*)$", source, re.MULTILINE)


def words(source, key):
    return " ".join(header(source, key)).split()


def release(version):
    return tuple(map(int, version.split(".")))


def variations(paths=None):
    for path in paths or sorted(FOLDER.glob("*.txt")):
        parts = re.split(r"^=== (\w+)\n", path.read_text(), flags=re.MULTILINE)[1:]
        for name, source in zip(parts[::2], parts[1::2]):
            for wrapper in words(source, "under") or ["plain"]:
                yield pytest.param(source, wrapper, id=f"{path.stem}-{name}-{wrapper}")


def program_of(source):
    return PRELUDE + source + ("" if re.search(r"\btrain\(|\.backward\(|\.step\(", source) else "train()\n")


def settings_of(source):
    return {"ranks": int((words(source, "ranks") or [1])[0]), "options": words(source, "options")}


def expanded(patterns):
    return {each.replace("*", name) for each in patterns for name in ("weight", "bias")}


def assert_finds(recorded, kind, cause, *parameters):
    finding = recorded.assert_blames(kind, cause)
    if parameters:
        assert set(finding["parameters"]) == expanded(parameters), recorded.result.stderr
    if victims := marked_lines(recorded.source, "VICTIM"):
        assert blamed_line(finding["victim"]) in victims, recorded.result.stderr


def skip_if_unfit(source, runs_program):
    if any(torch_release() > release(last) for last in words(source, "until")):
        pytest.skip("this torch does not have the bug")
    if runs_program and any(torch_release() < release(each) for each in words(source, "since")):
        pytest.skip("this torch is too old to run it")
    if runs_program and any(python_release() < release(each) for each in words(source, "python")):
        pytest.skip("this Python is too old to record it")


def assert_as_marked(recorded, source):
    if expected := words(source, "finds"):
        assert_finds(recorded, *expected)
    else:
        recorded.assert_healthy(not_judged=words(source, "not judged"))
    if expected := words(source, "notes"):
        notes = [each for each in recorded.report()["findings"] if each["severity"] == "note"]
        assert [[each["kind"], each["cause"]["kind"]] for each in notes] == [expected], recorded.result.stderr
        assert blamed_line(notes[0]["cause"]) in marked_lines(recorded.source, "NOTE"), recorded.result.stderr
    printed = " ".join(recorded.result.stderr.split())
    assert [text for text in header(source, "says") if text not in printed] == [], recorded.result.stderr
    if omitted := header(source, "omits"):  # The program's own errors are printed too, and may say it.
        report = " ".join(gradblame("report", folder=recorded.folder).stdout.split())
        assert [text for text in omitted if text in report] == [], report


@pytest.mark.recorded
@pytest.mark.parametrize(("source", "wrapper"), list(variations()))
def test_variation(tmp_path, source, wrapper):
    skip_if_unfit(source, recordings.current.runs_program)
    assert_as_marked(recordings.replay(tmp_path, program_of(source), wrapper, **settings_of(source)), source)


def has_edit(variation):
    stored = recordings.FOLDER / "variations" / f"{variation.id}.txt"
    return (
        stored.exists()
        and "`gradblame fix --apply" in " ".join(stored.read_text().split())
        and not words(variation.values[0], "python")
    )


@pytest.mark.slow
@pytest.mark.parametrize(("source", "wrapper"), list(filter(has_edit, variations())))
def test_an_edit_leaves_no_problem(tmp_path, source, wrapper):
    edit = record(tmp_path, program_of(source), wrapper, **settings_of(source)).problems()[0]["edit"]
    assert (applied := gradblame("fix", "--apply", "--unsafe", folder=tmp_path)).returncode == 0, applied.stderr
    mended = record(tmp_path, (tmp_path / "train.py").read_text(), wrapper, **settings_of(source))
    assert mended.result.returncode == 0, mended.result.stderr
    if not any(rest in edit["doubt"] for rest in ("may not be the only one", "still get no gradient")):
        mended.assert_healthy()
