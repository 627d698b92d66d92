"""This process's rank, and what DistributedDataParallel was given. Its reducer is observed in C++."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn

from .._native import Kind
from .modules import Modules
from .patching import Patches


class DataParallel:
    def __init__(self, patches: Patches, modules: Modules, before_joining: Callable[[], None]) -> None:
        self._native = patches.native
        self._modules = modules
        self._before_joining = before_joining
        if dist.is_available():
            patches.watch(dist.distributed_c10d, "_update_default_pg", after=self._joined)
            patches.watch(nn.parallel.DistributedDataParallel, "__init__", before=self._wrapping)

    def tell_rank(self) -> None:
        if dist.is_available() and dist.is_initialized():
            self._joined(dist.group.WORLD)

    def _joined(self, group: Any) -> None:
        if group is not None:
            self._before_joining()
            self._native.emit(Kind.WORLD, value=group.rank(), other=group.size())

    def _wrapping(self, wrapper: nn.Module, module: nn.Module, *args: object, **kwargs: object) -> None:
        self._modules.refresh()
        ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        delayed = {id(parameter) for _, parameter in kwargs.get("delay_all_reduce_named_params") or ()}  # type: ignore[attr-defined]
        self._native.emit(
            Kind.WRAP,
            "DDP",
            self._modules.number(wrapper),
            self._modules.number(module),
            inputs=[p for name, p in module.named_parameters() if name not in ignored and id(p) not in delayed],
            outputs=[buffer for name, buffer in module.named_buffers() if name not in ignored],
        )
