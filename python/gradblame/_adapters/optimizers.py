"""What each optimizer holds, and when it steps."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch.serialization
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._native import Kind
from .cuda_graphs import watch_replays
from .patching import AdapterPatches
from .shards import place_distributed, with_partial_gradient


def _held_by(groups: list[dict[str, Any]]) -> list[object]:
    return [parameter for group in groups for parameter in group["params"]]


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float))


def _at_zero_rate(groups: list[dict[str, Any]]) -> list[object]:
    """A tensor is not compared, as that would wait for its device."""
    return _held_by([group for group in groups if _is_number(group.get("lr")) and group["lr"] == 0])


def _highest_rate(groups: list[dict[str, Any]]) -> object:
    rates: list[Any] = [group.get("lr") for group in groups]
    return max(filter(_is_number, rates), default=rates[0] if rates else None)


def _settings_of(groups: list[dict[str, Any]]) -> str:
    """Only numbers and switches, since a text may be anything."""
    values: dict[str, dict[str, None]] = {}
    for group in groups:
        for name, value in group.items():
            is_pair = isinstance(value, (tuple, list)) and len(value) == 2 and all(map(_is_number, value))
            if isinstance(name, str) and name.isidentifier() and (is_pair or _is_number(value)):
                numbers = [
                    str(each) if isinstance(each, bool) else f"{each:.6g}" for each in (value if is_pair else [value])
                ]
                values.setdefault(name, {})["/".join(numbers)] = None
    return "".join(f"{name}={', '.join(sorted(found))}\n" for name, found in values.items())


def _own_count(optimizer: Optimizer) -> object:
    """None for one that keeps no count, as SGD does."""
    holders = itertools.chain(optimizer.param_groups[:1], optimizer.state.values())
    return next((each["step"] for each in holders if isinstance(each, dict) and "step" in each), None)


def _has_foreign_hooks(optimizer: Optimizer) -> bool:
    """One may change the gradients after gradblame's own has run."""
    hooks = [*_global_optimizer_pre_hooks.values(), *optimizer._optimizer_step_pre_hooks.values()]
    return any(getattr(hook, "__module__", None) != AdapterPatches.__module__ for hook in hooks)


