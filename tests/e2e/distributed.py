"""The frame that the programs of the rank and FSDP tests run in."""

import textwrap

from harness import record
from recordings import replay

PRELUDE = """\
import contextlib, copy, datetime, os, signal, sys, time
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=30))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)

def mlp(*extra):
    return nn.Sequential(nn.Linear(4, 8), *extra, nn.Tanh(), nn.Linear(8, 4))

def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)

def batch():
    return torch.randn(4, 4) + rank

PATIENCE = datetime.timedelta(seconds=6)

def impatient():
    dist.barrier()
    getattr(dist, "set_timeout", dist.distributed_c10d._set_pg_timeout)(PATIENCE)

"""

# Gloo's threads can abort an interpreter that exits at once.
ENDING = "\ndist.destroy_process_group()\ntime.sleep(0.3)\n"


def program(*parts):
    return PRELUDE + "".join(textwrap.dedent(part) for part in parts) + ENDING


def record_ranks(folder, *parts, ranks=2, arguments=(), **options):
    return record(folder, program(*parts), *arguments, ranks=ranks, **options)


def replay_ranks(folder, *parts, ranks=2):
    return replay(folder, program(*parts), ranks=ranks)
