"""The marked programs get on a device what they get on a CPU. See tests/e2e/test_variations.py for the marks."""

from pathlib import Path

import pytest
from test_variations import FOLDER, assert_as_marked, program_of, settings_of, skip_if_unfit, variations

OF_VALUES = [FOLDER / "non_finite.txt", FOLDER / "vanishing.txt"]
# These need what only a CPU has: numpy's view of a tensor, gloo's sends, or a compiler that the stand-in lacks.
HOST_ONLY = ("ZZZ",)
SAMPLED_EVERY = 1


def portable(programs):
    return [each for each in programs if not any(text in each.values[0] for text in HOST_ONLY)]


def check(cuda, folder, source, wrapper, lags):
    skip_if_unfit(source, runs_program=True)
    assert_as_marked(cuda.record_moved(folder, program_of(source), wrapper, lags=lags, **settings_of(source)), source)


@pytest.mark.parametrize(("source", "wrapper"), portable(variations([*OF_VALUES, Path(__file__).with_name("late.txt")])))
def test_values(cuda, tmp_path, source, wrapper, lags):
    check(cuda, tmp_path, source, wrapper, lags)


OTHERS = portable(variations(sorted(set(FOLDER.glob("*.txt")) - set(OF_VALUES))))


@pytest.mark.parametrize(("source", "wrapper"), OTHERS[::SAMPLED_EVERY])
def test_a_sample_of_the_others(cuda, tmp_path, source, wrapper):
    check(cuda, tmp_path, source, wrapper, lags=True)
