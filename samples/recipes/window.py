"""Records ten steps whenever the file `look` appears. The bug: gradients are never cleared."""

from pathlib import Path

import gradblame
import torch

torch.manual_seed(0)
model = torch.nn.Linear(6, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)


def train_step():
    model(torch.randn(8, 6)).square().mean().backward()
    optimizer.step()


for step in range(1, 1000):
    train_step()
    if step % 500 == 0 and Path("look").exists():
        Path("look").unlink()
        with gradblame.record("gradblame-out") as run:
            for _ in range(10):
                train_step()
        print(run)
