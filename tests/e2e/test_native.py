"""C++ programs that link gradblame::runtime get the right names and lines."""

import pytest
from cpp_project import ENCODER, SAMPLES, check_sample, default_project, layers
from harness import execute, gradblame, marked_lines

SPARE = layers("encoder.spare")
# Scenario: its file, the finding, its cause and its parameters.
BUGS = {
    "cloned": ("modules.cpp", "unused-parameter", "never-called", SPARE),
    "filled_late": ("modules.cpp", "optimizer-mismatch", "not-in-optimizer", layers("0")),
    "moved": ("modules.cpp", "unused-parameter", "never-called", SPARE),
    "outlived": ("modules.cpp", "unused-parameter", "never-called", SPARE),
    "part_trained": ("modules.cpp", "unused-parameter", "never-called", SPARE),
    "assembled": ("modules.cpp", "unused-parameter", "never-called", SPARE),
    "assigned_tensor": ("members.cpp", "unused-parameter", "parameter-replaced", ["head.weight"]),
    "assigned_module": ("members.cpp", "optimizer-mismatch", "parameter-replaced", ["bias", "weight"]),
    "unregistered_tensor": ("members.cpp", "optimizer-mismatch", "not-in-optimizer", ["Parameter@members.cpp:39"]),
    "nothing_registered": ("members.cpp", "optimizer-mismatch", "not-in-optimizer", ["bias", "weight"]),
    "unregistered_module": ("members.cpp", "optimizer-mismatch", "not-in-optimizer", ["bias", "weight"]),
    "cast_after_registering": ("members.cpp", "optimizer-mismatch", "parameter-replaced", ["gain"]),
    "blob": ("members.cpp", "unused-parameter", "left-autograd", ENCODER),
    "no_grad": ("training.cpp", "unused-parameter", "no-grad", ENCODER),
    "nested_grad_mode": ("training.cpp", "unused-parameter", "no-grad", ENCODER),
    "data": ("training.cpp", "unused-parameter", "data", ENCODER),
    "item": ("training.cpp", "unused-parameter", "left-autograd", ENCODER),
    "second_caller": ("training.cpp", "unused-parameter", "detach", ENCODER),
    "custom_function": ("training.cpp", "unused-parameter", "custom-function", ENCODER),
    "cut_after_function": ("training.cpp", "unused-parameter", "no-grad", ENCODER),
    "early_step": ("training.cpp", "inplace-modification", "optimizer-step", ["fc2.weight"]),
    "forgotten_head": ("training.cpp", "optimizer-mismatch", "not-in-optimizer", layers("head")),
    "frozen_after_reducer": ("distributed.cpp", "unused-parameter", "requires-grad-off", ENCODER),
    "unarmed": ("distributed.cpp", "unsynced-gradients", "no-sync", sorted(ENCODER + layers("head"))),
    "skipped_step": ("distributed.cpp", "rank-divergence", "backward-skipped", []),
    "crossed_layers": ("distributed.cpp", "rank-divergence", "branch", layers("left", "right")),
}
WITHOUT_TWIN = {"nested_grad_mode", "second_caller", "cut_after_function"}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return default_project(tmp_path_factory)


@pytest.mark.parametrize("sample", SAMPLES)
def test_sample_is_blamed_and_its_twin_is_not(project, tmp_path, sample):
    check_sample(project.build(*SAMPLES), tmp_path, sample)


def test_the_rank_that_took_the_branch_is_named(project, tmp_path):
    run = project.run(tmp_path, "reducer_branch")
    assert [rank["rank"] for rank in run.report()["ranks"]] == [0, 1]
    assert run.problems()[0]["cause"]["ranks"] == [1]
    assert "DDP" not in run.result.stderr.partition("error[")[2]
    assert gradblame("check", folder=tmp_path).returncode == 1


def test_the_victim_of_a_write_is_a_line_of_the_program(project, tmp_path):
    victim = project.run(tmp_path, "inplace_write").problems()[0]["victim"]["location"]
    assert victim["function"] == "EncoderImpl::forward"
    assert "torch::tanh(" in project.text_of("model.h").splitlines()[victim["line"] - 1]


@pytest.mark.parametrize("sample", ["detach", "reducer_branch"])
def test_recording_changes_no_result(project, tmp_path, sample):
    plain = execute([project.program(sample), "--fixed"], tmp_path, {"GRADBLAME": 0})
    recorded = project.run(tmp_path, sample, "--fixed").result
    assert plain.stdout and sorted(recorded.stdout.splitlines()) == sorted(plain.stdout.splitlines())


@pytest.mark.slow
@pytest.mark.parametrize("scenario", BUGS)
def test_scenario_is_blamed_and_its_twin_is_not(project, tmp_path, scenario):
    file, kind, cause, parameters = BUGS[scenario]
    run = project.run(tmp_path, "scenarios", scenario, file=file)
    finding = run.assert_blames(kind, cause, scenario)
    assert "Python" not in run.result.stderr and "__init__" not in run.result.stderr
    assert sorted(finding["parameters"]) == parameters
    if scenario not in WITHOUT_TWIN:
        project.run(tmp_path, "scenarios", scenario, "--fixed").assert_healthy()


@pytest.mark.slow
def test_a_module_that_is_cloned_after_its_optimizer_is_one_finding(project, tmp_path):
    run = project.run(tmp_path, "scenarios", "cloned_late", file="modules.cpp")
    assert len(run.assert_blames("optimizer-mismatch", "not-in-optimizer", "cloned_late")["parameters"]) == 4
    assert "They are a copy, which is made here" in run.result.stderr
    project.run(tmp_path, "scenarios", "cloned_late", "--fixed").assert_healthy()


@pytest.mark.slow
def test_inference_with_grad_mode_on_is_blamed_and_its_twin_is_not(project, tmp_path):
    project.run(tmp_path, "scenarios", "streaming", file="training.cpp").assert_blames(
        "graph-kept", "kept-tensor", "streaming"
    )
    project.run(tmp_path, "scenarios", "streaming", "--fixed").assert_healthy(not_judged=["no-backward"])


@pytest.mark.slow
def test_callers_of_one_line_are_told_apart(project, tmp_path):
    run = project.run(tmp_path, "scenarios", "second_caller", file="training.cpp")
    own = [frame for frame in run.problems()[0]["cause"]["stack"] if frame["file"].endswith("training.cpp")]
    assert own[1]["line"] in marked_lines(run.source, "CALLER")


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["ownership", "optimizers", "by_hand"])
def test_healthy_scenario_runs_as_without_the_runtime(project, tmp_path, scenario):
    run = project.run(tmp_path, "scenarios", scenario)
    run.assert_healthy()
    plain = execute([project.program("scenarios_unlinked"), scenario], tmp_path)
    assert (plain.returncode, plain.stdout) == (0, run.result.stdout)


@pytest.mark.slow
def test_annotations_name_the_loss_and_step_and_excuse_a_layer(project, tmp_path):
    said = project.run(tmp_path, "scenarios", "annotated").result.stderr
    assert "warning[unused-parameter]" in said and '"pre-training"' in said and '"reconstruction"' in said
    project.run(tmp_path, "scenarios", "annotated", "--fixed").assert_healthy()
    assert "only for inference" in gradblame("report", folder=tmp_path).stdout
    assert gradblame("check", folder=tmp_path).returncode == 0


@pytest.mark.slow
def test_annotations_need_no_runtime(project, tmp_path):
    result = execute([project.program("scenarios_unlinked"), "annotated", "--fixed"], tmp_path)
    assert (result.returncode, result.stderr, list(tmp_path.iterdir())) == (0, "", [])
