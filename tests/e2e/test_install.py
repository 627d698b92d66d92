"""Each way to install, tried from outside the checkout. The quick tests take the wheel that is in dist/."""

import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from harness import ROOT, Recorded, execute, launcher
from test_core import training

BROKEN = training("return self.head(self.body(x).detach())  # CAUSE")
C_LIBRARY = re.compile(r"ld-linux.*|lib(c|m|dl|rt|pthread|util)\.so\..*")


def succeed(command, folder, env=None):
    result = execute(command, folder, env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip_install(source, folder, *options):
    """Into a new environment without torch. Returns its gradblame."""
    succeed([sys.executable, "-m", "venv", "--without-pip", "env"], folder)
    succeed([sys.executable, "-m", "pip", "--python", "env/bin/python", "install", *options, source], folder)
    return folder / "env/bin/gradblame"


def assert_diagnoses(program, folder):
    (folder / "train.py").write_text(BROKEN)
    result = execute([program, "run", "--", *launcher(2)], folder)
    assert "error[unused-parameter]" in result.stderr
    Recorded(folder, BROKEN, result).assert_blames("unused-parameter", "detach")
    assert execute([program, "check"], folder).returncode == 1


def libraries_of(program):
    return [Path(path) for path in re.findall(r"(/\S+) \(0x", succeed(["ldd", program], "/"))]


@pytest.fixture(scope="module")
def wheel():
    return next(ROOT.glob("dist/gradblame-*.whl"), None) or pytest.skip("there is no wheel in dist/: run `make wheel`")


@pytest.fixture(scope="module")
def package(wheel, tmp_path_factory):
    """The installed wheel, in a folder where it has recorded a broken program."""
    folder = tmp_path_factory.mktemp("wheel")
    assert_diagnoses(pip_install(wheel, folder, "--no-index"), folder)
    return next(folder.glob("env/lib/*/site-packages/gradblame"))


def test_the_wheel_requires_nothing_so_pip_leaves_torch_alone(wheel):
    with zipfile.ZipFile(wheel) as archive:
        metadata = archive.read(next(name for name in archive.namelist() if name.endswith("/METADATA")))
    assert b"Requires-Dist" not in metadata


def test_every_library_but_the_c_library_is_bundled_with_its_notice(package):
    needed = [path for path in libraries_of(package / "bin/gradblame") if not C_LIBRARY.fullmatch(path.name)]
    assert {path.resolve().parent for path in needed} == {package / "lib"}
    sources = dict(re.findall(r"^lib/(\S+): (.+)", (package / "licenses/INDEX.txt").read_text(), re.MULTILINE))
    for path in needed:
        assert list((package / "licenses" / sources[path.name]).iterdir()), path


def test_the_wheel_draws_on_a_machine_that_has_only_the_c_library(package, tmp_path):
    if execute(["unshare", "--map-root-user", "true"], tmp_path).returncode != 0:
        pytest.skip("this user may not make a namespace")
    shutil.copytree(package, tmp_path / "gradblame")
    shutil.copytree(package.parents[4] / "gradblame-out", tmp_path / "gradblame-out")
    for path in libraries_of(package / "bin/gradblame"):
        if C_LIBRARY.fullmatch(path.name):
            (tmp_path / path.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, tmp_path / path.relative_to("/"))
    alone = ["unshare", "--map-root-user", f"--root={tmp_path}", "/gradblame/bin/gradblame"]
    # Without /proc the loader must be told where the program is.
    picture = succeed([*alone, "report", "--format", "svg"], tmp_path, {"LD_ORIGIN_PATH": "/gradblame/bin"})
    assert "<path" in picture and "detach" in picture


@pytest.mark.usefixtures("wheel")
def test_cmake_install(tmp_path):
    """With the wheel's compiler and a folder beside the wheel's, ccache has every object already."""
    build, settings = ROOT / "build-install", (ROOT / "build-wheel/CMakeCache.txt").read_text()
    compiler = re.search(r"^CMAKE_CXX_COMPILER:\w+=(.*)", settings, re.MULTILINE)[1]
    succeed(
        [
            "cmake",
            "-S",
            ROOT,
            "-B",
            build,
            "-G",
            "Ninja",
            f"-DCMAKE_CXX_COMPILER={compiler}",
        ],
        tmp_path,
    )
    succeed(["cmake", "--build", build], tmp_path)
    succeed(["cmake", "--install", build, "--prefix", "made"], tmp_path)
    prefix = (tmp_path / "made").rename(tmp_path / "moved")
    assert_diagnoses(prefix / "bin/gradblame", tmp_path)
    assert (prefix / "lib/gradblame/cmake/gradblameConfig.cmake").exists()
    assert "complete " in (prefix / "share/bash-completion/completions/gradblame").read_text()
    assert (prefix / "share/zsh/site-functions/_gradblame").read_text().startswith("#compdef")


@pytest.mark.slow
def test_pip_install_from_git(tmp_path):
    assert_diagnoses(pip_install(f"git+file://{ROOT}", tmp_path), tmp_path)


@pytest.mark.slow
def test_pip_install_from_the_source_distribution(tmp_path):
    succeed([sys.executable, "-m", "uv", "build", "--sdist", "--out-dir", tmp_path], ROOT)
    assert_diagnoses(pip_install(next(tmp_path.glob("*.tar.gz")), tmp_path), tmp_path)
