"""Which module owns which parameter, buffer and child under which name, and where each was built."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules import module as module_hooks

from .._native import CURRENT_STACK, Kind
from .patching import AdapterPatches

_FSDP_FOLDER = os.path.join(os.path.dirname(torch.__file__), "distributed", "fsdp")
_CONTAINERS = (nn.ModuleList, nn.Sequential)
_OWN_FRAMES = 4  # From _called_by_fsdp() up to the guard that torch calls as a hook.
_FRAMES_SEARCHED = 5


@dataclass
class _Known:
    """What the trace has been told about a module."""

    reference: weakref.ref[nn.Module]
    built_at: int
    number: int = 0  # Stays 0 for a module with no parameter, child or parent, such as a loss built at each step.
    has_parent: bool = False
    members: dict[str, int] = field(default_factory=dict)
    buffers_at: dict[str, int] = field(default_factory=dict)
    sharded: set[str] = field(default_factory=set)


def _called_by_fsdp() -> bool:
    frame: Any = sys._getframe(_OWN_FRAMES)
    for _ in range(_FRAMES_SEARCHED):
        if frame is None or frame.f_code.co_filename.startswith(_FSDP_FOLDER):
            return frame is not None
        frame = frame.f_back
    return False


def _is_replica(module: nn.Module) -> bool:
    """nn.DataParallel makes these anew in every step."""
    return "_is_replica" in vars(module)


class Modules:
    def __init__(self, patches: AdapterPatches) -> None:
        self._native = patches.native
        self._known: dict[int, _Known] = {}
        self._changed: dict[int, None] = {}  # Since the last refresh.
        self.on_refresh: list[Callable[[], None]] = []
        self.refresh = patches.guarded(self._refresh)
        self.refresh_changed = patches.guarded(self._refresh_changed)
        self.read_resting = patches.guarded(self._read_resting)
        self.read_fixed = patches.guarded(self._read_fixed)
        self.adopt = patches.guarded(self._adopt)
        patches.watch(nn.Module, "__init__", before=self._built)
        patches.watch(nn.Module, "__setstate__", after=self._copied)
        for register, observer in (
            (module_hooks.register_module_parameter_registration_hook, self._parameter_set),
            (module_hooks.register_module_buffer_registration_hook, self._buffer_set),
            (module_hooks.register_module_module_registration_hook, self._child_set),
        ):
            patches.on_removal(register(patches.guarded(observer)).remove)
        patches.on_removal(self._known.clear)

    def number(self, module: nn.Module) -> int:
        known = self._entry(module)
        if not known.number:
            known.number = self._native.add_module(module)
            self._native.emit(Kind.MODULE, type(module).__name__, known.number, stack=known.built_at)
            if type(module) in _CONTAINERS:
                for name, child in list(vars(module).get("_modules", {}).items()):
                    self._child_set(module, name, child)
        return known.number

    def hand_to_fsdp(self, module: nn.Module, name: str) -> int:
        """The id of a parameter whose place FSDP fills with stand-ins from now on."""
        known = self._entry(module)
        known.sharded.add(name)
        return known.members.get(name, 0)

    def _entry(self, module: nn.Module, built_at: int = 0) -> _Known:
        address = id(module)
        if address not in self._known:
            forget = functools.partial(self._native.forget_module, self._known, address)
            self._known[address] = _Known(weakref.ref(module, forget), built_at)
            self._changed[address] = None
        return self._known[address]

    def _site(self, module: object) -> int:
        # Asking for a stack creates the trace file, which a loader worker's transforms should not do.
        wanted = self._native.has_file() or not _in_loader_worker()
        return self._native.stack_outside(module) if wanted else 0

    def _built(self, module: nn.Module, /, *args: object, **kwargs: object) -> None:
        self._entry(module, self._site(module))

    def _copied(self, module: nn.Module, /, *args: object, **kwargs: object) -> None:
        self._built(module)
        if module.__dict__.get("_parameters") or module.__dict__.get("_modules"):
            self._describe(module, CURRENT_STACK)

    def _tell_tensor(self, kind: Kind, module: nn.Module, name: str, tensor: object, stack: int) -> None:
        members, identity = self._entry(module).members, self._native.declare(tensor)
        if members.get(name, 0) != identity:
            members[name] = identity
            shape = self._native.shape(tensor)
            self._native.emit(kind, name, self.number(module), shape, stack=stack, inputs=[tensor])

    def _parameter_set(self, module: nn.Module, name: str, parameter: object) -> None:
        if name not in self._entry(module).sharded and not _called_by_fsdp():
            self._tell_tensor(Kind.PARAMETER, module, name, parameter, CURRENT_STACK)

    def _buffer_set(self, module: nn.Module, name: str, buffer: object) -> None:
        if _is_replica(module):
            return
        # Told at the next refresh: some programs assign a new buffer at every step.
        sites = self._entry(module).buffers_at
        if buffer is not None and name not in sites:
            sites[name] = self._site(self)
            self._changed[id(module)] = None

    def _child_set(self, module: nn.Module, name: str, child: object) -> None:
        if not isinstance(child, nn.Module) or _is_replica(module):
            return
        known, inner = self._entry(module), self._entry(child)
        # `layers[:n]` builds a container in every forward. One that lasts is told of at the next refresh.
        if type(module) in _CONTAINERS and not known.number and inner.has_parent:
            return
        parent, number = self.number(module), self.number(child)
        if known.members.get(name) != number:
            stack = CURRENT_STACK if name in known.members else 0
            known.members[name], inner.has_parent = number, True
            self._native.emit(Kind.CHILD, name, parent, number, stack=stack)

    def _describe(self, module: nn.Module, stack: int) -> None:
        known, fields = self._entry(module), module.__dict__
        for name, parameter in list(fields.get("_parameters", {}).items()):
            if name not in known.sharded and name != "_flat_param":
                self._tell_tensor(Kind.PARAMETER, module, name, parameter, stack)
        children = list(fields.get("_modules", {}).items())
        unnumbered = [child for _, child in children if isinstance(child, nn.Module) and not self._entry(child).number]
        if children:
            self.number(module)
        for name, child in children:
            self._child_set(module, name, child)
        for child in unnumbered:
            self._describe(child, stack)
        # A scripted module's tables cannot be iterated over.
        tables = (fields.get(table, {}) for table in ("_parameters", "_buffers", "_modules"))
        present = {name for table in tables for name, _ in table.items()}
        for name in known.members.keys() - present - known.sharded:
            del known.members[name]
            self._native.emit(Kind.PARAMETER, name, known.number, stack=stack)
        if known.number:
            for name, buffer in list(fields.get("_buffers", {}).items()):
                self._tell_tensor(Kind.BUFFER, module, name, buffer, known.buffers_at.get(name, 0))

    def _refresh(self, root: nn.Module | None = None) -> None:
        """Catches what fires no hook, such as to_empty() and direct writes to _parameters."""
        if root is not None:
            for each in root.modules():
                self._describe(each, 0)
            return
        self._changed = dict.fromkeys(self._known)
        self._refresh_changed()
        for refresh in self.on_refresh:
            refresh()

    def _refresh_changed(self) -> None:
        """The same for the modules that are new, or have a new buffer."""
        changed, self._changed = self._changed, {}
        for known in filter(None, map(self._known.get, changed)):
            if (module := known.reference()) is not None:
                self._describe(module, 0)

    def _unsharded(self, *tables: str) -> list[Any]:
        modules = ((known, known.reference()) for known in list(self._known.values()) if known.members)
        return [
            tensor
            for known, module in modules
            if module is not None and not known.sharded
            for table in tables
            for _, tensor in list(vars(module).get(table, {}).items())
        ]

    def _read_resting(self) -> None:
        """No optimizer and no backward meets a frozen weight, so only its module can show it."""
        self._native.read_resting_weights(self._unsharded("_parameters"))

    def _read_fixed(self) -> None:
        """Replicas must also agree on the weights and buffers that no optimizer holds."""
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            for known in list(self._known.values()):
                if known.buffers_at and not known.number and (module := known.reference()) is not None:
                    self.number(module)
                    self._describe(module, 0)
            tensors = self._unsharded("_parameters", "_buffers")
            plain = [each for each in tensors if type(each) in (torch.Tensor, nn.Parameter)]
            self._native.read_first_weights([each for each in plain if each.dtype.is_floating_point], [])

    def _adopt(self, existing: list[object]) -> None:
        for candidate in existing:
            if isinstance(candidate, nn.Module):
                self._entry(candidate)
        self._refresh()


def _in_loader_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None
