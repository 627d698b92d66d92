"""Each step's numbers, spikes and `diff --values` in C++."""

import json

import pytest
from cpp_project import default_project
from harness import blamed_line, marked_lines
from step_numbers import rows_of
from two_runs import assert_same, diff


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return default_project(tmp_path_factory)


def run_way(project, folder, way):
    run = project.run(folder, "scenarios", f"way_{way}", file="two_runs.cpp")
    assert run.result.returncode == 0, run.result.stderr
    return run


@pytest.mark.parametrize("way", ["accumulated", "resumed"])
def test_the_same_job(project, tmp_path, way):
    run_way(project, tmp_path, "plain")
    run_way(project, tmp_path, way)
    assert_same(tmp_path)
    assert rows_of(tmp_path)[-1]["step"] == "40"


@pytest.mark.parametrize(
    ("way", "stage", "cause"),
    [
        ("other_factor", "forward", "op"),
        ("wrong_backward", "gradients", "derivative"),
        ("other_decay", "update", "settings"),
        ("resumed_without_moments", "update", "state"),
    ],
)
def test_the_first_difference(project, tmp_path, way, stage, cause):
    run_way(project, tmp_path, "plain")
    run = run_way(project, tmp_path, way)
    found = json.loads(diff(tmp_path, "--format", "json").stdout)["first_difference"]
    assert (found["stage"], found["cause"]) == (stage, cause), found["message"]
    assert cause == "state" or blamed_line(found["places"][0], run.file) in marked_lines(run.source, way)


def test_numbers_and_a_spike(project, tmp_path):
    run = run_way(project, tmp_path, "spike")
    rows, norms = rows_of(tmp_path), [float(line) for line in run.result.stdout.split()]
    assert [float(row["gradient_norm"]) for row in rows] == pytest.approx(norms, rel=1e-4)
    assert [float(row["clipped_gradient_norm"]) for row in rows] == pytest.approx(
        [min(each, 1) for each in norms], rel=1e-4
    )
    assert {row["learning_rate"] for row in rows} == {"0.001"}
    [note] = run.notes()
    assert (note["kind"], note["step"], "Clipping held it" in note["context"]) == ("gradient-spike", 25, True)
