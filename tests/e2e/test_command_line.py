"""Help, version, mistyped words, and the completion scripts in real shells."""

import fcntl
import os
import pty
import re
import shutil
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from harness import GRADBLAME, ROOT, environment, execute, gradblame

# Typed into an interactive shell: ^T prints the line as completed so far, and ends the shell.
SET_UP = {
    "bash": """bind -x '"\\C-t": echo "<$READLINE_LINE>"; exit'""",
    "zsh": 'autoload compinit; compinit -u -D; tell() { echo "<$BUFFER>"; exit }; zle -N tell; bindkey "^T" tell',
}


def test_the_version_is_the_packages(tmp_path):
    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    assert gradblame("--version", folder=tmp_path).stdout == f"gradblame {version}\n"


def test_each_command_has_examples_whose_options_exist(tmp_path):
    top = gradblame("--help", folder=tmp_path).stdout
    names = re.findall(r"^  (\w+) ", top.partition("Subcommands:")[2].partition("Examples:")[0], re.MULTILINE)
    assert {"run", "report", "build", "doctor"} <= set(names)
    pages = {name: gradblame(name, "--help", folder=tmp_path).stdout.partition("Examples:") for name in names}
    assert all(f"gradblame {name}" in examples for name, (_, _, examples) in pages.items())
    for name, words in re.findall(r"gradblame (\w+) (.*)", top + "".join(page[2] for page in pages.values())):
        for option in re.findall(r"(?<!\S)--?[a-z][a-z-]*", words.partition("-- ")[0]):
            assert option in pages[name][0], f"gradblame {name} {words}"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["train.py"], "gradblame run -- python train.py"),
        (["report", "--fromat", "json"], "gradblame report --help"),
        (["doctor", "--python", "/no/python"], "cannot run /no/python"),
    ],
)
def test_a_mistake_gets_advice(tmp_path, words, advice):
    result = gradblame(*words, folder=tmp_path)
    assert result.returncode == 2
    assert advice in result.stderr


@pytest.mark.parametrize("command", ["build", "doctor"])
def test_a_python_without_torch(tmp_path, command):
    execute([sys.executable, "-m", "venv", "--without-pip", "bare"], tmp_path)
    result = gradblame(command, "--python", "bare/bin/python", folder=tmp_path)
    assert result.returncode == 1
    assert "cannot import torch (No module named 'torch'): activate" in result.stdout + result.stderr


def test_text_is_wrapped_to_a_narrow_terminal():
    keyboard, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 60, 0, 0))
    subprocess.run([GRADBLAME, "explain"], stdout=terminal, env=environment(NO_COLOR="1"), check=True)
    lines = os.read(keyboard, 4096).decode().splitlines()
    os.close(terminal)
    os.close(keyboard)
    assert 50 < max(len(line) for line in lines if line.startswith(" ")) <= 60


def complete(shell, typed, folder):
    """The line after a real Tab."""
    start_up = f"{SET_UP[shell]}\nsource <(gradblame completion {shell})\nPS1='ready> '\n"
    (folder / f".{shell}rc").write_text(start_up)
    env = environment(HOME=folder, ZDOTDIR=folder, TERM="xterm", PATH=f"{Path(GRADBLAME).parent}:{os.environ['PATH']}")
    keyboard, terminal = pty.openpty()
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    command = ["timeout", "--foreground", "--signal=KILL", "120", shell, "-i"]
    with (
        subprocess.Popen(command, cwd=folder, env=env, start_new_session=True, **streams),
        open(keyboard, "rb") as screen,
    ):
        os.close(terminal)
        shown = b""
        while b"ready> " not in shown:
            shown += screen.read1()
        os.write(keyboard, f"{typed}\t\x14".encode())
        while not (line := re.search(rb"<(gradblame .*)>", shown)):
            shown += screen.read1()
    return line[1].decode().strip()


@pytest.mark.parametrize("shell", ["bash", "zsh"])
@pytest.mark.parametrize(
    ("typed", "rest"),
    [
        ("gradblame doc", "tor"),
        ("gradblame run --kill", "-on-hang"),
        ("gradblame report --format js", "on"),
        ("gradblame completion z", "sh"),
        ("gradblame run -- gradbla", "me"),
        ("gradblame run -- cat tra", "in.py"),
    ],
)
def test_completion(tmp_path, shell, typed, rest):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "train.py").touch()
    assert complete(shell, typed, tmp_path) == typed + rest
