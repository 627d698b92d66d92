"""Tells the exceptions that the program aims at itself from the recorder's own errors.

Python runs a signal handler in whatever code is running, the recorder's too, and what it raises comes out there.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import signal
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType

_FOLDER = os.path.dirname(__file__) + os.sep


def _was_given(frame: FrameType, interrupted: FrameType) -> bool:
    """A handler's last argument is the frame that it interrupts."""
    arguments = inspect.getargvalues(frame)
    values = [arguments.locals.get(name) for name in arguments.args]
    rest = arguments.locals.get(arguments.varargs or "")
    return any(value is interrupted for value in (*values, *(rest if isinstance(rest, tuple) else ())))


def _code_of(handler: object) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def is_interrupt(error: BaseException) -> bool:
    """A signal handler raised it, or another thread threw it into this one."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    if any(frame.f_code in handlers or _was_given(frame, caller) for caller, frame in zip(frames, frames[1:])):
        return True
    is_foreign = type(error).__module__.partition(".")[0] not in ("builtins", "torch", "gradblame")
    return is_foreign and frames[-1].f_code.co_filename.startswith(_FOLDER)


@contextlib.contextmanager
def ignoring(*errors: type[Exception]) -> Iterator[None]:
    """As contextlib.suppress, which would also take a handler's TimeoutError for an OSError."""
    try:
        yield
    except errors as error:
        if is_interrupt(error):
            raise
