"""A folder of files that are slow to make. Any number of processes may ask at once, and any of them may be killed."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import socket
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_ABANDONED_AFTER_S = 24 * 3600


class BuildError(Exception):
    """Says what is missing and what to do about it."""


def usual_folder() -> Path:
    if chosen := os.environ.get("GRADBLAME_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "gradblame"


def _spare_folder() -> Path | None:
    """Stands in for a read-only home. Code is loaded from it, so nobody else may be able to write there."""
    if os.environ.get("GRADBLAME_CACHE"):
        return None
    folder = Path(os.environ.get("TMPDIR") or "/tmp").absolute() / f"gradblame-cache-{os.getuid()}"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022:
            return folder
    return None


def writable_folder() -> Path:
    folder = usual_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if spare := _spare_folder():
            return spare
        raise BuildError(
            f"cannot write the cache folder {folder} ({error.strerror}): set GRADBLAME_CACHE to another"
        ) from None
    return folder


def find(name: str) -> Path | None:
    if os.path.exists(usual_folder() / name):
        return usual_folder() / name
    with contextlib.suppress(BuildError):
        if (path := writable_folder() / name).exists():
            return path
    return None


def first_in_run(subject: str) -> bool:
    """True for one process of a `gradblame run`, and always outside one."""
    try:
        (Path(os.environ["GRADBLAME_RUN"]) / f".{subject}").touch(exist_ok=False)
    except FileExistsError:
        return False
    except (KeyError, OSError):
        pass
    return True


def produce(name: str, make: Callable[[Path], None]) -> Path:
    """The cached file of that name. If there is none, one process calls `make` to write a draft, and the rest wait."""
    if found := find(name):
        return found
    path = writable_folder() / name
    failure = path.with_name(f"{name}.failed")
    failed_earlier = _written_at(failure)
    with _locked(path) as exclusive:
        if path.exists():
            return path
        # A failure stands for those who waited for it and for the rest of its run, or each rank would try in turn.
        tried_in_run = not first_in_run(name)
        if _written_at(failure) is not None and (tried_in_run or _written_at(failure) != failed_earlier):
            raise BuildError(failure.read_text(errors="replace"))
        _sweep(path, exclusive)
        try:
            _make_and_publish(path, make)
        except BuildError as error:
            with contextlib.suppress(OSError):
                failure.write_text(str(error), errors="replace")
            raise
        for spent in (failure, _lock_file(path)):
            spent.unlink(missing_ok=True)
    return path


def _written_at(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _lock_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


@contextlib.contextmanager
def _locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Yields whether the lock is held. The system releases it if its holder is killed.

    Where the file system has no locks each process makes the file, which the rename keeps safe.
    """
    with contextlib.ExitStack() as stack:
        held = False
        with contextlib.suppress(OSError):
            fcntl.flock(stack.enter_context(_lock_file(path).open("a")), fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        yield held


def _scratch_prefix(name: str) -> str:
    return f"{name}.building@{socket.gethostname()}@"


def _sweep(own: Path, exclusive: bool) -> None:
    """Removes what killed processes left. Some cluster file systems lock per machine, so others' drafts get a day."""
    for scratch in own.parent.glob("*.building@*"):
        name = scratch.name.partition(".building@")[0]
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            idle = exclusive if name == own.name else stack.enter_context(_locked(own.with_name(name), wait=False))
            old = time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER_S
            if old or (idle and scratch.name.startswith(_scratch_prefix(name))):
                shutil.rmtree(scratch)


def _make_and_publish(path: Path, make: Callable[[Path], None]) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=_scratch_prefix(path.name)) as scratch:
            draft = Path(scratch) / path.name
            make(draft)
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            draft.replace(path)
    except OSError as error:
        raise BuildError(f"cannot make {path} ({error}): set GRADBLAME_CACHE to another folder") from None
