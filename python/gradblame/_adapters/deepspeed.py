"""DeepSpeed steps flat copies of the parameters. This tells its steps and gathers by the program's own parameters."""

from __future__ import annotations

import importlib
import os
import weakref
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch import nn

from .._native import Kind, Piece
from .modules import Modules
from .optimizers import Optimizers
from .patching import AdapterPatches
from .shards import flat_piece
from .steps import step_limit


class DeepSpeed:
    def __init__(self, patches: AdapterPatches, modules: Modules, optimizers: Optimizers) -> None:
        self._patches = patches
        self._native = patches.native
        self._modules = modules
        self._optimizers = optimizers
        self._known: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        patches.when_imported("deepspeed.runtime.engine", self._install)

    def _install(self, module: ModuleType) -> None:
        patches, engine = self._patches, module.DeepSpeedEngine
        self._folder = os.path.dirname(os.path.dirname(module.__file__ or "")) + os.sep
        patches.watch(engine, "__init__", before=self._wrapping, after=self._partitioned)
        patches.watch(engine, "_check_for_duplicates", before=self._taking)
        patches.watch(engine, "backward", before=self._starting_backward)
        patches.watch(engine, "_take_model_step", after=self._stepped)
        coordinator = importlib.import_module(
            "deepspeed.runtime.zero.partitioned_param_coordinator"
        ).PartitionedParameterCoordinator
        gather = "_PartitionedParameterCoordinator__all_gather_params"
        patches.watch(coordinator, gather, before=self._gathering, after=self._gathered)

    def _wrapping(self, engine: nn.Module, args: object, model: nn.Module, *_: object, **__: object) -> None:
        self._known.add(engine)
        self._native.set_engine_folder(self._folder)
        self._modules.refresh()
        numbers = self._modules.number(engine), self._modules.number(model)
        self._native.emit(Kind.WRAP, "DeepSpeed", *numbers, inputs=list(model.parameters()))

    def _partitioned(self, engine: Any, *_: object, **__: object) -> None:
        zero = engine.optimizer
        groups = getattr(zero, "real_dp_process_group", None) or [getattr(zero, "dp_process_group", None)]
        if hasattr(zero, "fp32_partitioned_groups_flat"):
            for flat, group in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups):
                pieces = [self._stage3_piece(zero, each) for each in group]
                self._native.place(flat, flat.numel(), pieces, dist.get_world_size(groups[0]))
            return
        flats = getattr(zero, "single_partition_of_fp32_groups", getattr(zero, "fp32_groups_flat_partition", ()))
        mapped = [each for each in engine.module.parameters() if getattr(each, "_hp_mapping", None)]
        for index, flat in enumerate(flats):
            own = [self._mapped_piece(each) for each in mapped if each._hp_mapping.param_group_index == index]
            self._native.place(flat, flat.numel(), own, dist.get_world_size(groups[index]))

    def _stage3_piece(self, zero: Any, parameter: Any) -> Piece:
        _, first, length = zero.grad_position[zero.get_param_id(parameter)]
        start = length * dist.get_rank(parameter.ds_process_group)
        return flat_piece(self._native.declare(parameter), parameter.ds_numel, start, length, first)

    def _mapped_piece(self, parameter: Any) -> Piece:
        own, in_flat = parameter._hp_mapping.lp_fragment_address, parameter._hp_mapping.hp_fragment_address
        return flat_piece(self._native.declare(parameter), parameter.numel(), own.start, own.numel, in_flat.start)

    def _taking(self, _: object, optimizer: Any) -> None:
        self._optimizers.hand_to_engine(optimizer)
        if limit := step_limit():
            limit.hand_to_engine(optimizer)

    def _running(self, engine: nn.Module, *_: object, **__: object) -> None:
        if engine not in self._known:
            self._known.add(engine)
            self._native.emit(Kind.UNOBSERVED, "earlier DeepSpeed")

    def _starting_backward(self, engine: Any, *_: object, **__: object) -> None:
        self._running(engine)
        if engine.fp16_enabled():
            self._native.loss_scale(getattr(engine.optimizer, "cur_scale", None))

    def _stepped(self, engine: Any, *_: object, **__: object) -> None:
        self._running(engine)
        if getattr(engine.optimizer, "overflow", False):
            self._native.scaler_update()
        else:
            if engine.gradient_clipping() > 0 and (norm := engine.get_global_grad_norm()) is not None:
                self._native.clip([], norm, None, 1)
            self._optimizers.tell_step(engine.basic_optimizer)
            if limit := step_limit():
                limit.count_step(engine.basic_optimizer)

    def _gathering(self, _: object, params: Any, *__: object, **___: object) -> None:
        absent = sorted(
            (each for each in params if each.ds_status.name == "NOT_AVAILABLE"), key=lambda each: each.ds_id
        )
        self._native.emit(Kind.PAYLOAD, "weights", stack=0, inputs=absent)

    def _gathered(self, *_: object, **__: object) -> None:
        self._native.emit(Kind.PAYLOAD, stack=0)
