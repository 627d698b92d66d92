"""The other ways to build a C++ program with the runtime."""

import shutil

import pytest
from cpp_project import SAMPLES, Project, check_sample, default_project, shared_folder, succeed, torch_options
from harness import ROOT

pytestmark = pytest.mark.slow

# Disabling what the analyzer needs shows that a subdirectory builds the runtime alone.
AS_SUBDIRECTORY = [f"-DGRADBLAME_CHECKOUT={ROOT}"] + [
    f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("fmt", "CLI11", "nlohmann_json", "PkgConfig")
]
VARIANTS = {
    "debug": ["-DCMAKE_BUILD_TYPE=Debug", "-DPROGRAM_OPTIONS="],
    "release": ["-DCMAKE_BUILD_TYPE=Release", "-DPROGRAM_OPTIONS=-g1;-fno-pie", "-DCMAKE_EXE_LINKER_FLAGS=-no-pie"],
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_samples_with_the_checkout_as_a_subdirectory(tmp_path_factory, tmp_path, variant):
    project = Project(shared_folder(tmp_path_factory, variant), *AS_SUBDIRECTORY, *VARIANTS[variant]).build(*SAMPLES)
    for sample in SAMPLES:
        check_sample(project, tmp_path, sample)


def test_a_built_program_is_recorded_through_preloading(tmp_path_factory, tmp_path):
    project = default_project(tmp_path_factory)
    command = [
        "env",
        f"LD_PRELOAD={project.runtime()}",
        "sh",
        "-c",
        '"$0" no_grad',
        project.program("scenarios_unlinked"),
    ]
    project.run_command(tmp_path, command, "training.cpp").assert_blames("unused-parameter", "no-grad", "no_grad")


def test_the_runtime_is_a_project_of_its_own(tmp_path):
    copy = tmp_path / "with space"
    for folder in ("runtime", "trace"):
        shutil.copytree(ROOT / folder, copy / folder)
    configure = ["cmake", "-S", copy / "runtime", "-B", "build", *torch_options()]
    assert "direct NCCL calls are not recorded" in succeed([*configure, "-DGRADBLAME_NCCL=OFF"], tmp_path).stdout
    assert "gradblame_runtime" in succeed(["cmake", "--build", "build", "--target", "help"], tmp_path).stdout
