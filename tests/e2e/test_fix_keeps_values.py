"""In generated programs with aliases, containers, hooks and several optimizers, a safe edit keeps the first loss."""

import random

import pytest
from harness import execute, gradblame, launcher, record

HEAD = """import torch
from torch import nn
torch.manual_seed(0)
body, head, act = nn.Linear(4, 4), nn.Linear(4, 1), nn.ReLU(inplace=True)
stack = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
optimizers = {optimizers}
kept = {{}}
def keep(tensor):
    kept["it"] = tensor
    return tensor
def made(x):
    result = body(x).tanh()
    return result
def made_and_kept(x):
    result = body(x).tanh()
    kept["it"] = result
    return result
def shift(tensor):
    tensor += 1
{hook}
def loss_of(x):
"""
TAIL = """for step in range(3):
    loss = loss_of(torch.randn(6, 4))
    if step == 0:
        print(loss.item().hex())
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
"""
OPTIMIZERS = [
    "[torch.optim.SGD(nn.ModuleList([body, head, stack]).parameters(), lr=0.1)]",
    "[torch.optim.SGD(each.parameters(), lr=0.1) for each in (body, head, stack)]",
]
HOOK = "stack.register_forward_hook(lambda layer, inputs, output: kept.update(it=output))"
# A statement that makes `h`, with the other holder that it leaves.
MAKERS = [
    ("h = body(x).tanh()", None),
    ("h = torch.sigmoid(body(x))", None),
    ("h = made(x)", None),
    ("h = stack(x)", None),
    ("h = made_and_kept(x)", 'kept["it"]'),
    ("h = keep(body(x).tanh())", 'kept["it"]'),
    ("h = twin = body(x).exp()", "twin"),
    ("h = (twin := body(x).exp())", "twin"),
    ("whole = body(x).tanh()\n    h = whole[:]", "whole"),
]
# A statement between the making and the write, likewise.
USES = [
    ("pass", None),
    ("x = x + h[0].mean() * h.shape[0]", None),
    ("other = h", "other"),
    ("pair = (h + 1, h)", "pair[1]"),
    ("keep(h)", 'kept["it"]'),
    ("flat = h.view(-1)", "flat"),
    ("same = h.float()", "same"),
    ("same = nn.functional.dropout(h, training=False)", "same"),
    ("plain = h.detach()", "plain"),
    ("numbers = h.detach().numpy()", "float(numbers.sum()) * x"),
    ("later = lambda seen=h: seen", "later()"),
]
WRITES = [
    "h += 1",
    "h *= x",
    "h -= torch.ones(4, dtype=torch.float64) / 3",
    "h.mul_(2)",
    "h = h.sub_(0.5)",
    "twice = h.mul_(2)",
    "h[:, 0] = 3",
    "h = act(h)",
    "act(h)",
    "h = act(h) + h",
    "shift(h)",
    "for part in [h]:\n        part -= 0.5",
    "for _ in range(2):\n        h += 1",
]


def generate(seed):
    choose = random.Random(seed).choice
    (making, first), (use, second), write = choose(MAKERS), choose(USES[:2] * 4 + USES), WRITES[seed % len(WRITES)]
    hook = choose([HOOK, ""]) if "stack" in making else ""
    holders = [each for each in (first, second, hook and 'kept["it"]') if each]
    terms = ["head(h).square().mean()", "(body(x) + stack(x)).mean()", *(f"({each}).sum()" for each in holders)]
    if hook:
        terms[1] = "body(x).mean()"
    lines = (making, use, write, "return " + " + ".join(terms))
    source = HEAD.format(optimizers=choose(OPTIMIZERS), hook=hook) + "".join(f"    {line}\n" for line in lines) + TAIL
    return source, not holders and making.startswith("h = body") and write in WRITES[:5]


@pytest.mark.parametrize("seed", [*range(26), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(26, 400))])
def test_a_safe_edit_keeps_the_first_loss_bit_for_bit(tmp_path, seed):
    source, is_plain = generate(seed)
    run = record(tmp_path, source)
    broken = run.result
    assert run.problems()[0]["kind"] == "inplace-modification", broken.stderr
    if gradblame("fix", "--apply", folder=tmp_path).returncode != 0:
        assert not is_plain and (tmp_path / "train.py").read_text() == source
        return
    mended = execute(launcher(1), tmp_path)
    assert (mended.returncode, mended.stdout) == (0, broken.stdout), (tmp_path / "train.py").read_text()
