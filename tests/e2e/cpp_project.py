"""Builds the C++ samples and tests/native as a user's CMake project, outside the checkout."""

import fcntl
import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from harness import PYTHON, ROOT, Recorded, blamed_line, execute, gradblame, marked_lines

# A folder that keeps the builds from one run of the tests to the next.
KEPT_BUILDS = "GRADBLAME_TEST_BUILDS"
FIND_TORCH = "import importlib.util as u, sys; print(sys.prefix, u.find_spec('torch').submodule_search_locations[0])"


def succeed(command, folder):
    result = execute(command, folder)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result


def torch_options():
    """A wheel keeps LibTorch in the package. Conda keeps it in the environment, and only links to it from there."""
    environment, package = succeed([PYTHON, "-c", FIND_TORCH], ROOT).stdout.split()
    lacks_toolkit = Path(package, "lib/libtorch_cuda.so").exists() and not shutil.which("nvcc")
    cpu_only = [f"-DTorch_DIR={installed_folder()}/cpu_only"] if lacks_toolkit else []
    return [f"-DCMAKE_PREFIX_PATH={environment};{package}", *cpu_only]


def installed_folder():
    return gradblame("cmake-dir", folder=ROOT).stdout.strip()


def installed_package():
    return "-Dgradblame_DIR=" + installed_folder()


def shared_folder(tmp_path_factory, name):
    """The same for all workers of pytest-xdist, so that only one of them builds."""
    base = tmp_path_factory.getbasetemp()
    base = Path(os.environ.get(KEPT_BUILDS) or (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base))
    folder = base / f"{name}-{hashlib.sha256(PYTHON.encode()).hexdigest()[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@dataclass
class Run(Recorded):
    file: str

    def assert_blames(self, kind, cause, marker="BUG"):
        """There is one error or warning, and its own location is a line that the source marks."""
        problems = self.problems()
        assert [(each["kind"], each["cause"]["kind"]) for each in problems] == [(kind, cause)], self.result.stderr
        innermost = {"location": problems[0]["cause"]["location"], "stack": []}
        assert blamed_line(innermost, self.file) in marked_lines(self.source, marker), self.result.stderr
        assert problems[0]["fixes"]
        return problems[0]


class Project:
    def __init__(self, folder, *options):
        self.folder, self.options = folder, options
        self.source, self.built = folder / "source", set()

    def configure(self):
        shutil.copytree(ROOT / "tests/native", self.source, dirs_exist_ok=True)
        shutil.copytree(ROOT / "samples/cpp", self.source / "samples", dirs_exist_ok=True)
        launcher = ["-DCMAKE_CXX_COMPILER_LAUNCHER=ccache"] if shutil.which("ccache") else []
        generator = ["-G", "Ninja"] if shutil.which("ninja") else []
        options = [*torch_options(), *generator, *launcher, *self.options]
        succeed(["cmake", "-S", "source", "-B", "build", *options], self.folder)

    def build(self, *targets):
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self.built:
                self.configure()
            if not self.built.issuperset(targets):
                succeed(["cmake", "--build", "build", "--parallel", 2, "--target", *targets], self.folder)
            self.built.update(targets)
        return self

    def require(self, target, needs):
        """Skips the test if this machine lacks what `target` needs."""
        self.build("gradblame_runtime")
        if target not in succeed(["cmake", "--build", "build", "--target", "help"], self.folder).stdout:
            pytest.skip(f"needs {needs}")
        return self

    def program(self, name):
        self.build(name)
        return next(
            path for path in (self.folder / "build" / name, self.folder / "build/samples" / name) if path.exists()
        )

    def runtime(self):
        return next(self.build("gradblame_runtime").folder.glob("build/**/libgradblame_runtime.so"))

    def text_of(self, file):
        return next(self.source.rglob(file)).read_text()

    def run(self, folder, name, *arguments, file=None):
        """Runs a program under `gradblame run`. The line to blame is in `file`."""
        return self.run_command(folder, [self.program(name), *arguments], file or f"{name}.cpp")

    def run_command(self, folder, command, file):
        return Run(folder, self.text_of(file), gradblame("run", "--", *command, folder=folder), file)


def default_project(tmp_path_factory):
    """An optimised build with debug information, which finds the installed package."""
    folder = shared_folder(tmp_path_factory, "installed")
    return Project(folder, installed_package(), "-DCMAKE_BUILD_TYPE=RelWithDebInfo")


def layers(*names):
    return sorted(f"{name}.{part}" for name in names for part in ("weight", "bias"))


ENCODER = layers("encoder.fc1", "encoder.fc2")
# Of each sample: the finding, its cause and its parameters.
SAMPLES = {
    "detach": ("unused-parameter", "detach", ENCODER),
    "frozen_layer": ("loss-without-grad", "requires-grad-off", sorted(ENCODER + layers("head"))),
    "inplace_write": ("inplace-modification", "inplace-op", []),
    "lost_micro_batches": ("gradient-handling", "gradient-cleared", sorted(ENCODER + layers("head"))),
    "reducer_branch": ("unused-parameter", "branch", layers("extra_head")),
}


def check_sample(project, folder, sample):
    kind, cause, parameters = SAMPLES[sample]
    broken = project.run(folder, sample)
    finding = broken.assert_blames(kind, cause)
    assert sorted(finding["parameters"]) == parameters
    assert f"{sample}.cpp:{finding['cause']['location']['line']}" in broken.result.stderr
    project.run(folder, sample, "--fixed").assert_healthy()
    return finding
