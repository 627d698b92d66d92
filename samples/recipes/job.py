"""Trains on any number of ranks, with accumulation. With --resume it forgets the optimizer's state."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

STEPS, SAVED_AFTER, MICRO_BATCHES = 40, 20, 4
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

torch.manual_seed(0)
data = torch.randn(STEPS, MICRO_BATCHES, 8, 6)
model = network = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 6))
optimizer = torch.optim.AdamW(model.parameters())
if "--resume" in sys.argv:
    network.load_state_dict(torch.load("checkpoint.pt")["model"])
if ranks > 1:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(network)

for step in range(SAVED_AFTER if "--resume" in sys.argv else 0, STEPS):
    for batch in data[step, :, rank::ranks]:
        loss = nn.functional.mse_loss(model(batch), batch) / MICRO_BATCHES
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step + 1 == SAVED_AFTER and rank == 0:
        torch.save({"model": network.state_dict(), "optimizer": optimizer.state_dict()}, "checkpoint.pt")

if ranks > 1:
    dist.barrier()
    dist.destroy_process_group()
