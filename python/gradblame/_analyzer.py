"""Asks the bundled program, so that Python and the command line can never disagree."""

from __future__ import annotations

import json
import linecache
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .__main__ import PROGRAM
from ._results import GradblameError


def _cell_names() -> dict[str, str]:
    """A notebook compiles each cell under a made-up file name, which tells its user nothing."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name_cell = getattr(getattr(shell, "compile", None), "format_code_name", None)
    return {path: cell[1] for path in list(linecache.cache) if (cell := name_cell(path))} if name_cell else {}


def _with_cell_names(text: str) -> str:
    for path, name in _cell_names().items():
        text = text.replace(path, name).replace(os.path.basename(path), name)
    return text


def _execute(arguments: Sequence[str], folder: str | None = None) -> subprocess.CompletedProcess[str]:
    environment = {name: value for name, value in os.environ.items() if name != "GITHUB_ACTIONS"}
    try:
        with tempfile.TemporaryDirectory(prefix="gradblame-") as cells:
            for path in _cell_names():
                Path(cells, os.path.basename(path)).write_text("".join(linecache.getlines(path)), "utf-8", "replace")
            return subprocess.run(
                [PROGRAM, *arguments],
                cwd=folder,
                env=environment | {"GRADBLAME_CELLS": cells},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
            )
    except OSError as error:
        raise GradblameError(f"cannot run {PROGRAM}: {error}") from None


def _failure(result: subprocess.CompletedProcess[str]) -> GradblameError:
    said = result.stderr.strip().removeprefix("gradblame: ")
    return GradblameError(said or f"{PROGRAM} ended with {result.returncode}")


def _selection(run_folder: Path, job: str) -> list[str]:
    """Through the output folder, which also holds the run folders of ranks that recorded by themselves."""
    return ["--job", job, str(run_folder.parent)] if re.fullmatch(r"run-\d+", run_folder.name) else [str(run_folder)]


def report(run_folder: Path, job: str, format: str) -> str:
    result = _execute(["report", "--quote", f"--format={format}", *_selection(run_folder, job)])
    if result.returncode != 0:
        raise _failure(result)
    return _with_cell_names(result.stdout)


def check(run_folder: Path, options: Sequence[str], working_folder: str | None = None) -> tuple[dict[str, Any], str]:
    """The verdict as JSON and as text."""
    with tempfile.TemporaryDirectory(prefix="gradblame-") as scratch:
        verdict = Path(scratch, "verdict.json")
        arguments = ["check", "--quote", "--format=json", f"--output={verdict}", *options]
        result = _execute([*arguments, *_selection(run_folder, run_folder.name)], working_folder)
        if not verdict.exists():
            raise _failure(result)
        return json.loads(_with_cell_names(verdict.read_text(encoding="ascii"))), _with_cell_names(result.stdout)


def _toml_value(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + toml_pairs(value, ", ") + "}"
    if isinstance(value, (str, int, float)):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, (Sequence, set, frozenset)):
        return "[" + ", ".join(map(_toml_value, value)) + "]"
    raise TypeError(f"a setting is text, a number, a list or a dict, and not {value!r}")


def toml_pairs(settings: Mapping[str, object], separator: str = "\n") -> str:
    pairs = ((key.replace("_", "-"), value) for key, value in settings.items() if value is not None)
    return separator.join(f"{_toml_value(key)} = {_toml_value(value)}" for key, value in pairs)
