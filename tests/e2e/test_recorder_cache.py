"""Whatever keeps the recorder from being built, the program runs, and the user reads one message that says why.

A build takes a minute, so CXX is a script that logs its calls and hands out the recorder that the real compiler made.
"""

import os
import shutil
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from harness import GRADBLAME, PYTHON, execute, finish, gradblame, launcher, record, start

PROGRAM = "import torch\ntorch.nn.Linear(2, 1)(torch.ones(2)).sum().backward()\nprint('trained')\n"
COMPILER = """#!/bin/sh
case " $* " in *" -E "* | " --version ") exit 0 ;; esac
for output; do :; done
echo "$output" >>{folder}/calls
touch "$output"
while [ -e {folder}/hold ]; do sleep 0.1; done
if [ -e {folder}/fail ]; then echo "ops.cpp:1: error: planted" >&2; exit 1; fi
case $output in *.so) cp '{recorder}' "$output" ;; esac
"""
UNWRITABLE = "/dev/null/home"  # Permissions would not stop root.


@dataclass
class Machine:
    folder: Path
    env: dict

    def builds(self):
        calls = self.folder / "calls"
        return len({Path(line).parent for line in calls.read_text().splitlines()}) if calls.exists() else 0

    def cached(self):
        return sorted(path.suffix for path in (self.folder / "cache").iterdir())

    def run(self, ranks=1, cold=False, **changes):
        run = record(self.folder, PROGRAM, ranks=ranks, cold=cold, env=self.env | changes)
        assert (run.result.returncode, run.result.stdout.count("trained")) == (0, ranks), run.result.stderr
        return run.result.stderr

    def recorded_processes(self):
        return len(list(max(self.folder.glob("gradblame-out/run-*")).glob("*.gbt")))

    def assert_refused(self, said, reason):
        refusals = [line for line in said.splitlines() if "not recording" in line]
        assert len(refusals) == 1 and reason in refusals[0], said
        assert "Traceback" not in said
        assert self.recorded_processes() == 0

    def tool(self, *words, **changes):
        return gradblame(*words, "--python", PYTHON, folder=self.folder, env=self.env | changes)


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    built = gradblame("build", "--python", PYTHON, folder=tmp_path_factory.getbasetemp())
    assert built.returncode == 0, built.stderr
    return Path(built.stdout.strip())


@pytest.fixture
def machine(tmp_path, recorder):
    compiler = tmp_path / "compiler"
    compiler.write_text(COMPILER.format(folder=tmp_path, recorder=recorder))
    compiler.chmod(0o755)
    return Machine(tmp_path, {"CXX": compiler, "GRADBLAME_CACHE": tmp_path / "cache"})


def python_says(expression):
    return execute([PYTHON, "-c", f"import importlib.util, sys; print({expression})"], "/").stdout.strip()


def torch_labelled(version, folder):
    """The installed torch, but for its version. Returns the folder for PYTHONPATH."""
    real = Path(python_says("importlib.util.find_spec('torch').origin")).parent
    copy = folder / version / "torch"
    copy.mkdir(parents=True)
    for entry in real.iterdir():
        if entry.name == "__pycache__":
            shutil.copytree(entry, copy / entry.name)
        elif entry.name != "version.py":
            (copy / entry.name).symlink_to(entry)
    (copy / "version.py").write_text((real / "version.py").read_text() + f"\n__version__ = {version!r}\n")
    return copy.parent


def test_sixteen_processes_race_and_one_builds(machine):
    said = machine.run(ranks=16)
    assert (machine.builds(), said.count("building the recorder")) == (1, 1)
    assert machine.recorded_processes() == 16
    assert machine.cached() == [".so"]


def test_killed_builds_block_nobody_and_leave_nothing(machine):
    (machine.folder / "hold").touch()
    (machine.folder / "train.py").write_text(PROGRAM)
    for attempt in (1, 2):
        job = start([GRADBLAME, "run", "--", *launcher(1, cold=True)], machine.folder, machine.env)
        while machine.builds() < attempt:
            assert job.poll() is None, job.stderr.read()
            time.sleep(0.05)
        os.killpg(job.pid, signal.SIGKILL)
        finish(job)
        assert len(list(machine.folder.glob("cache/*building*"))) == 1
    (machine.folder / "hold").unlink()
    machine.run()
    assert machine.recorded_processes() == 1
    assert machine.cached() == [".so"]


