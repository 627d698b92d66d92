"""Reads the marked programs of variations/*.txt, and holds a run against their marks.

A program starts at `=== name` and runs after variations/prelude.txt; `train()` is added if it trains nothing itself.
Its header lines say what must be found. Without `finds` it is healthy. They are taken out before the program runs, so
a change to them needs no new recording, unless it changes how the program is run.

    # finds: KIND CAUSE [PARAMETER...]   the one error or warning, which blames a line marked CAUSE; `a.*` is a's two
    # step: N                            its step; without this it has none
    # edit: safe / # edit: unsafe        its edit, and whether that is proved safe; without this it has none
    # takes out: LINE / # puts in: LINE  each line that the edit changes, without its indent and comment
    # notes: KIND CAUSE [STEP]           once for each note; without this there is none. It blames a line marked NOTE
    # not judged: KIND...                what the report leaves open; without this, nothing
    # when late: note                    begun after healthy steps, it may be a later stage, and is only a note
    # when late: KIND CAUSE              or it is this warning, on the same line
    # says: TEXT / # omits: TEXT         in the printed report
    # under: plain ddp search            run once with each: no wrapper, DDP, DDP with find_unused_parameters
    # ranks: N
    # until: VERSION                     the newest torch that is known to have the bug
    # since: VERSION                     the oldest torch that can run it
    # python: VERSION                    the oldest Python that the program can be recorded on
    # options: OPTION...                 of `gradblame run`

A mark that holds for some wrappers only names them: `# step under ddp search: 1`.
"""

import re
from pathlib import Path

import pytest
from harness import blamed_line, changed_lines, gradblame, marked_lines, python_release, safety_of, torch_release

FOLDER = Path(__file__).parent / "variations"
PRELUDE = (FOLDER / "prelude.txt").read_text()
KEYS = "finds|step|edit|takes out|puts in|notes|not judged|when late|says|omits|under|ranks|until|since|python|options"
MARK = re.compile(rf"^# ({KEYS})(?: under((?: plain| ddp| search)+))?: (.*)\n", re.MULTILINE)


def header(source, key):
    return [text for found, _, text in MARK.findall(source) if found == key]


def words(source, key):
    return " ".join(header(source, key)).split()


def release(version):
    return tuple(map(int, version.split(".")))


def marked_for(wrapper, source):
    return MARK.sub(lambda mark: mark[0] if wrapper in (mark[2] or wrapper).split() else "", source)


def variations(paths=None):
    for path in paths or sorted(FOLDER.glob("*.txt")):
        parts = re.split(r"^=== (\w+)\n", path.read_text(), flags=re.MULTILINE)[1:]
        for name, source in zip(parts[::2], parts[1::2]):
            for wrapper in words(source, "under") or ["plain"]:
                yield pytest.param(marked_for(wrapper, source), wrapper, id=f"{path.stem}-{name}-{wrapper}")


def code_of(source):
    code = MARK.sub("", source)
    return code + ("" if re.search(r"\btrain\(|\.backward\(|\.step\(", code) else "train()\n")


def program_of(source, comments=""):
    return PRELUDE + comments + code_of(source)


def settings_of(source):
    return {"ranks": int((words(source, "ranks") or [1])[0]), "options": words(source, "options")}


def skip_if_unfit(source, runs_program):
    if any(torch_release() > release(last) for last in words(source, "until")):
        pytest.skip("this torch does not have the bug")
    if runs_program and any(torch_release() < release(each) for each in words(source, "since")):
        pytest.skip("this torch is too old to run it")
    if runs_program and any(python_release() < release(each) for each in words(source, "python")):
        pytest.skip("this Python is too old to record it")


def expanded(patterns):
    return {each.replace("*", name) for each in patterns for name in ("weight", "bias")}


def assert_finds(recorded, kind, cause, *parameters):
    finding = recorded.assert_blames(kind, cause)
    if parameters:
        assert set(finding["parameters"]) == expanded(parameters), recorded.result.stderr
    if victims := marked_lines(recorded.source, "VICTIM"):
        assert blamed_line(finding["victim"]) in victims, recorded.result.stderr


def assert_as_marked(recorded, source):
    """The verdict, which is the same on a device."""
    if expected := words(source, "finds"):
        assert_finds(recorded, *expected)
    else:
        recorded.assert_healthy(not_judged=words(source, "not judged"))
    if expected := [each.split()[:2] for each in header(source, "notes")]:
        notes = recorded.notes()
        assert [[each["kind"], each["cause"]["kind"]] for each in notes] == expected, recorded.result.stderr
        if (lines := marked_lines(recorded.source, "NOTE")) or not words(source, "finds"):
            assert {blamed_line(each["cause"]) for each in notes} <= lines, recorded.result.stderr
    printed = " ".join(recorded.result.stderr.split())
    assert [text for text in header(source, "says") if text not in printed] == [], recorded.result.stderr
    if omitted := header(source, "omits"):  # The program's own errors are printed too, and may say it.
        report = " ".join(gradblame("report", folder=recorded.folder).stdout.split())
        assert [text for text in omitted if text in report] == [], report


def assert_details_as_marked(recorded, source):
    """Step, edit, notes and gaps. Both sides are written as marks, so that a failure shows the line to write."""
    report = recorded.report()
    found = {"step": [], "edit": [], "notes": [], "not judged": [gap["kind"] for gap in report["not_judged"]]}
    for finding in report["findings"]:
        step = [] if finding["step"] is None else [str(finding["step"])]
        if finding["severity"] == "note":
            found["notes"].append(" ".join([finding["kind"], finding["cause"]["kind"], *step]))
            continue
        found["step"] += step
        found["edit"] += filter(None, [safety_of(finding)])
        if header(source, "takes out") or header(source, "puts in"):
            found |= {"takes out": changed_lines(finding, "before"), "puts in": changed_lines(finding, "after")}
    marked = {key: (words if key == "not judged" else header)(source, key) for key in found}
    assert as_marks(found) == as_marks(marked), recorded.result.stderr


def as_marks(values):
    return [f"# {key}: {text}" for key, texts in values.items() for text in texts]
