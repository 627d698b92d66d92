"""growth.py SHAPE COUNT: a program with that many models, optimizers, levels of nesting or lines in one function."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Callable

import torch
from torch import nn


def train(loss: Callable[[], torch.Tensor], *optimizers: torch.optim.Optimizer) -> None:
    for _ in range(2):
        loss().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def train_model(model: nn.Module) -> None:
    train(lambda: model(torch.ones(2)), torch.optim.SGD(model.parameters()))


def models(count: int) -> None:
    for _ in range(count):
        train_model(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)))


def optimizers(count: int) -> None:
    layers = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(count))
    own = [torch.optim.SGD(layer.parameters()) for layer in layers]
    train(lambda: sum(layer(torch.ones(2)) for layer in layers), *own)


class Nest(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.own, self.inner = nn.Linear(2, 2), Nest(depth - 1) if depth > 1 else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.inner(self.own(x)) if self.inner else self.own(x).detach()


def nesting(count: int) -> None:
    sys.setrecursionlimit(100 + 10 * count)
    train_model(nn.Sequential(Nest(count), nn.Linear(2, 1)))


def lines(count: int) -> None:
    """Each line lets a number out of torch, which is the most costly to follow."""
    text = ["def loss():\n", "    x = model[0](torch.ones(2))\n", *["    logged = x.sum().item()\n"] * count]
    text.append("    return model[1](x.detach())\n")
    linecache.cache["long.py"] = (0, None, text, "long.py")
    names = {"torch": torch, "model": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))}
    exec(compile("".join(text), "long.py", "exec"), names)
    train(names["loss"], torch.optim.SGD(names["model"].parameters()))


if __name__ == "__main__":
    {shape.__name__: shape for shape in (models, optimizers, nesting, lines)}[sys.argv[1]](int(sys.argv[2]))
