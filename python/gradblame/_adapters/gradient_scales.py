"""What the program's own clipping and loss scaling know of a step's numbers."""

from __future__ import annotations

from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn.utils import clip_grad

from .patching import AdapterPatches
from .shards import shards_of


class GradientScales:
    def __init__(self, patches: AdapterPatches) -> None:
        self._native = patches.native
        self._is_euclidean = True
        # clip_grad_norm_ calls the private pair, under whichever name it was imported.
        for owner, prefix in ((clip_grad, "_"), (torch.nn.utils, "")):
            patches.watch(owner, prefix + "get_total_norm", before=self._measuring)
            patches.watch(owner, prefix + "clip_grads_with_norm_", after=self._clipped)
        patches.watch(GradScaler, "scale", after=self._scaled)
        patches.watch(GradScaler, "update", before=self._updating)

    def _measuring(self, tensors: object, norm_type: Any = 2.0, *_: object, **__: object) -> None:
        self._is_euclidean = float(norm_type) == 2

    def _clipped(self, parameters: object, max_norm: object, total_norm: object, *_: object, **__: object) -> None:
        # A generator is used up by now.
        if self._is_euclidean and isinstance(parameters, list) and parameters:
            self._native.clip(parameters, total_norm, max_norm, shards_of(total_norm))

    def _scaled(self, scaler: GradScaler, /, *_: object, **__: object) -> None:
        if scaler.is_enabled():
            self._native.loss_scale(scaler._scale)

    def _updating(self, *_: object, **__: object) -> None:
        self._native.scaler_update()
