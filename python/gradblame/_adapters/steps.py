"""`gradblame run --steps N`: decides when the program has trained enough to be judged."""

from __future__ import annotations

import functools
import gc
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .cuda_graphs import watch_replays
from .patching import Observer, Patches

_SECONDS_FOR_THE_BACKEND = 0.3
# How long it waits for a step. Counts and not clocks, because every rank must come to the same answer.
_MOST_BACKWARDS_AFTER_CLEARING = 200
_MOST_BACKWARDS = 5000


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _is_capturing() -> bool:
    cuda: Any = torch.cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def _uncompiled(hook: Observer) -> Observer:
    """A compiled optimizer's steps must be counted too."""
    disable: Callable[[Observer], Observer] = _disable_dynamo
    return disable(hook)


def _held_by(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


class StepLimit:
    """Each optimizer makes N steps: both of a GAN's, and one that begins later. Without any, updates by hand count."""

    def __init__(self, limit: int) -> None:
        from .early_exit import EarlyExit

        self._limit = limit
        self._tell_ending: Callable[[str], None] = lambda _: None
        self._exit = EarlyExit()
        self._patches = Patches()
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._awaited: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._in_engines: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._has_optimizer = self._one_is_done = self._may_await_in_vain = False
        self._updates = self._backwards_waited = self._clearings_waited = 0

    def install(self, tell_ending: Callable[[str], None] | None = None) -> None:
        """Call it again after the recorder's own hook is added, or the last step would go unrecorded."""
        self._tell_ending = tell_ending or self._tell_ending
        self._patches.remove()
        self._patches = patches = Patches()
        patches.watch(Optimizer, "__init__", after=self._built)
        patches.on_removal(register_optimizer_step_pre_hook(_uncompiled(patches.guarded(self._before_step))).remove)
        patches.on_removal(register_optimizer_step_post_hook(_uncompiled(patches.guarded(self._after_step))).remove)
        watch_replays(patches, self._replayed)

    def before_backward(self, gradients_were_cleared: bool, leaves_were_updated: bool) -> None:
        if _in_backward():
            return
        if leaves_were_updated and not self._has_optimizer:
            self._updates += 1
            self._backwards_waited = self._clearings_waited = 0
        self._end_if_done()
        self._clearings_waited += gradients_were_cleared
        if self._clearings_waited >= _MOST_BACKWARDS_AFTER_CLEARING or self._backwards_waited >= _MOST_BACKWARDS:
            self._end("waiting", f"{self._backwards_waited} backward passes without the step that --steps waits for")
        self._backwards_waited += 1

    def _built(self, optimizer: Optimizer, /, *_: object, **__: object) -> None:
        self._has_optimizer = self._may_await_in_vain = True
        if self._steps.get(optimizer, 0) < self._limit:
            self._awaited.add(optimizer)

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._steps.get(optimizer, 0) >= self._limit and self._awaited and self._may_await_in_vain:
            self._forget_idle_optimizers()
        self._end_if_done()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer not in self._in_engines:
            self.count_step(optimizer)

    def hand_to_engine(self, optimizer: Optimizer) -> None:
        """ZeRO steps it once for each group of parameters, and has yet to write the weights after that."""
        self._in_engines.add(optimizer)

    def count_step(self, optimizer: Optimizer) -> None:
        self._has_optimizer = True
        steps = self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        if steps <= self._limit:
            self._backwards_waited = self._clearings_waited = 0
            self._awaited.add(optimizer)
        if steps == self._limit:
            self._awaited.discard(optimizer)
            self._one_is_done = self._may_await_in_vain = True
        self._end_if_done()

    def _replayed(self, optimizers: list[Optimizer]) -> None:
        for optimizer in optimizers:
            self.count_step(optimizer)

    def _forget_idle_optimizers(self) -> None:
        """Those that are garbage, and those whose parameters another has stepped, as inside SAM or Lookahead."""
        self._may_await_in_vain = False
        gc.collect()  # At the same step on every rank.
        stepped = {each for done, steps in self._steps.items() if steps >= self._limit for each in _held_by(done)}
        self._awaited -= [each for each in self._awaited if each not in self._steps and _held_by(each) <= stepped]

    def _end_if_done(self) -> None:
        steps = f"{self._limit} {'optimizer step' if self._has_optimizer else 'update'}{'s' * (self._limit > 1)}"
        is_done = (self._one_is_done and not self._awaited) if self._has_optimizer else self._updates >= self._limit
        # An exception from a hook would break the backward off.
        if (is_done or self._exit.has_begun) and not _in_backward() and not _is_capturing():
            self._end("steps", f"{steps}, as --steps asks")

    def _end(self, reason: str, after: str) -> None:
        if self._exit.has_begun:  # The program caught the exit, and went on.
            self._exit.force()
        self._tell_ending(reason)
        is_distributed = dist.is_available() and dist.is_initialized()
        if not is_distributed or dist.get_rank() == 0:
            print(f"gradblame: ending the program after {after}", file=sys.stderr, flush=True)
        if is_distributed:
            # The backend's threads still hold the last collective's tensors, and abort if Python ends under them.
            time.sleep(_SECONDS_FOR_THE_BACKEND)
        self._exit.begin()


@functools.cache
def step_limit() -> StepLimit | None:
    """This process's, if --steps asks for one."""
    asked = os.environ.get("GRADBLAME_STEPS", "")
    return StepLimit(int(asked)) if asked.isdecimal() else None
