"""FSDP's units: their states, the outputs that arm backward, and which tensor stands for which parameter."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import nn

from .._native import CURRENT_STACK, Kind, StandInRole, StateOwner
from .modules import Modules
from .patching import AdapterPatches
from .shards import flat_piece, place_distributed


@dataclass
class _Unit:
    number: int
    parameters: list[int]


class _Adapter:
    def __init__(self, patches: AdapterPatches, modules: Modules) -> None:
        self._patches = patches
        self._native = patches.native
        self._modules = modules
        self._stack = CURRENT_STACK  # Where units are built.
        # Keyed by the objects that make up a unit: its state, and its handle or parameter groups.
        self._units: weakref.WeakKeyDictionary[Any, _Unit] = weakref.WeakKeyDictionary()

    def _declare(self, kind: str, number: int, module: nn.Module, parameters: list[int]) -> None:
        self._native.emit(Kind.UNIT, kind, number, self._modules.number(module), stack=self._stack, inputs=parameters)

    def _watch_state(self, owner: type, attribute: str, whose: StateOwner) -> None:
        def changed(part: object, state: Any) -> None:
            if unit := self._units.get(part):
                self._native.emit(Kind.UNIT_STATE, state.name, unit.number, whose)

        self._patches.watch_attribute(owner, attribute, changed)

    def _arm(self, state: object, output: object) -> None:
        if (unit := self._units.get(state)) and torch.is_grad_enabled():
            tensors: list[object] = []
            _collect_tensors(output, tensors)
            self._native.emit(Kind.UNIT_OUTPUT, subject=unit.number, inputs=tensors)

    def _carry(self, what: str, parameters: Iterable[int]) -> None:
        self._native.emit(Kind.PAYLOAD, what, stack=0, inputs=list(parameters))

    def _end_payload(self, *_: object, **__: object) -> None:
        self._native.emit(Kind.PAYLOAD, stack=0)


def _collect_tensors(value: Any, tensors: list[object]) -> None:
    """Searches the containers that FSDP does, but rebuilds none, as that would run their constructors."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
    elif hasattr(value, "__dataclass_fields__"):
        _collect_tensors([getattr(value, name, None) for name in value.__dataclass_fields__], tensors)
    elif isinstance(value, (dict, list, tuple, set)):
        for item in value.values() if isinstance(value, dict) else value:
            _collect_tensors(item, tensors)


_unit_numbers = itertools.count(1)


class Fsdp1(_Adapter):
    def __init__(self, patches: AdapterPatches, modules: Modules) -> None:
        super().__init__(patches, modules)
        patches.when_imported("torch.distributed.fsdp.fully_sharded_data_parallel", self._install)

    def _install(self, module: ModuleType) -> None:
        from torch.distributed.fsdp import _flat_param, _runtime_utils

        wrapper, handle, patches = module.FullyShardedDataParallel, _flat_param.FlatParamHandle, self._patches
        patches.watch(wrapper, "__init__", after=self._wrapped)
        patches.watch(wrapper, "clip_grad_norm_", returned=self._clipped)
        patches.watch(handle, "__init__", before=self._flattening, after=self._flattened)
        patches.watch(handle, "_use_unsharded_views", after=self._views_made)
        patches.watch(handle, "_all_gather_flat_param", before=self._gathering, after=self._gathered)
        patches.watch(handle, "_use_sharded_flat_param", after=self._resharded)
        for name in ("_reduce_grad", "_reduce_grad_no_shard"):
            patches.watch(_runtime_utils, name, before=self._reducing, after=self._end_payload)
        patches.watch(_runtime_utils, "_register_pre_backward_hooks", before=self._returning)
        self._watch_state(wrapper, "training_state", StateOwner.UNIT)
        self._watch_state(handle, "_training_state", StateOwner.PARAMETERS)

    def _flattening(self, handle: Any, params: Any, module: nn.Module, *_: object, **__: object) -> None:
        self._modules.refresh(module)
        tensors = [parameter for parameter in params if parameter is not None]
        self._native.emit(Kind.WRAP, "FSDP1", value=self._modules.number(module), inputs=tensors)

    def _flattened(self, handle: Any, *_: object, **__: object) -> None:
        flat = handle.flat_param
        parameters = [self._modules.hand_to_fsdp(info.module, info.param_name) for info in flat._param_infos]
        for shared in flat._shared_param_infos:
            self._modules.hand_to_fsdp(shared.module, shared.param_name)
        self._units[handle] = _Unit(next(_unit_numbers), parameters)
        self._native.stand_in(flat, StandInRole.SHARD, parameters)
        for original, parameter in zip(flat._params or (), parameters):
            self._native.stand_in(original, StandInRole.SHARD, [parameter])
        if not flat._params:  # The constructor has put the first views into the modules already.
            self._views_made(handle, as_params=False)

    def _wrapped(self, wrapper: Any, *_: object, **__: object) -> None:
        unit = self._units.get(wrapper._handle) if wrapper._handle else None
        self._units[wrapper] = unit = unit or _Unit(next(_unit_numbers), [])
        self._declare("FSDP1", unit.number, wrapper, unit.parameters)
        if unit.parameters:
            self._place(wrapper._handle, unit.parameters)

    def _place(self, handle: Any, parameters: list[int]) -> None:
        """The optimizer holds the flat parameter, or with use_orig_params a view of it for each of its pieces."""
        flat, shards = handle.flat_param, handle.world_size if handle.uses_sharded_strategy else 1
        pieces, originals = [], flat._params or itertools.repeat(None)
        for parameter, count, part, original in zip(parameters, flat._numels, flat._shard_param_infos, originals):
            if part.in_shard:
                where = parameter, count, part.intra_param_start_idx, part.numel_in_shard
                pieces.append(flat_piece(*where, part.offset_in_shard))
            if original is not None:
                own = [flat_piece(*where, 0)] if part.in_shard else []
                self._native.place(original, part.numel_in_shard or 0, own, shards)
        self._native.place(flat, flat._sharded_size.numel(), [] if flat._params else pieces, shards)

    def _clipped(self, norm: object, wrapper: Any, /, max_norm: object, norm_type: Any = 2.0) -> None:
        if float(norm_type) == 2:
            self._native.clip(list(wrapper.parameters()), norm, max_norm, 1)

    def _views_made(self, handle: Any, as_params: bool) -> None:
        if unit := self._units.get(handle):
            for info, parameter in zip(handle.flat_param._param_infos, unit.parameters):
                self._native.stand_in(getattr(info.module, info.param_name), StandInRole.GATHERED, [parameter])

    def _gathering(self, handle: Any, *_: object, **__: object) -> None:
        if unit := self._units.get(handle):
            self._carry("weights", unit.parameters)

    def _gathered(self, handle: Any, *_: object, **__: object) -> None:
        self._end_payload()
        self._storage_changed(handle, "UNSHARDED")

    def _resharded(self, handle: Any) -> None:
        self._storage_changed(handle, "SHARDED")

    def _storage_changed(self, handle: Any, state: str) -> None:
        if unit := self._units.get(handle):
            self._native.emit(Kind.UNIT_STATE, state, unit.number, StateOwner.STORAGE)

    def _reducing(self, state: object, handle: Any) -> None:
        if unit := self._units.get(handle):
            self._carry("gradients", unit.parameters)

    def _returning(self, state: object, module: object, outputs: object, handle: object) -> None:
        if state not in self._units:  # The parameters that it flattened are gone.
            self._units[state] = _Unit(0, [])
            self._native.emit(Kind.UNOBSERVED, "earlier FSDP1")
        self._arm(state, outputs)


