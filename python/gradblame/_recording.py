"""Starts and stops the recorder and its adapters in this process."""

from __future__ import annotations

import atexit
import contextlib
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable
from types import ModuleType

import torch

from . import _native
from ._adapters.ddp import DataParallel
from ._adapters.fsdp import Fsdp1, Fsdp2
from ._adapters.modules import Modules
from ._adapters.optimizers import Optimizers
from ._adapters.patching import Patches
from ._adapters.steps import limit_steps_if_asked
from ._build import BuildError
from ._native import Kind

_MAX_MESSAGE = 2000


class Recording:
    """At most one runs in a process at a time. After stop(), torch is as it was."""

    current: Recording | None = None

    def __init__(self, folder: str, find_existing: bool) -> None:
        self.folder = folder
        self._native = native = _native.load()
        self._patches: list[Patches] = []
        sample = torch.empty(0, device="cpu")
        engine = torch._C._ImperativeEngine.__dict__["run_backward"]
        native.start(folder, _properties(), torch._C.TensorBase, sample, sample._cdata, engine, self._catch_up)
        Recording.current = self
        self._modules = Modules(self._adapter("modules and their names"))
        Optimizers(self._adapter("optimizers"), before_new=self._catch_up)
        data_parallel = DataParallel(self._adapter("DDP and ranks"), self._modules, before_joining=self._resume)
        Fsdp1(self._adapter("FSDP1"), self._modules)
        Fsdp2(self._adapter("FSDP2"), self._modules)
        self._adapter("DeepSpeed").when_imported("deepspeed.runtime.engine", self._watch_deepspeed)
        if find_existing:
            data_parallel.tell_rank()
            self._modules.find_existing()
        limit_steps_if_asked(_stop_at_exit)

    def stop(self, error: BaseException | None = None) -> None:
        """`error` is the exception that ends the program, if any."""
        if self._native.has_file():
            if error is not None:
                self._tell_failure(error)
            for path in self._native.missing_sources():
                self._native.provide_source(path, "".join(linecache.getlines(path)))
        for patches in reversed(self._patches):
            patches.remove()
        self._native.stop()
        Recording.current = None

    def _adapter(self, subject: str) -> Patches:
        self._patches.append(Patches(self._native, subject))
        return self._patches[-1]

    def _watch_deepspeed(self, module: ModuleType) -> None:
        def started(*_: object, **__: object) -> None:
            self._native.emit(Kind.UNOBSERVED, "deepspeed")

        self._adapter("DeepSpeed").watch(module.DeepSpeedEngine, "__init__", before=started)

    def _resume(self) -> None:
        """A forked child gets a trace of its own once it trains."""
        if self._native.lost_in_fork():
            self.stop()
            record_again(self.folder)

    def _catch_up(self) -> None:
        self._resume()
        self._modules.refresh()

    def _tell_failure(self, error: BaseException) -> None:
        frames, link = [], error.__traceback__
        while link is not None:
            frames.append((link.tb_frame.f_code, link.tb_lasti))
            link = link.tb_next
        message = "".join(traceback.format_exception_only(type(error), error)).strip()[:_MAX_MESSAGE]
        self._native.emit(Kind.FAILURE, message, flags=_native.UNCAUGHT, stack=self._native.traceback_stack(frames))


def _properties() -> dict[str, str]:
    return {
        "torch": str(torch.__version__),
        "python": sys.version.split()[0],
        "program": sys.argv[0] if sys.argv else "",
        "working_folder": os.getcwd(),
        "torch_folder": os.path.dirname(torch.__file__) + os.sep,
        "gradblame_folder": os.path.dirname(__file__) + os.sep,
        "stdlib_folder": sysconfig.get_path("stdlib") + os.sep,
    }


def _stop_at_exit() -> None:
    # A multiprocessing worker gets here while its exception is in flight, turned into SystemExit by torch's spawn.
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):
        error = error.__context__ if error.code else None
    if Recording.current is not None:
        Recording.current.stop(error)


def _stop_at_worker_exit() -> None:
    """multiprocessing ends its workers without running exit handlers, or with their exception already handled."""
    import multiprocessing.util

    def register(stop: Callable[[], None]) -> None:
        multiprocessing.util.Finalize(None, stop, exitpriority=0)

    is_starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    if is_starting or multiprocessing.parent_process() is not None:
        register(_stop_at_exit)
    if is_starting:  # A fork server's worker imports the program first, and then drops all finalizers.
        multiprocessing.util.register_after_fork(_stop_at_exit, register)


def _tell_run(folder: str, problem: str) -> None:
    """Leaves the reason where `gradblame run` and `report` find it, and prints it once for all processes."""
    with contextlib.suppress(FileExistsError):
        path = os.path.join(folder, "not-recorded.txt")
        with contextlib.suppress(FileNotFoundError, PermissionError), open(path, "x", encoding="utf-8") as note:
            note.write(problem)
        print(f"gradblame: not recording: {problem}. The program runs without it.", file=sys.stderr, flush=True)


def record_again(folder: str) -> None:
    """Goes on in a new trace, after a fork or after a block that was recorded by itself."""
    Recording(folder, find_existing=True)
    _stop_at_worker_exit()


def record_process(folder: str) -> None:
    """Records from now until the process ends. Whatever goes wrong, the program runs."""
    try:
        if os.environ.get("GRADBLAME_EAGER") == "1":
            torch.compiler.set_stance("force_eager")
        Recording(folder, find_existing=False)
    except Exception as error:
        if Recording.current is not None:
            Recording.current.stop()
        _tell_run(folder, str(error) if isinstance(error, BuildError) else f"the recorder did not start ({error!r})")
        limit_steps_if_asked(_stop_at_exit)
        return
    atexit.register(_stop_at_exit)
    _stop_at_worker_exit()
