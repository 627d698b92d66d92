"""Records one block of this process and the processes that it starts, also while another recording is going on."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

# First, because under `gradblame run` this import starts the recorder, which imports the modules below.
import torch.distributed as dist

from . import _existing, _native
from ._build import BuildError
from ._interrupts import ignoring
from ._recording import Recording, record_again
from ._results import GradblameError

_BOOT_FOLDER = str(Path(__file__).parent / "_boot")


def is_one_of_several_ranks() -> bool:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size() > 1
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def folder_to_share(source: bool) -> Path | None:
    """A rank's recording is never interrupted: its collectives would no longer line up with the other ranks'."""
    if not (Recording.current and is_one_of_several_ranks()):
        return None
    if not source and os.environ.get("GRADBLAME_NO_SOURCE") != "1":
        raise GradblameError("this rank is already being recorded with its source. Give `gradblame run` --no-source")
    return Path(Recording.current.folder)


def _recorder() -> _native.Native:
    try:
        return _native.load()
    except BuildError as error:
        raise GradblameError(str(error)) from None


def create_run_folder(output: Path) -> Path:
    try:
        return Path(_recorder().create_run_folder(str(output)))
    except OSError as error:
        raise GradblameError(f"cannot write to {output}: {error.strerror}. Give record() another folder") from None


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    previous = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if os.environ.get(name) == value:
            os.environ.pop(name) if previous is None else os.environ.update({name: previous})


def _copy_traces(source: Path, target: Path) -> None:
    numbers = itertools.count(1)
    for trace in sorted(source.glob("process-*.gbt"), key=lambda path: (len(path.name), path.name)):
        for number in numbers:
            with contextlib.suppress(FileExistsError):
                with (target / f"process-{number}.gbt").open("xb") as copy, trace.open("rb") as original:
                    shutil.copymode(trace, copy.name)
                    shutil.copyfileobj(original, copy)
                break


@contextlib.contextmanager
def _instead_of_outer_recording(folder: Path) -> Iterator[None]:
    """A process has one recorder. The outer recording gets the block's traces, and then goes on in a new one."""
    outer = Recording.current
    if outer is not None:
        outer.stop()
    try:
        yield
    finally:
        target = outer.folder if outer is not None else os.environ.get("GRADBLAME_RUN")
        if target and os.path.isdir(target):
            with ignoring(OSError):
                _copy_traces(folder, Path(target))
        if outer is not None:
            record_again(outer.folder)


@contextlib.contextmanager
def recording_into(folder: Path, source: bool, values: str | None, light: bool) -> Iterator[None]:
    search_path = os.pathsep.join(filter(None, [_BOOT_FOLDER, os.environ.get("PYTHONPATH")]))
    failure = None
    with (
        _instead_of_outer_recording(folder),
        _variable("PYTHONPATH", search_path),
        _variable("GRADBLAME_RUN", str(folder)),
        contextlib.nullcontext() if source else _variable("GRADBLAME_NO_SOURCE", "1"),
        _variable("GRADBLAME_VALUES", values) if values else contextlib.nullcontext(),
        _variable("GRADBLAME_LIGHT", "1") if light else contextlib.nullcontext(),
    ):
        try:
            Recording(str(folder), _existing.living())
            yield
        except (Exception, KeyboardInterrupt) as error:
            failure = error
            raise
        finally:
            if Recording.current is not None:
                Recording.current.stop(failure)
            del failure  # Its traceback holds this frame, and with it the block's tensors.
