"""`gradblame run --steps N`: ends the program as sys.exit(0) would, once it has made N optimizer steps."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import time
import weakref
from collections.abc import Callable

import torch.distributed as dist
from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

_SECONDS_FOR_THE_BACKEND = 0.3


def _uncompiled(method: Callable[[Optimizer], None]) -> Callable[..., None]:
    disable: Callable[..., Callable[..., None]] = _disable_dynamo  # It sets an attribute, so it takes no method.
    return disable(lambda optimizer, *_: method(optimizer))


def _living_optimizers() -> list[Optimizer]:
    """Without the wrappers of Lightning and accelerate, which keep no groups of their own."""
    gc.collect()  # Every rank must come to the same answer.
    return [each for each in gc.get_objects() if issubclass(type(each), Optimizer) and "param_groups" in vars(each)]


class StepLimit:
    """Steps are counted for each optimizer, and the last round is completed: both networks of a GAN make N."""

    def __init__(self, limit: int, stop_recording: Callable[[], None]) -> None:
        self._limit = limit
        self._stop_recording = stop_recording
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._hooks = contextlib.ExitStack()
        self._has_ended = False

    def install(self) -> None:
        """Call it again after the recorder's own hook is added, or the last step would go unrecorded."""
        self._hooks.close()
        self._hooks.enter_context(register_optimizer_step_pre_hook(_uncompiled(self._before_step)))
        self._hooks.enter_context(register_optimizer_step_post_hook(_uncompiled(self._after_step)))

    def _before_step(self, optimizer: Optimizer) -> None:
        if self._has_ended or self._steps.get(optimizer, 0) >= self._limit:
            self._end()

    def _after_step(self, optimizer: Optimizer) -> None:
        self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        # One that has not stepped yet may be next, as the generator is after several steps of its critic.
        if min(self._steps.values()) >= self._limit and all(each in self._steps for each in _living_optimizers()):
            self._end()

    def _end(self) -> None:
        if self._has_ended:  # The program caught the exit, and went on.
            self._stop_recording()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)
        self._has_ended = True
        is_distributed = dist.is_available() and dist.is_initialized()
        if not is_distributed or dist.get_rank() == 0:
            steps = f"{self._limit} optimizer step{'s' * (self._limit > 1)}"
            print(f"gradblame: ending the program after {steps}, as --steps asks", file=sys.stderr, flush=True)
        if is_distributed:
            # The backend's threads still hold the last collective's tensors, and abort if Python ends under them.
            time.sleep(_SECONDS_FOR_THE_BACKEND)
        raise SystemExit(0)


@functools.cache
def _limit_of_process(stop_recording: Callable[[], None]) -> StepLimit:
    return StepLimit(int(os.environ["GRADBLAME_STEPS"]), stop_recording)


def limit_steps_if_asked(stop_recording: Callable[[], None]) -> None:
    if os.environ.get("GRADBLAME_STEPS", "").isdecimal():
        _limit_of_process(stop_recording).install()
