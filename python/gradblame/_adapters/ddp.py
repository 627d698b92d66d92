"""This process's rank, and what DistributedDataParallel was given. Its reducer is observed in C++."""

from __future__ import annotations

import os
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn

from .._native import CURRENT_STACK, FailureScope, Kind
from .endings import tell_failure
from .modules import Modules
from .patching import AdapterPatches


class DataParallel:
    def __init__(self, patches: AdapterPatches, modules: Modules, before_joining: Callable[[], None]) -> None:
        self._native = patches.native
        self._modules = modules
        self._before_joining = before_joining
        self._told_groups: set[str] = set()
        self.adopt = patches.guarded(self._adopt)
        if dist.is_available():
            for owner in (dist, dist.distributed_c10d):
                patches.watch(owner, "destroy_process_group", before=self._leaving)
            patches.watch(dist.distributed_c10d, "_update_default_pg", after=self._joined)
            patches.watch(nn.parallel.DistributedDataParallel, "__init__", before=self._wrapping)

    def tell_rank(self) -> None:
        if dist.is_available() and dist.is_initialized():
            self._tell_world(dist.group.WORLD)

    def tell_members(self) -> None:
        """On torch 2.6 to 2.9, the groups that one split_group makes all have one name."""
        c10d: Any = dist
        if not dist.is_available() or len(c10d.distributed_c10d._world.pg_group_ranks) <= len(self._told_groups):
            return
        world = c10d.distributed_c10d._world
        for group, ranks in list(world.pg_group_ranks.items()):
            if (name := world.pg_names.get(group, "")) not in self._told_groups:
                self._told_groups.add(name)
                self._native.emit(Kind.MEMBERS, name, value=zlib.crc32(str(sorted(ranks)).encode()), stack=0)

    def _leaving(self, group: object = None) -> None:
        """Under NCCL this call waits for the other ranks, and may be the last that is seen of this one."""
        if not dist.is_initialized() or group not in (None, dist.group.WORLD):
            return
        self.tell_members()
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        if error is not None and not isinstance(error, SystemExit):
            tell_failure(self._native, error, FailureScope.UNWINDING)
        self._native.emit(Kind.LEFT, stack=0)

    def _joined(self, group: Any) -> None:
        if group is not None:
            self._before_joining()
            self._tell_world(group)
            self._native.set_property("joined_at", str(time.time_ns() // 1_000_000))

    def _tell_world(self, group: Any) -> None:
        """With where the ranks met, which tells this job from others that share its folder. The store is not asked."""
        self._told_groups.clear()
        self._native.emit(Kind.WORLD, value=group.rank(), other=group.size())
        c10d: Any = dist
        store = c10d.distributed_c10d._world.pg_map.get(group, (None, None))[1]
        while isinstance(store, c10d.PrefixStore):
            store = store.underlying_store
        if isinstance(store, c10d.TCPStore):
            self._native.set_property("store", f"{store.host}:{store.port}")
        elif isinstance(store, c10d.FileStore):
            self._native.set_property("store", f"{os.path.abspath(store.path)}:")

    def _wrapping(self, wrapper: nn.Module, module: nn.Module, *args: object, **kwargs: Any) -> None:
        self._modules.refresh()
        ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        delayed = {id(parameter) for _, parameter in kwargs.get("delay_all_reduce_named_params") or ()}
        ignored.update(name for name, parameter in module.named_parameters() if id(parameter) in delayed)
        self._tell_wrap(wrapper, module, ignored, CURRENT_STACK)

    def _adopt(self, existing: list[object]) -> None:
        for each in existing:
            if isinstance(each, nn.parallel.DistributedDataParallel) and "reducer" in vars(each):
                self._tell_wrap(each, each.module, each.parameters_to_ignore, stack=0)

    def _tell_wrap(self, wrapper: nn.Module, module: nn.Module, ignored: set[str], stack: int) -> None:
        self._native.emit(
            Kind.WRAP,
            "DDP",
            self._modules.number(wrapper),
            self._modules.number(module),
            stack=stack,
            inputs=[parameter for name, parameter in module.named_parameters() if name not in ignored],
            outputs=[buffer for name, buffer in module.named_buffers() if name not in ignored],
        )
