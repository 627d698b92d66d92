"""Small programs, each with one bug or a healthy near-miss, kept in variations/*.txt. marks.py explains their marks."""

import pytest
import recordings
from harness import gradblame, record
from marks import assert_as_marked, assert_details_as_marked, program_of, settings_of, skip_if_unfit, variations, words


@pytest.mark.recorded
@pytest.mark.parametrize(("source", "wrapper"), list(variations()))
def test_variation(tmp_path, source, wrapper):
    skip_if_unfit(source, recordings.current.runs_program)
    program = program_of(source, recordings.comments_as_recorded())
    recorded = recordings.replay(tmp_path, program, wrapper, **settings_of(source))
    assert_as_marked(recorded, source)
    assert_details_as_marked(recorded, source)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "wrapper"), [each for each in variations() if words(each.values[0], "edit")])
def test_an_edit_leaves_no_problem(tmp_path, source, wrapper):
    skip_if_unfit(source, runs_program=True)
    edit = record(tmp_path, program_of(source), wrapper, **settings_of(source)).problems()[0]["edit"]
    assert (applied := gradblame("fix", "--apply", "--unsafe", folder=tmp_path)).returncode == 0, applied.stderr
    mended = record(tmp_path, (tmp_path / "train.py").read_text(), wrapper, **settings_of(source))
    assert mended.result.returncode == 0, mended.result.stderr
    if not any(rest in edit["doubt"] for rest in ("may not be the only one", "still get no gradient")):
        mended.assert_healthy()
