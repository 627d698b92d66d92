"""`gradblame diff --values`."""

import pytest
from harness import record
from two_runs import OTHER, SAME, assert_other, assert_same, cases, record_both


@pytest.mark.parametrize("runs", cases(SAME))
def test_one_job_is_the_same_however_it_is_run(tmp_path, runs):
    record_both(record, tmp_path, runs)
    assert_same(tmp_path)


@pytest.mark.parametrize("case", cases(OTHER))
def test_the_first_difference_is_told(tmp_path, case):
    record_both(record, tmp_path, case[0])
    assert_other(tmp_path, *case[1:])
