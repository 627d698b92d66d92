"""A shortcut is added with += into the result of a sigmoid, which backward needs as it was.

gradblame run -- python samples/residual_in_place.py [--fixed]
"""

import sys

import torch
from torch import nn


class GatedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(6, 6)

    def forward(self, inputs):
        hidden = self.gate(inputs).sigmoid()
        if "--fixed" in sys.argv:
            return hidden + inputs
        hidden += inputs
        return hidden


model = nn.Sequential(GatedBlock(), nn.Linear(6, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(3, 5, 6):
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
