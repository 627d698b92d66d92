"""Each step's numbers, spikes and `diff --values`, where the readings come late."""

import pytest
import step_numbers
from two_runs import OTHER, SAME, assert_other, assert_same, cases, record_both


@pytest.fixture
def record(cuda):
    def lagging(folder, source, *arguments, ranks=1, **options):
        cuda.needs(ranks)
        return cuda.record_moved(folder, source, *arguments, lags=True, ranks=ranks, **options)

    return lagging


@pytest.mark.parametrize("name", step_numbers.NUMBERS)
def test_numbers(record, tmp_path, name):
    step_numbers.check_numbers(record, tmp_path, name)


@pytest.mark.parametrize("name", ["held", "inside", "rank", "last", "resumed"])
def test_spikes(record, tmp_path, name):
    step_numbers.check_spike(record, tmp_path, name)


@pytest.mark.parametrize("runs", cases(SAME, ["ddp_accumulated", "fsdp2", "scaler", "bfloat16", "resumed", "light"]))
def test_the_same_job(record, tmp_path, runs):
    record_both(record, tmp_path, runs)
    assert_same(tmp_path)


@pytest.mark.parametrize(
    "case", cases(OTHER, ["other_head", "same_shard", "leaking_mask", "wrong_backward", "other_rate", "moments_lost"])
)
def test_the_first_difference(record, tmp_path, case):
    record_both(record, tmp_path, case[0])
    assert_other(tmp_path, *case[1:])
