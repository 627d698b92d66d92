"""A fault inside a sharded model is blamed as in a plain one, under the user's own names."""

import itertools

import pytest
from harness import assert_step_and_edit
from sharding import WAYS, replay_sharded

pytestmark = pytest.mark.recorded

PROGRAM = """
class DropsGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        return inputs * 2

    @staticmethod
    def backward(context, gradient):
        return None

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))  {at_first}
        self.second = mlp()
        self.scale = nn.Parameter(torch.ones(4))

    def forward(self, x):
        {forward}
        return self.second(x) * self.scale

net = Net()
model = shard(net, net.first, net.second)
optimizer = torch.optim.SGD({held}, lr=0.1, foreach=False)  {at_optimizer}
for step in range(3):
    loss = model(batch()).square().mean()
    {backward}
    optimizer.step()
    optimizer.zero_grad()
"""
USUAL = {
    "at_first": "",
    "at_optimizer": "",
    "forward": "x = self.first(x)",
    "held": "model.parameters()",
    "backward": "loss.backward()",
}
FIRST = {"first.0.weight", "first.0.bias", "first.2.weight", "first.2.bias"}
UNUSED, NEXT = "unused-parameter", "\n        "

FAULTS = {
    "detach": (UNUSED, {"forward": "x = self.first(x).detach()  # CAUSE"}),
    "data": (UNUSED, {"forward": "x = (self.first(x) + 1).data + 1  # CAUSE"}),
    "no-grad": (UNUSED, {"forward": f"with torch.no_grad():  # CAUSE{NEXT}    x = self.first(x)"}),
    "left-autograd": (UNUSED, {"forward": "x = x + self.first(x).mean().item()  # CAUSE"}),
    "non-differentiable-op": (UNUSED, {"forward": "x = x * (self.first(x) > 0)  # CAUSE"}),
    "custom-function": (UNUSED, {"forward": "x = DropsGradient.apply(self.first(x))  # CAUSE"}),
    "output-dropped": (UNUSED, {"forward": "self.first(x)  # CAUSE"}),
    "never-called": (UNUSED, {"forward": "pass", "at_first": "# CAUSE"}),
    "not-in-optimizer": (
        "optimizer-mismatch",
        {"held": "[p for name, p in model.named_parameters() if 'first' not in name]", "at_optimizer": "# CAUSE"},
    ),
    "inplace-op": ("inplace-modification", {"forward": f"x = self.first(x).exp(){NEXT}x += 1  # CAUSE"}),
    "earlier-backward": ("graph-freed", {"backward": "loss.backward()  # CAUSE\n    loss.backward()"}),
}

EDITS = {
    "detach": "x = self.first(x)",
    "data": "x = (self.first(x) + 1) + 1",
    "left-autograd": "x = x + self.first(x).mean()",
    "inplace-op": "x = x + 1",
}


def step_of(cause, way):
    if cause == "custom-function" and way.startswith("fsdp1"):  # Only FSDP1 raises on the missing gradient.
        return 1
    return {"inplace-op": 1, "earlier-backward": 2}.get(cause)


def edit_of(cause, way):
    under_fsdp2 = way in ("fsdp2", "hybrid")
    if cause not in EDITS or (cause == "detach" and under_fsdp2):
        return None
    return ("safe" if cause == "inplace-op" and not under_fsdp2 else "unsafe", EDITS[cause])


# DTensor's own backward fails on a gradient of None.
COMBINATIONS = [each for each in itertools.product(FAULTS, WAYS) if each != ("custom-function", "tensor_parallel")]


@pytest.mark.parametrize(("cause", "way"), COMBINATIONS)
def test_fault_is_blamed_as_without_sharding(tmp_path, cause, way):
    kind, changes = FAULTS[cause]
    finding = replay_sharded(tmp_path, way, PROGRAM.format(**USUAL | changes)).assert_blames(kind, cause)
    if kind in (UNUSED, "optimizer-mismatch"):
        assert set(finding["parameters"]) == FIRST
    assert_step_and_edit(finding, step_of(cause, way), edit_of(cause, way))


@pytest.mark.parametrize("way", WAYS)
def test_sound_program_is_healthy(tmp_path, way):
    replay_sharded(tmp_path, way, PROGRAM.format(**USUAL)).assert_silent()
