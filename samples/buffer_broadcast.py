"""Two forwards before one backward. Up to torch 2.10, DDP's second broadcast of the buffers spoils the first forward.

gradblame run -- torchrun --nproc-per-node 2 samples/buffer_broadcast.py [--fixed]
"""

import sys

import torch
from ranks import process_group
from torch import nn


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(6, 4)
        self.register_buffer("scale", torch.linspace(1, 2, 4))

    def forward(self, inputs):
        return self.project(inputs) * self.scale


with process_group():
    tower = nn.parallel.DistributedDataParallel(Tower(), broadcast_buffers="--fixed" not in sys.argv)
    optimizer = torch.optim.SGD(tower.parameters(), lr=0.01)
    for left, right in torch.randn(3, 2, 5, 6):
        anchor = tower(left)
        positive = tower(right)
        (anchor - positive).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
