"""Proves the recorder on this torch, in another process, before it is let into the user's."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from . import _build, _cache
from .__main__ import PROGRAM
from ._cache import BuildError

_SAMPLE = Path(__file__).with_name("_self_test_sample.py")
_TIME_LIMIT_S = 600
# The sample is no rank of the user's job, and no part of the user's recording.
_NOT_INHERITED = re.compile(r"GRADBLAME(?!_CACHE$).*|(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_.*|(TORCHELASTIC|SLURM|OMPI)_.*")


def vouch_for_torch() -> None:
    """A torch newer than any tested must pass the self-test once, and then gets a warning in each run."""
    if not _build.is_untested_torch() or os.environ.get("GRADBLAME_SELF_TEST") == "0":
        return
    newest = ".".join(map(str, _build.NEWEST_TESTED_TORCH))
    untested = f"torch {torch.__version__} is newer than {newest}, the newest that this gradblame was tested with"

    def attest(draft: Path) -> None:
        if problem := first_problem():
            raise BuildError(
                f"{untested}, and the self-test fails on it ({problem}): "
                "upgrade gradblame, or set GRADBLAME_SELF_TEST=0 to record all the same"
            )
        draft.touch()

    _cache.produce(f"{_build.cache_key()}.passed", attest)
    if _cache.first_in_run("untested-torch"):
        _build.say(f"warning: {untested}. The self-test passed, so it is used")


def first_problem() -> str | None:
    """Records a program with known faults, and compares the diagnosis with the lines that it marks."""
    with tempfile.TemporaryDirectory(prefix="gradblame-self-test-") as folder:
        shutil.copyfile(_SAMPLE, Path(folder) / "sample.py")  # Lines inside the package are never blamed.
        try:
            ran = _gradblame(folder, "run", "--", sys.executable, "sample.py")
        except subprocess.TimeoutExpired:
            return "its program hung"
        if ran.returncode != 0:
            return f"its program ended with status {ran.returncode}"
        shown = _gradblame(folder, "report", "--format", "json")
    if shown.returncode != 0:
        return shown.stderr.strip().removeprefix("gradblame: ")
    report = json.loads(shown.stdout)
    if report["not_judged"]:
        return str(report["not_judged"][0]["message"])
    problems = [finding for finding in report["findings"] if finding["severity"] != "note"]
    found = {(each["cause"]["kind"], (each["cause"]["location"] or {}).get("line")) for each in problems}
    lines = enumerate(_SAMPLE.read_text().splitlines(), 1)
    planted = {(line.partition("# fault: ")[2], number) for number, line in lines if "# fault: " in line}
    if missed := planted - found:
        return f"it missed a planted {min(missed)[0]}"
    return "it blamed a healthy line" if found != planted else None


def _gradblame(folder: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    env = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    env.update(GRADBLAME_SELF_TEST="0", GLOO_SOCKET_IFNAME="lo", PYTHONPATH=search_path)
    env.update(GRADBLAME_CACHE=str(_build.recorder_library().parent))
    return subprocess.run(
        [PROGRAM, *arguments],
        cwd=folder,
        env=env,
        input="",
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_TIME_LIMIT_S,
    )