class Optimizers:
    def __init__(self, patches: AdapterPatches, before_new: Callable[[], None]) -> None:
        self._native = patches.native
        self._before_new = before_new
        self._numbers: dict[int, tuple[int, weakref.ref[Optimizer]]] = {}
        self._counter = itertools.count(1)
        self._counted: set[int] = set()  # Their own counts of steps are known.
        self._are_late: set[int] = set()  # In their current steps, a closure or a hook runs first.
        self._unread: list[weakref.ref[Optimizer]] = []
        self._engines: weakref.WeakKeyDictionary[Optimizer, list[list[object]]] = weakref.WeakKeyDictionary()
        self.before_backward = patches.guarded(self._read_first_weights)
        self.adopt = patches.guarded(self._adopt)
        patches.when_imported("torch.distributed.tensor._api", self._find_shards)
        patches.watch(LRScheduler, "__init__", before=self._scheduled)
        patches.watch(Optimizer, "__init__", after=self._built)
        patches.watch(Optimizer, "__setstate__", after=self._restored)
        patches.watch(Optimizer, "state_dict", before=self._saving)
        patches.watch(torch.serialization, "_save", before=self._saving)
        patches.on_removal(register_optimizer_step_pre_hook(patches.guarded(self._stepping)).remove)
        patches.on_removal(register_optimizer_step_post_hook(patches.guarded(self.stepped)).remove)
        watch_replays(patches, self._replayed)

    def _number(self, optimizer: Optimizer) -> int:
        address = id(optimizer)
        if address not in self._numbers:
            reference = weakref.ref(optimizer, functools.partial(self._numbers.pop, address))
            self._numbers[address] = next(self._counter), reference
        return self._numbers[address][0]

    def _groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        if (originals := self._engines.get(optimizer)) is None:
            return optimizer.param_groups
        return [{"lr": group.get("lr"), "params": held} for group, held in zip(optimizer.param_groups, originals)]

    def _in_engine(self, optimizer: Optimizer, held: list[object]) -> list[object]:
        """ZeRO 3 empties a parameter, and keeps this rank's share of its numbers beside it."""
        return [getattr(each, "ds_tensor", each) for each in held] if optimizer in self._engines else []

    def tell_step(self, optimizer: Optimizer) -> None:
        groups = self._groups(optimizer)
        held = _held_by(groups)
        self._native.step(
            self._number(optimizer),
            type(optimizer).__name__,
            held,
            _at_zero_rate(groups),
            self._in_engine(optimizer, held),
            _highest_rate(groups),
            _settings_of(optimizer.param_groups) if self._native.is_step_sketched() else "",
        )

    def _saving(self, *_: object, **__: object) -> None:
        self._native.checkpoint()

    def _read_first_weights(self) -> None:
        """Not when an optimizer is built: checkpoints are loaded, and wrappers copy weights, after that."""
        while self._unread:
            if (optimizer := self._unread.pop()()) is not None:
                held = _held_by(self._groups(optimizer))
                place_distributed(self._native, held)
                self._native.read_first_weights(held, self._in_engine(optimizer, held))

    def _find_shards(self, module: ModuleType) -> None:
        self._native.set_shard_slot(vars(module.DTensor).get("_local_tensor"))

    def _scheduled(self, _: object, /, optimizer: object = None, *__: object, **___: object) -> None:
        if id(optimizer) in self._numbers:
            self._native.emit(Kind.SCHEDULE, subject=self._numbers[id(optimizer)][0])

    def _built(self, optimizer: Optimizer, /, *_: object, **__: object) -> None:
        self._before_new()
        groups = optimizer.param_groups
        self._native.optimizer(
            self._number(optimizer), type(optimizer).__name__, _held_by(groups), _at_zero_rate(groups)
        )
        self._unread.append(weakref.ref(optimizer))

    def _adopt(self, existing: list[object]) -> None:
        for each in existing:
            # One that wraps another, as a framework's does, never called the constructor.
            if isinstance(each, Optimizer) and "param_groups" in vars(each):
                held = _held_by(each.param_groups)
                self._native.emit(Kind.OPTIMIZER, type(each).__name__, self._number(each), stack=0, inputs=held)

    def _restored(self, optimizer: Optimizer, /, *_: object, **__: object) -> None:
        """A copy or a pickle is built here. load_state_dict() also comes this way."""
        if id(optimizer) not in self._numbers and "param_groups" in vars(optimizer):
            self._built(optimizer)
        if id(optimizer) in self._numbers:
            self._counted.discard(self._number(optimizer))

    def _stepping(self, optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        number, held = self._number(optimizer), _held_by(optimizer.param_groups)
        is_first = number not in self._counted
        if is_first:
            self._counted.add(number)
            self._native.own_count(number, _own_count(optimizer))
        partial = []
        if is_first or self._native.is_step_sketched():
            place_distributed(self._native, held)
            partial = with_partial_gradient(held)
        is_late = _has_foreign_hooks(optimizer) or any(map(callable, (*args[1:], *kwargs.values())))
        if is_late:
            self._are_late.add(number)
        else:
            self._are_late.discard(number)
        self._native.before_update(number, held, partial, is_late, vars(optimizer).get("grad_scale"))

    def stepped(self, optimizer: Optimizer, *_: object) -> None:
        if self._native.is_step_sketched():
            number, held = self._number(optimizer), _held_by(optimizer.param_groups)
            self._native.after_update(number, held, with_partial_gradient(held), number in self._are_late, None)
        if optimizer not in self._engines:
            self.tell_step(optimizer)

    def hand_to_engine(self, optimizer: Optimizer) -> None:
        """Before the engine puts its own buffers into the groups."""
        self._engines[optimizer] = [list(group["params"]) for group in optimizer.param_groups]

    def _replayed(self, optimizers: list[Optimizer]) -> None:
        if self._native.is_thread_recorded():
            self._native.emit(Kind.OP, "cuda_graph_replay")
        for optimizer in optimizers:
            self.stepped(optimizer)
