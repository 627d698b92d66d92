"""Ends a program from inside its training loop, also if it then waits for a thread that only the loop's end stops."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

_GRACE_S = 5.0
_BETWEEN_LOOKS_S = 0.1
_MODULES_THAT_WAIT = ("threading", "queue", "concurrent", "multiprocessing")


def _main_thread_waits() -> bool:
    """A program that is busy saving its work in a `finally` is left to do so."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _MODULES_THAT_WAIT


def _flush_files() -> None:
    gc.unfreeze()  # Frozen objects are not listed.
    for each in gc.get_objects():
        if issubclass(type(each), io.IOBase):
            with contextlib.suppress(Exception):
                if each.writable():
                    each.flush()


def _ready_thread(work: Callable[[], None], start: threading.Event) -> threading.Thread:
    """Started ahead of time, since a Python that is shutting down starts no thread."""

    def wait_and_work() -> None:
        start.wait()
        work()

    thread = threading.Thread(target=wait_and_work, daemon=True)
    thread.start()
    return thread


class EarlyExit:
    def __init__(self) -> None:
        self._stages: list[tuple[threading.Event, threading.Thread]] = []

    @property
    def has_begun(self) -> bool:
        return bool(self._stages)

    def begin(self) -> NoReturn:
        """As sys.exit(0) in the main thread would."""
        for work in (atexit._run_exitfuncs, _flush_files):
            start = threading.Event()
            self._stages.append((start, _ready_thread(work, start)))
        threading.Thread(target=self._force_if_stuck, daemon=True).start()
        if threading.current_thread() is not threading.main_thread():
            main = ctypes.c_ulong(threading.main_thread().ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(SystemExit))
        raise SystemExit(0)

    def force(self) -> NoReturn:
        for child in multiprocessing.active_children():
            child.terminate()
        for start, thread in self._stages:
            start.set()
            thread.join(_GRACE_S)
        os._exit(0)

    def _force_if_stuck(self) -> None:
        waiting_since = time.monotonic()
        while time.monotonic() - waiting_since < _GRACE_S:
            time.sleep(_BETWEEN_LOOKS_S)
            if not _main_thread_waits():
                waiting_since = time.monotonic()
        self.force()
