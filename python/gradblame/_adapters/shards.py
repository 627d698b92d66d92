"""Where in its parameter a rank's shard lies, so that the sketches of shards add up to that of the whole."""

from __future__ import annotations

import math
import sys
from typing import Any

from .._native import Native, Piece


def flat_piece(parameter: int, count: int, start: int, length: int, first: int) -> Piece:
    """`length` of a parameter's `count` numbers, from `start` on, lie in a flat tensor from `first` on."""
    return parameter, (count,), (start,), (length,), first


def distributed_among(tensors: list[object]) -> list[Any]:
    api = sys.modules.get("torch.distributed.tensor._api")
    return [each for each in tensors if isinstance(each, api.DTensor)] if api else []


def place_distributed(native: Native, tensors: list[object]) -> None:
    for tensor in distributed_among(tensors):
        whole, extent = tuple(tensor.shape) or (1,), tuple(tensor._local_tensor.shape) or (1,)
        if (corner := _corner_of(tensor, whole)) is not None:
            native.place(tensor, math.prod(extent), [(0, whole, corner, extent, 0)], shards_of(tensor))


def shards_of(tensor: Any) -> int:
    """Into how many different parts the ranks split it, or its sum."""
    if not distributed_among([tensor]):
        return 1
    splits = zip(tensor.placements, tensor.device_mesh.shape)
    return int(math.prod(parts for placement, parts in splits if not placement.is_replicate()))


def with_partial_gradient(tensors: list[object]) -> list[object]:
    return [
        tensor
        for tensor in distributed_among(tensors)
        if any(placement.is_partial() for placement in getattr(tensor.grad, "placements", ()))
    ]


def _corner_of(tensor: Any, whole: tuple[int, ...]) -> tuple[int, ...] | None:
    """As torch.chunk splits, and without torch's own function for it, which runs ops."""
    coordinates = tensor.device_mesh.get_coordinate()
    if coordinates is None:
        return None
    splits = [
        (placement, parts, coordinate)
        for placement, parts, coordinate in zip(tensor.placements, tensor.device_mesh.shape, coordinates)
        if hasattr(placement, "dim")
    ]
    corner, extent = [0] * len(whole), list(whole)
    # FSDP's strided placement comes first in the mesh, and splits what tensor parallelism has split before it.
    for placement, parts, coordinate in sorted(splits, key=lambda split: hasattr(split[0], "split_factor")):
        chunk = math.ceil(extent[placement.dim] / parts)
        start = min(chunk * coordinate, extent[placement.dim])
        corner[placement.dim] += start
        extent[placement.dim] = min(chunk, extent[placement.dim] - start)
    return tuple(corner)