def test_a_failed_build_is_tried_once_in_a_run_and_again_in_the_next(machine):
    (machine.folder / "fail").touch()
    machine.assert_refused(machine.run(ranks=4), "error: planted")
    assert machine.builds() == 1
    assert "planted" in next(machine.folder.glob("cache/*.log")).read_text()
    (machine.folder / "fail").unlink()
    machine.run()
    assert machine.recorded_processes() == 1
    assert machine.cached() == [".so"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"CXX": "", "PATH": "/nowhere"}, "there is no C++ compiler: install g++"),
        ({"CXX": "g++-0"}, "CXX names g++-0, which does not exist"),
        ({"CXX": "false"}, "false cannot compile C++20"),
        ({"GRADBLAME_CACHE": UNWRITABLE}, f"cannot write the cache folder {UNWRITABLE}"),
    ],
    ids=["no-compiler", "wrong-cxx", "old-compiler", "unwritable-cache"],
)
def test_what_is_missing_is_said_once(machine, changes, reason):
    machine.assert_refused(machine.run(ranks=2, **changes), reason)


def test_without_pythons_headers(machine):
    home = machine.folder / "python"
    home.mkdir()
    (home / "lib").symlink_to(Path(python_says("sys.base_prefix")) / "lib")
    said = machine.run(cold=True, PYTHONHOME=home, PYTHONPATH=python_says("':'.join(sys.path[1:])"))
    machine.assert_refused(said, f"Python's headers are not in {home}")


def test_a_read_only_home_gets_a_private_temporary_cache(machine):
    homeless = {"GRADBLAME_CACHE": "", "XDG_CACHE_HOME": "", "HOME": UNWRITABLE, "TMPDIR": machine.folder}
    assert machine.run(ranks=2, **homeless).count(f"as {UNWRITABLE}/.cache/gradblame cannot be written") == 1
    assert "building" not in machine.run(**homeless)
    assert machine.recorded_processes() == 1
    next(machine.folder.glob("gradblame-cache-*")).chmod(0o777)
    machine.assert_refused(machine.run(**homeless), "set GRADBLAME_CACHE")


def test_a_shipped_cache_needs_no_compiler(machine):
    built = machine.tool("build", "--cache", "prepared")
    assert Path(built.stdout.strip()).parent == machine.folder / "prepared"
    (machine.folder / "prepared").rename(machine.folder / "cache")
    machine.run(CXX="g++-0")
    assert machine.recorded_processes() == 1


def test_half_a_recorder_is_not_loaded(machine, recorder):
    (machine.folder / "cache").mkdir()
    (machine.folder / "cache" / recorder.name).write_bytes(recorder.read_bytes()[:50_000])
    machine.assert_refused(machine.run(), "gradblame build --force")
    assert machine.tool("build", "--force").returncode == 0
    machine.run()
    assert machine.recorded_processes() == 1


def test_the_doctor_lists_every_problem(machine):
    shown = machine.tool("doctor", CXX="g++-0", GRADBLAME_CACHE=UNWRITABLE)
    assert shown.returncode == 1
    assert [line.split()[1] for line in shown.stdout.splitlines() if line.startswith("problem")] == [
        "compiler",
        "cache",
    ]


def test_a_torch_that_is_too_old(machine):
    said = machine.run(cold=True, PYTHONPATH=torch_labelled("2.5.1", machine.folder))
    machine.assert_refused(said, "torch 2.5.1 is not supported: gradblame needs torch 2.6 or later")
    assert machine.builds() == 0


def test_an_upgrade_to_an_untested_torch_rebuilds_tests_and_warns(machine):
    assert "warning" not in machine.run()
    said = machine.run(cold=True, PYTHONPATH=torch_labelled("2.99.0", machine.folder))
    assert said.count("warning: torch 2.99.0 is newer than") == 1, said
    assert machine.builds() == 2
    assert machine.recorded_processes() == 1
    assert machine.cached() == [".passed", ".so", ".so"]


def test_a_recorder_that_crashes_on_an_untested_torch_never_enters_the_program(machine, recorder):
    crashing = machine.folder / "crashing.so"
    source = "[[gnu::constructor]] void crash() { __builtin_trap(); }"
    assert execute(["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", crashing], "/", stdin=source).returncode == 0
    machine.env["CXX"].write_text(COMPILER.format(folder=machine.folder, recorder=crashing))
    said = machine.run(cold=True, PYTHONPATH=torch_labelled("2.99.0", machine.folder))
    machine.assert_refused(said, "the self-test fails on it (its program ended with status")
