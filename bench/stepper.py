"""stepper.py TOOL WORKLOAD DEVICE: for each line that it reads, trains under the tool and prints a step's seconds."""

import contextlib
import os
import sys
import time

import torch
import torch.distributed as dist
from models import WORKLOADS, trainer

tool, workload, device = sys.argv[1:]
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
torch.manual_seed(0)
model, loss_of = WORKLOADS[workload](device)
ranks = int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    dist.set_debug_level(dist.DebugLevel.DETAIL if tool == "ddp_debug" else dist.DebugLevel.OFF)
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=int(os.environ["RANK"]), world_size=ranks)
    model = torch.nn.parallel.DistributedDataParallel(model)


def forward_under_torchlens(inputs):
    import torchlens

    outputs = []
    with model.register_forward_hook(lambda module, arguments, output: outputs.append(output)):
        torchlens.trace(model, inputs)
    return outputs[-1]


def observing():
    if tool == "detect_anomaly":
        return torch.autograd.set_detect_anomaly(True, check_nan=False)
    if tool == "debug_mode":
        from torch.utils._debug_mode import DebugMode

        return DebugMode(record_stack_trace=True)
    return contextlib.nullcontext()


def timed_step():
    start = time.perf_counter()
    with observing():
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


step = trainer(model, (lambda _: loss_of(forward_under_torchlens)) if tool == "torchlens" else loss_of)
for _ in sys.stdin:
    # The other process has just had the caches, which a short step would feel.
    if workload.startswith(("gpt2-16", "experts")) or device == "cuda":
        timed_step()
    print(timed_step(), file=answers, flush=True)
os._exit(0)
