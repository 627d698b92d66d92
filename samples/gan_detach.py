"""A GAN under one DDP wrapper. The critic's loss rightly detaches the fake, so its backward skips the generator.

gradblame run -- torchrun --nproc-per-node 2 samples/gan_detach.py [--fixed]
"""

import sys

import torch
from ranks import process_group
from torch import nn
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 6))
        self.critic = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, real, player):
        fake = self.generator(torch.randn(len(real), 4))
        if player == "generator":
            return softplus(-self.critic(fake)).mean()
        score = self.critic(fake.detach())
        return (softplus(score) + softplus(-self.critic(real))).mean()


with process_group():
    gan = Gan()
    model = DistributedDataParallel(gan, find_unused_parameters="--fixed" in sys.argv)
    optimizers = {name: torch.optim.Adam(part.parameters()) for name, part in gan.named_children()}
    for real in torch.randn(3, 8, 6):
        for player, optimizer in optimizers.items():
            optimizer.zero_grad()
            model(real, player).backward()
            optimizer.step()
