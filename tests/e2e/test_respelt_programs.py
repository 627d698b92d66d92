"""A verdict is about what a program does, and not about its spelling or the step in which its fault begins."""

import hashlib

import pytest
from harness import blamed_line, marked_lines, record
from marks import code_of, expanded, header, program_of, settings_of, skip_if_unfit, variations, words
from respelling import HEALTHY_STEPS, begun_late, can_begin_late, reworded

SEED = "1"
SAMPLE_SIZES = {"reworded": 24, "late": 16}
ALL_PARAMETERS = expanded(["a.*", "b.*", "c.*"])


def cases(way):
    for each in variations():
        source = each.values[0]
        if way != "late" or can_begin_late(code_of(source)):
            yield pytest.param(way, *each.values, id=f"{way}-{each.id}")


def sample(way):
    """By digest, so that a new program changes one choice at most. Those that hang or compile take too long."""
    quick = [each for each in cases(way) if not any(word in each.values[1] for word in ("--kill-on-hang", "compile"))]
    return sorted(quick, key=lambda each: hashlib.sha256((SEED + each.id).encode()).digest())[: SAMPLE_SIZES[way]]


def expected_of(source, is_late):
    """Whether it is a note, its kind and cause, and the word that marks its line. None if there is nothing to find."""
    if is_late and len(other := words(source, "when late")) == 2:
        return False, *other, "CAUSE"
    if finds := words(source, "finds"):
        kind, cause, *parameters = finds
        # Staged training is healthy. Where DDP raises on the cut, the finding has a step, and stays an error.
        others_learn = not words(source, "step") and expanded(parameters) != ALL_PARAMETERS
        if is_late and kind == "unused-parameter" and others_learn:
            return True, "idle-parameter", cause, "CAUSE"
        return is_late and words(source, "when late") == ["note"], kind, cause, "CAUSE"
    notes = header(source, "notes")
    return (True, *notes[0].split()[:2], "NOTE") if notes else None


def assert_verdict_stays(run, source, is_late):
    report, expected = run.report(), expected_of(source, is_late)
    problems = [each for each in report["findings"] if each["severity"] != "note"]
    if not words(source, "finds"):
        assert (run.result.returncode, [each["message"] for each in problems]) == (0, []), run.result.stderr
    if expected is None or {gap["kind"] for gap in report["not_judged"]} - set(words(source, "not judged")):
        return
    is_note, kind, cause, marker = expected
    findings = problems or [each for each in report["findings"] if is_note and each["kind"] == kind]
    found = [(each["severity"] == "note", each["kind"], each["cause"]["kind"]) for each in findings]
    assert found == [(is_note, kind, cause)], run.result.stderr
    assert blamed_line(findings[0]["cause"]) in marked_lines(run.source, marker), run.result.stderr
    if is_late:
        assert findings[0]["step"] == HEALTHY_STEPS + int((words(source, "step") or [1])[0]), run.result.stderr


def check(folder, way, source, wrapper):
    skip_if_unfit(source, runs_program=True)
    program = begun_late(code_of(source)) if way == "late" else reworded(program_of(source))
    assert_verdict_stays(record(folder, program, wrapper, **settings_of(source)), source, way == "late")


@pytest.mark.parametrize(("way", "source", "wrapper"), [each for way in SAMPLE_SIZES for each in sample(way)])
def test_a_sample_keeps_its_verdicts(tmp_path, way, source, wrapper):
    check(tmp_path, way, source, wrapper)


@pytest.mark.slow
@pytest.mark.parametrize(("way", "source", "wrapper"), [each for way in SAMPLE_SIZES for each in cases(way)])
def test_every_program_keeps_its_verdict(tmp_path, way, source, wrapper):
    check(tmp_path, way, source, wrapper)
