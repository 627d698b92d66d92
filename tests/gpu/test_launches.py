"""A small model's step is bound by its launches, which the stand-in counts."""

import json

import harness
import pytest


@pytest.mark.parametrize(("workload", "most"), [("encoder", 1.05), ("llama", 1.15)])
def test_a_steady_step_has_few_more_launches_and_no_wait(stand_in, tmp_path, workload, most):
    env = stand_in.env | {"STAND_IN_COUNT": 1}
    program = harness.launcher(1, harness.ROOT / "bench/launches.py", workload, env=env)

    def counts(*recorder):
        result = harness.execute([*recorder, *program], tmp_path, env)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    plain, default = counts(), counts(harness.GRADBLAME, "run", "--")
    light = counts(harness.GRADBLAME, "run", "--light", "--")
    assert plain["kernel"] < default["kernel"] <= most * plain["kernel"]
    assert light["kernel"] <= 1.01 * plain["kernel"]
    assert default["wait"] == light["wait"] == plain["wait"]
