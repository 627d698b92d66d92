"""What the distributed samples share."""

import contextlib
import time

import torch
import torch.distributed as dist


@contextlib.contextmanager
def process_group():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    yield
    dist.destroy_process_group()
    time.sleep(0.3)  # Gloo's threads can abort an interpreter that exits at once.
