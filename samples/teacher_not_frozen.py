"""A teacher runs under no_grad, but its parameters are still trainable, so DDP waits for their gradients.

gradblame run -- torchrun --nproc-per-node 2 samples/teacher_not_frozen.py [--fixed]
"""

import sys

import torch
from ranks import process_group
from torch import nn


class Distillation(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Linear(6, 3)
        self.teacher = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 3))
        if "--fixed" in sys.argv:
            self.teacher.requires_grad_(False)

    def forward(self, inputs):
        with torch.no_grad():
            target = self.teacher(inputs)
        return nn.functional.mse_loss(self.student(inputs), target)


with process_group():
    model = nn.parallel.DistributedDataParallel(Distillation())
    optimizer = torch.optim.SGD(model.module.student.parameters(), lr=0.1)
    for batch in torch.randn(3, 5, 6):
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
