"""Every network is given to DDP, also the frozen one that only scores the other's output.

gradblame run -- torchrun --nproc-per-node 2 samples/frozen_network_wrapped.py [--fixed]
"""

import sys

import torch
from ranks import process_group
from torch import nn
from torch.nn.parallel import DistributedDataParallel

with process_group():
    policy = DistributedDataParallel(nn.Linear(6, 3))
    reward = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    reward.requires_grad_(False)
    if "--fixed" not in sys.argv:
        reward = DistributedDataParallel(reward)
    optimizer = torch.optim.Adam(policy.parameters(), maximize=True)
    for states in torch.randn(3, 5, 6):
        reward(policy(states)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
