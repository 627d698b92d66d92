"""From the second step on the recorder takes short cuts, which must show all that the first step did."""

import pytest
from harness import gradblame, record

pytestmark = pytest.mark.core

VARIED = """
import contextlib, torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2
    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2

layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))
layers[1].weight.register_hook(lambda gradient: gradient * 3)
layers[2].weight.register_post_accumulate_grad_hook(lambda weight: None)
optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)
for step in range(14):
    with torch.profiler.profile() if step == 11 else contextlib.nullcontext():
        hidden = Double.apply(layers[0](torch.ones(2, 4)))
        hidden = checkpoint(layers[1], hidden, use_reentrant=True) + hidden
        hidden = checkpoint(layers[2], hidden, use_reentrant=False).relu_()
        hidden.retain_grad()
        loss = layers[4](layers[3](hidden)).square().mean()
        torch.autograd.grad(loss, layers[4].bias, retain_graph=True)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""
FRESH_MODULES = """
import torch
from torch import nn

class Gate(nn.Module):
    def forward(self, x):
        return self.bend(self.inner(x)).add_(1)  # CAUSE

model = nn.Module()
head = nn.Linear(4, 1)
for step in range(60):
    # The new module nearly always gets the address of one that has died.
    name = "first" if step % 2 else "second"
    setattr(model, name, None)
    gate = Gate()
    gate.inner, gate.bend = nn.Linear(4, 4), torch.exp if step == 59 else torch.sin
    setattr(model, name, gate)
    optimizer = torch.optim.SGD([*gate.parameters(), *head.parameters()], lr=0.01)
    for _ in range(2):
        optimizer.zero_grad()
        head(gate(torch.randn(2, 4))).square().mean().backward()
        optimizer.step()
    del gate, optimizer
"""
STRUCTURE = ("Op", "Function", "BackwardBegin", "BackwardEnd", "Gradient", "Recomputed", "Adopted")


def steps_in(folder):
    (trace,) = folder.rglob("*.gbt")
    steps = [[]]
    for line in gradblame("dump", trace, folder=folder).stdout.splitlines():
        words = line.split()
        if words[1] == "Step":
            steps.append([])
        elif words[1] in STRUCTURE and not line.startswith(" "):
            steps[-1].append((words[1], words[2], words[-1]))
    return steps[:-1]


def test_every_step_shows_the_same_also_under_a_profiler(tmp_path):
    record(tmp_path, VARIED)
    first, *later = steps_in(tmp_path)
    assert sum(kind == "Gradient" for kind, _, _ in later[0]) >= 10
    assert first[-len(later[0]) :] == later[0]
    assert later == [later[0]] * 13


def test_a_module_at_a_dead_ones_address_is_itself(tmp_path):
    finding = record(tmp_path, FRESH_MODULES).assert_blames("inplace-modification", "inplace-op")
    assert finding["cause"]["location"]["module"] == "first"
