"""The training program of footprint.py. It prints its resident memory in MB after a tenth of its steps, and at the end.

python bench/long_run.py WORKLOAD STEPS [FAULT_STEP]
"""

import os
import sys
import time
from pathlib import Path

import torch
from models import WORKLOADS, trainer

workload, steps = sys.argv[1], int(sys.argv[2])
fault_step = int(sys.argv[3]) if len(sys.argv) > 3 else 0
torch.manual_seed(0)
torch.set_num_threads(1)
model, loss_of = WORKLOADS[workload]("cpu")
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=workload == "experts")


def loss_with_fault(model):
    loss = loss_of(model).exp()
    if number == fault_step:
        loss += 1  # the fault
    return loss


step = trainer(model, loss_with_fault)
for number in range(1, steps + 1):
    try:
        step()
    except RuntimeError:
        if number != fault_step:
            raise
    if number in (max(1, steps // 10), steps):
        print(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6)
if "RANK" in os.environ:
    torch.distributed.destroy_process_group()
    time.sleep(0.3)  # Gloo's threads can abort an interpreter that exits at once.
