"""Runs real programs under the real `gradblame`, as a user would."""

import contextlib
import functools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GRADBLAME = os.environ.get("GRADBLAME_PROGRAM") or str(Path(sys.executable).parent / "gradblame")
PYTHON = os.environ.get("GRADBLAME_TEST_PYTHON") or sys.executable
SETTINGS = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "GRADBLAME_KEY": "of the tests"}
TIME_LIMIT_S = int(os.environ.get("GRADBLAME_TEST_LIMIT", "400"))
WARM_PYTHON = ROOT / "tests/e2e/warm_python.py"
WARM_SOCKET = "GRADBLAME_TEST_WARM"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**changes):
    left_out = ("GITHUB_ACTIONS", "NO_COLOR", "PYTHONUNBUFFERED")
    inherited = {name: value for name, value in os.environ.items() if name not in left_out}
    return inherited | SETTINGS | {name: str(value) for name, value in changes.items()}


def start(command, folder, env=None, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE} | options
    words = [str(word) for word in command]
    env = environment(**(env or {}))
    return subprocess.Popen(words, cwd=folder, env=env, text=True, errors="replace", start_new_session=True, **pipes)


def finish(child, stdin=""):
    try:
        out, err = child.communicate(stdin, timeout=TIME_LIMIT_S)
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)
        raise
    return subprocess.CompletedProcess(child.args, child.returncode, out, err)


def execute(command, folder, env=None, stdin=""):
    return finish(start(command, folder, env), stdin)


def gradblame(*arguments, folder, env=None, stdin=""):
    return execute([GRADBLAME, *arguments], folder, env, stdin)


@contextlib.contextmanager
def warm_server(env=None):
    """Gives the address of a Python that has imported torch."""
    with tempfile.TemporaryDirectory() as folder:
        address = os.path.join(folder, "socket")
        server = start([PYTHON, WARM_PYTHON, "--serve", address], folder, env)
        assert server.stdout.readline() == "ready\n", server.stderr.read()
        yield address
        server.kill()
        server.wait()


def launcher(ranks, script="train.py", *arguments, cold=False, env=None):
    """Starts the ranks directly, which saves torchrun's own import of torch. Unless `cold`, they fork a warm Python."""
    if not cold and (address := (env or {}).get(WARM_SOCKET) or os.environ.get(WARM_SOCKET)):
        script, arguments = WARM_PYTHON, (address, script, *arguments)
    if ranks == 1:
        return [PYTHON, script, *arguments]
    return [PYTHON, ROOT / "tests/e2e/launch.py", ranks, free_port(), script, *arguments]


def marked_lines(source, word):
    return {number for number, line in enumerate(source.splitlines(), 1) if re.search(rf"(#|//).*\b{word}\b", line)}


def blamed_line(place, file="train.py"):
    """The innermost line in the program's own file."""
    frames = [place["location"], *place["stack"]] if place and place["location"] else []
    return next((frame["line"] for frame in frames if Path(frame["file"]).name == file), None)


def safety_of(finding):
    """None if it has no edit."""
    return ("safe" if edit["safe"] else "unsafe") if (edit := finding.get("edit")) else None


def changed_lines(finding, side):
    """The lines "before" or "after" its edit, without indents and comments."""
    lines = [change[side] for change in (finding.get("edit") or {}).get("changes", [])]
    return [line.partition("  #")[0].strip() for line in lines if line]


def assert_step_and_edit(finding, step=None, edit=None):
    """`edit` is "safe" or "unsafe", and then the lines that it puts in."""
    found = (safety_of(finding), *changed_lines(finding, "after")) if finding.get("edit") else None
    assert (finding["step"], found) == (step, edit), finding["message"]


@dataclass
class Recorded:
    folder: Path
    source: str
    result: subprocess.CompletedProcess

    def report(self):
        shown = gradblame("report", "--format", "json", folder=self.folder)
        assert shown.returncode == 0, shown.stderr + self.result.stderr
        return json.loads(shown.stdout)

    def problems(self):
        return [finding for finding in self.report()["findings"] if finding["severity"] != "note"]

    def notes(self):
        return [finding for finding in self.report()["findings"] if finding["severity"] == "note"]

    def assert_healthy(self, not_judged=()):
        assert self.result.returncode == 0, self.result.stderr
        assert self.problems() == [], self.result.stderr
        assert [gap["kind"] for gap in self.report()["not_judged"]] == list(not_judged), self.result.stderr

    def assert_silent(self):
        """Healthy, and without a note."""
        self.assert_healthy()
        assert self.notes() == [], self.result.stderr

    def assert_blames(self, kind, cause, marker="CAUSE"):
        """There is one error or warning, and it blames a line that the source marks."""
        problems = self.problems()
        assert [(each["kind"], each["cause"]["kind"]) for each in problems] == [(kind, cause)], self.result.stderr
        assert blamed_line(problems[0]["cause"]) in marked_lines(self.source, marker), self.result.stderr
        assert problems[0]["fixes"]
        return problems[0]


def record(folder, source, *arguments, ranks=1, options=(), env=None, cold=False):
    """Writes `source` to train.py and runs it under `gradblame run`."""
    source = textwrap.dedent(source)
    (folder / "train.py").write_text(source)
    command = launcher(ranks, "train.py", *arguments, cold=cold, env=env)
    return Recorded(folder, source, gradblame("run", *options, "--", *command, folder=folder, env=env))


@functools.cache
def torch_release():
    """Of the Python under test, which need not be the one that runs pytest."""
    asked = execute([PYTHON, "-c", "from importlib.metadata import version; print(version('torch'))"], ROOT)
    return tuple(int(part) for part in asked.stdout.split(".")[:2])


@functools.cache
def python_release():
    return tuple(map(int, execute([PYTHON, "-c", "import sys; print(*sys.version_info[:2])"], ROOT).stdout.split()))


def build_device_thread(folder):
    """The library that, once preloaded, moves each backward to autograd's device thread."""
    ask = "import os, torch; print(os.path.dirname(torch.__file__), int(torch.compiled_with_cxx11_abi()))"
    torch, abi = execute([PYTHON, "-c", ask], ROOT).stdout.split()
    options = [f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
    source, library = Path(__file__).with_name("device_thread.cpp"), folder / "device_thread.so"
    built = execute(["c++", "-std=c++20", "-shared", "-fPIC", source, *options, "-lc10", "-o", library], folder)
    assert built.returncode == 0, built.stderr
    return str(library)
