"""Gives a distributed program `shard(model, *units)`, in one of torch's ways to shard."""

import pytest
from distributed import record_ranks, replay_ranks
from harness import torch_release

FSDP1 = """
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, ShardingStrategy

def shard(model, *units):
    policy = lambda module, recurse, **_: recurse or module in units
    return FSDP(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), {})
"""

FSDP2 = """
from torch.distributed.fsdp import fully_shard

def shard(model, *units):
    mesh = dist.device_mesh.init_device_mesh("cpu", {})
    for module in (*units, model):
        fully_shard(module, mesh=mesh)
    return model
"""

TENSOR_PARALLEL = """
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

def shard(model, *units):
    mesh = dist.device_mesh.init_device_mesh("cpu", (world,))
    for unit in units:
        parallelize_module(unit, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model
"""

WAYS = {
    "fsdp1": FSDP1.format(""),
    "fsdp1_original": FSDP1.format("use_orig_params=True"),
    "fsdp2": FSDP2.format("(world,)"),
    "hybrid": FSDP2.format('(2, 2), mesh_dim_names=("replicas", "shards")'),
    "tensor_parallel": TENSOR_PARALLEL,
}


def ranks_for(way):
    if not way.startswith("fsdp1") and torch_release() < (2, 13):
        pytest.skip("this torch shards DTensors only on a GPU")
    return 4 if way == "hybrid" else 2


def record_sharded(folder, way, *parts, **options):
    return record_ranks(folder, WAYS[way], *parts, ranks=ranks_for(way), **options)


def replay_sharded(folder, way, *parts):
    return replay_ranks(folder, WAYS[way], *parts, ranks=ranks_for(way))