class Fsdp2(_Adapter):
    def __init__(self, patches: AdapterPatches, modules: Modules) -> None:
        super().__init__(patches, modules)
        self._parameters: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.adopt = patches.guarded(self._adopt)
        patches.when_imported("torch.distributed.fsdp._fully_shard._fsdp_state", self._install)

    def _install(self, module: ModuleType) -> None:
        from torch.distributed.fsdp._fully_shard import _fsdp_param, _fsdp_param_group

        state, group, patches = module.FSDPState, _fsdp_param_group.FSDPParamGroup, self._patches
        patches.watch(state, "init", before=self._sharding)
        patches.watch(group, "__init__", after=self._grouped)
        patches.watch(state, "_register_pre_backward_hook", before=self._arm)
        patches.watch(_fsdp_param.FSDPParam, "to_unsharded", before=self._bind)
        patches.watch(_fsdp_param_group, "foreach_all_gather", before=self._gathering, after=self._end_payload)
        patches.watch(_fsdp_param_group, "foreach_reduce", before=self._reducing, after=self._end_payload)
        self._watch_state(state, "_training_state", StateOwner.UNIT)
        self._watch_state(group, "_training_state", StateOwner.PARAMETERS)
        self._watch_state(group, "_sharded_state", StateOwner.STORAGE)
        self._modules.on_refresh.append(patches.guarded(self._bind_all))

    def _adopt(self, existing: list[object]) -> None:
        if (module := sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_state")) is None:
            return
        self._stack = 0
        for each in existing:
            state = module._get_module_fsdp_state(each) if isinstance(each, nn.Module) else None
            if state is None or state in self._units:
                continue
            self._sharding(state, state._modules)
            for group in vars(state).get("_fsdp_param_groups") or filter(None, [state._fsdp_param_group]):
                self._grouped(group)
        self._stack = CURRENT_STACK

    def _sharding(self, state: object, modules: tuple[nn.Module, ...], *_: object, **__: object) -> None:
        for module in modules:
            self._modules.refresh(module)
        # The state is set up first, and its parameter groups right after it.
        self._units[state] = self._newest = _Unit(next(_unit_numbers), [])
        self._declare("FSDP2", self._newest.number, modules[0], [])

    def _grouped(self, group: Any, *_: object, **__: object) -> None:
        for sharded in group.fsdp_params:
            info = sharded._module_info
            self._parameters[sharded] = self._modules.hand_to_fsdp(info.module, info.param_name)
            for module, name in zip(info.shared_modules, info.shared_param_names):
                self._modules.hand_to_fsdp(module, name)
            self._newest.parameters.append(self._parameters[sharded])
            self._bind(sharded)
        self._units[group] = self._newest
        self._declare("FSDP2", self._newest.number, group.modules[0], self._newest.parameters)

    def _bind(self, sharded: Any) -> None:
        if parameter := self._parameters.get(sharded):
            self._native.stand_in(sharded.sharded_param, StandInRole.SHARD, [parameter])
            gathered = getattr(sharded, "_unsharded_param", None)
            self._native.stand_in(gathered, StandInRole.GATHERED, [parameter])
            if self._native.is_step_sketched():
                place_distributed(self._native, [gathered])

    def _bind_all(self) -> None:
        for sharded in list(self._parameters):
            self._bind(sharded)

    def _gathering(self, sharded: list[object], *_: object, **__: object) -> None:
        self._carry("weights", (self._parameters.get(each, 0) for each in sharded))

    def _reducing(self, sharded: list[object], *_: object, **__: object) -> None:
        self._carry("gradients", (self._parameters.get(each, 0) for each in sharded))
