"""The runs whose reports the tests look at. Each is recorded once."""

import functools
import shutil
import tempfile
from pathlib import Path

from distributed import record_ranks
from harness import ROOT, gradblame, record

PLAIN = """\
import torch
from torch import nn

torch.manual_seed(0)
"""

TRANSFORMER = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(8), nn.LayerNorm(8)
        self.attention = nn.MultiheadAttention(8, 2)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, states):
        normed = self.norm1(states)
        states = states + self.attention(normed, normed, normed)[0]
        return states + self.mlp(self.norm2(states))

class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.layers = nn.ModuleList(Block() for _ in range(48))
        self.head = nn.Linear(8, 20)

    def forward(self, tokens):
        states = self.embed(tokens)
        for depth, layer in enumerate(self.layers):
            states = layer(states.detach() if depth == 30 else states)  # CAUSE
        return self.head(states)

model = Transformer()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for tokens in torch.randint(20, (2, 5)):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(tokens), tokens).backward()
    optimizer.step()
"""

HEALTHY = """
class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4).requires_grad_(False)
        self.encoder = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.tags, self.lengths = nn.Linear(4, 3), nn.Linear(4, 1)

    def forward(self, tokens):
        states = self.encoder(self.embed(tokens))
        return self.tags(states).sum() + self.lengths(states).mean()

model = DDP(Tagger())
optimizer = sgd(model)
for tokens in torch.randint(9, (3, 5)):
    optimizer.zero_grad()
    model(tokens).backward()
    optimizer.step()
"""

HANG = """
model = DDP(mlp())
optimizer = sgd(model)
for step in range(4):
    optimizer.zero_grad()
    loss = model(batch()).mean()
    loss.backward()
    optimizer.step()
    if rank == 0 and step == 2:  # CAUSE
        dist.broadcast(loss.detach(), 0)
"""

FSDP = """
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

class Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, inputs):
        self.loss = self.net(inputs).mean()  # CAUSE

keeper = Keeper()
model = FSDP(keeper, device_id=torch.device("cpu"))
optimizer = sgd(model)
model(batch())
keeper.loss.backward()
optimizer.step()
"""

HOSTILE_NAMES = [
    "</script><img src=x onerror=alert(1)>",
    "<!--<script>",
    "q\"uo'te \\N\\l &amp; {a|b}]]>",
    "\x1b[31mred\x07\u202e",
    "编码器 é",
    "{{data}} `tick`",
]
HOSTILE_FILE = 'a<b>&"c\\.py'

# Latin-1 with CRLF, under a name that needs escaping everywhere.
HOSTILE_HELPER = (
    "# coding: latin-1\r\ndef cut(x):\r\n    return len('\xe9\xe9') * x.detach()  # caf\xe9 </script> \x1b[2J \\\r\n"
).encode("latin-1")

HOSTILE = f"""
import runpy
cut = runpy.run_path({HOSTILE_FILE!r})["cut"]
Odd = type("<b>Odd</b>", (nn.Linear,), {{}})
towers = nn.ModuleDict({{name: Odd(2, 2) for name in {HOSTILE_NAMES!a}}})
model = nn.ModuleDict({{"towers": towers, "head": nn.Linear(2, 1)}})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for inputs in torch.randn(2, 3, 2):
    first, second, third, fourth, fifth, sixth = towers.values()
    states = sixth(fifth(fourth(third(second(first(inputs))))))
    model["head"](cut(states)).sum().backward()
    optimizer.step()
"""


def sample(folder, name, ranks):
    shutil.copy(ROOT / "samples/ranks.py", folder)
    return record(folder, (ROOT / "samples" / f"{name}.py").read_text(), ranks=ranks)


def hostile(folder):
    (folder / HOSTILE_FILE).write_bytes(HOSTILE_HELPER)
    return record(folder, PLAIN + HOSTILE)


RUNS = {
    "gan": lambda folder: sample(folder, "gan_detach", 2),
    "in_place": lambda folder: sample(folder, "residual_in_place", 1),
    "transformer": lambda folder: record(folder, PLAIN + TRANSFORMER),
    "healthy": lambda folder: record_ranks(folder, HEALTHY),
    "hang": lambda folder: record_ranks(folder, HANG, options=["--kill-on-hang"]),
    "fsdp": lambda folder: record_ranks(folder, FSDP),
    "hostile": hostile,
}
FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def shown_run(name):
    folder = Path(FOLDER.name) / name
    folder.mkdir()
    return RUNS[name](folder)


def output(name, *arguments):
    """What a command prints about that run."""
    result = gradblame(*arguments, folder=shown_run(name).folder)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def refusal(name, *arguments):
    result = gradblame(*arguments, folder=shown_run(name).folder)
    assert (result.returncode, result.stdout) == (2, "")
    return result.stderr


def line_of(name, text):
    return next(number for number, line in enumerate(shown_run(name).source.splitlines(), 1) if text in line)
