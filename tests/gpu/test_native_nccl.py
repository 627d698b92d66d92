"""A C++ program that trains on GPUs and calls the real NCCL itself."""

import shutil

import pytest
from cpp_project import default_project, layers
from harness import execute, gradblame


@pytest.fixture(scope="module")
def gpus(cuda):
    if not cuda.is_real:
        pytest.skip("the stand-in cannot run a program that nvcc built")
    return cuda.gpus


@pytest.fixture(scope="module")
def project(gpus, tmp_path_factory):
    if not (shutil.which("cmake") and shutil.which("nvcc")):
        pytest.skip("needs CMake and the CUDA Toolkit")
    return default_project(tmp_path_factory).require("nccl_on_gpu", "the CUDA Toolkit and NCCL")


def test_healthy_calls_are_recorded_and_give_the_same_sums(project, gpus, tmp_path):
    ranks = min(gpus, 2)
    run = project.run(tmp_path, "nccl_on_gpu", "cuda", ranks, "--fixed", file="nccl_by_hand.cpp")
    run.assert_healthy()
    plain = execute([project.program("nccl_on_gpu"), "cuda", ranks, "--fixed"], tmp_path, {"GRADBLAME": 0})
    assert run.result.stdout.count(f"sum {3 * ranks}\n") == plain.stdout.count(f"sum {3 * ranks}\n") == ranks
    events = gradblame("dump", min(tmp_path.glob("gradblame-out/run-1/process-*.gbt")), folder=tmp_path).stdout
    assert events.count("nccl::allreduce_") == 6


def test_ranks_that_give_nccl_different_gradients_are_found(project, gpus, tmp_path):
    if gpus < 2:
        pytest.skip("NCCL needs a GPU for each of two ranks")
    run = project.run(tmp_path, "nccl_on_gpu", "cuda", 2, file="nccl_by_hand.cpp")
    assert sorted(run.assert_blames("rank-divergence", "branch")["parameters"]) == layers("head", "spare_head")
