"""Starts and stops the recorder and its adapters in this process."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import sysconfig
from collections.abc import Callable

import torch

from . import _existing, _native
from ._adapters.branches import Branches, can_watch_branches
from ._adapters.compiled import Compiled
from ._adapters.ddp import DataParallel
from ._adapters.deepspeed import DeepSpeed
from ._adapters.endings import status_of, tell_failure, watch_endings
from ._adapters.fsdp import Fsdp1, Fsdp2
from ._adapters.gradient_scales import GradientScales
from ._adapters.modules import Modules
from ._adapters.optimizers import Optimizers
from ._adapters.patching import AdapterPatches
from ._adapters.sources import supply_sources
from ._adapters.steps import step_limit
from ._build import BuildError
from ._interrupts import ignoring, is_interrupt
from ._native import FailureScope

# A look at every module is made for the first few optimizers, and then ever more rarely, as it is for backwards.
_OPTIMIZERS_WITH_FULL_REFRESH = 16
_BACKWARDS_BETWEEN_LOOKS_AT_FROZEN = 64


def _is_power_of_two(count: int) -> bool:
    return count & (count - 1) == 0


class Recording:
    """At most one runs in a process at a time. After stop(), torch is as it was."""

    current: Recording | None = None

    def __init__(self, folder: str, existing: list[object] | None = None) -> None:
        """`existing` is given unless recording begins with the program."""
        self.folder = folder
        self._native = native = _native.load()
        self._patches: list[AdapterPatches] = []
        self._backwards = self._optimizers = 0
        self._supply_sources = self._adapter("source text").guarded(supply_sources)
        sample = torch.empty(0, device="cpu")
        engine = torch._C._ImperativeEngine.__dict__["run_backward"]
        before_backward = self._adapter("backwards").guarded(self._before_backward)
        native.start(folder, _properties(), torch._C.TensorBase, sample, sample._cdata, engine, before_backward)
        Recording.current = self
        self._modules = Modules(self._adapter("modules and their names"))
        optimizers = Optimizers(self._adapter("optimizers"), before_new=self._before_optimizer)
        self._read_weights = optimizers.before_backward
        GradientScales(self._adapter("clipping and loss scaling"))
        ranks = self._adapter("DDP and ranks")
        data_parallel = DataParallel(ranks, self._modules, before_joining=self._resume)
        self._tell_members = ranks.guarded(data_parallel.tell_members)
        Fsdp1(self._adapter("FSDP1"), self._modules)
        fsdp2 = Fsdp2(self._adapter("FSDP2"), self._modules)
        DeepSpeed(self._adapter("DeepSpeed"), self._modules, optimizers)
        Compiled(self._adapter("compiled regions"), optimizers.stepped)
        endings = self._adapter("threads and exits")
        self._tell_failure = endings.guarded(tell_failure)
        watch_endings(endings, before_exit=self._before_immediate_exit)
        self._branches = Branches(self._adapter("branches"))
        if existing is not None:
            data_parallel.tell_rank()
            for adapter in (self._modules, data_parallel, fsdp2, optimizers):
                adapter.adopt(existing)
        if limit := step_limit():
            limit.install(functools.partial(native.set_property, "ended_by"))

    def stop(self, error: BaseException | None = None, exit_status: int | None = None) -> None:
        """`error` is the exception that ends the program, if any. With `exit_status`, the process is about to exit."""
        if self._native.has_file():
            if error is not None:
                self._tell_failure(self._native, error, FailureScope.PROCESS)
            self._supply_sources(self._native)
        for patches in reversed(self._patches):
            patches.remove()
        self._native.stop(exit_status)
        Recording.current = None

    def _adapter(self, subject: str) -> AdapterPatches:
        self._patches.append(AdapterPatches(self._native, subject))
        return self._patches[-1]

    def _resume(self) -> None:
        """A forked child gets a trace of its own once it trains."""
        if self._native.lost_in_fork():
            self.stop()
            record_again(self.folder)

    def _catch_up(self, looks_at_all: bool) -> None:
        self._resume()
        self._modules.refresh() if looks_at_all else self._modules.refresh_changed()
        self._tell_members()
        self._supply_sources(self._native)

    def _before_optimizer(self) -> None:
        self._optimizers += 1
        self._catch_up(self._optimizers <= _OPTIMIZERS_WITH_FULL_REFRESH or _is_power_of_two(self._optimizers))

    def _before_backward(self) -> None:
        self._backwards += 1
        self._catch_up(_is_power_of_two(self._backwards))
        self._read_weights()
        self._branches.before_backward()
        if self._backwards == 1:
            self._modules.read_fixed()
        if _is_power_of_two(self._backwards) or self._backwards % _BACKWARDS_BETWEEN_LOOKS_AT_FROZEN == 0:
            self._modules.read_resting()
        if limit := step_limit():
            limit.before_backward(*self._native.take_progress())

    def _before_immediate_exit(self, status: int) -> None:
        if self._native.has_file():
            self.stop(sys.exc_info()[1] if status else None, status)


def _properties() -> dict[str, str]:
    return {
        "torch": str(torch.__version__),
        "python": sys.version.split()[0],
        "program": sys.argv[0] if sys.argv else "",
        "working_folder": os.getcwd(),
        "torch_folder": os.path.dirname(torch.__file__) + os.sep,
        "gradblame_folder": os.path.dirname(__file__) + os.sep,
        "stdlib_folder": sysconfig.get_path("stdlib") + os.sep,
        "observed": "branches " if can_watch_branches() else "",
    }


def _stop_at_exit() -> None:
    # A multiprocessing worker gets here while its exception is in flight, turned into SystemExit by torch's spawn.
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    status = status_of(error) if isinstance(error, SystemExit) else 0
    if isinstance(error, SystemExit):
        error = error.__context__ if status else None
    if Recording.current is not None:
        Recording.current.stop(error, status)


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
    with ignoring(OSError):
        try:
            with open(os.path.join(folder, "not-recorded.txt"), "x", encoding="utf-8") as note:
                note.write(problem)
        except FileExistsError:
            return
    print(f"gradblame: not recording: {problem}. The program runs without it.", file=sys.stderr, flush=True)


def record_again(folder: str) -> None:
    """Goes on in a new trace, after a fork or after a block that was recorded by itself."""
    Recording(folder, _existing.existing())
    _stop_at_worker_exit()


def record_process(folder: str) -> None:
    """Records from now until the process ends. Whatever goes wrong, the program runs."""
    try:
        if os.environ.get("GRADBLAME_EAGER") == "1":
            torch.compiler.set_stance("force_eager")
        Recording(folder)
    except Exception as error:
        if Recording.current is not None:
            Recording.current.stop()
        if is_interrupt(error):
            raise
        _tell_run(folder, str(error) if isinstance(error, BuildError) else f"the recorder did not start ({error!r})")
        if limit := step_limit():
            limit.install()
        return
    atexit.register(_stop_at_exit)
    _stop_at_worker_exit()
