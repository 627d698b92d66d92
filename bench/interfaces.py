"""The time of each command, of the Python and pytest interfaces, and of the builds.

python bench/interfaces.py [commands] [baseline] [blocks] [tests] [builds]
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

from footprint import GRADBLAME, record, run, run_parts

FAULTY = """
import sys, torch, transformers
layers, steps = map(int, sys.argv[1:])
torch.manual_seed(0)
config = transformers.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=32, num_layers=layers, num_heads=2)
model, tokens = transformers.T5Model(config), torch.randint(64, (2, 6))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(steps):
    encoded = model.encoder(tokens).last_hidden_state.detach()
    model.decoder(tokens, encoder_hidden_states=encoded).last_hidden_state[..., 0].square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
CUT_LAYER = "encoder.block.0.layer.0.SelfAttention.q.weight"
MANY_FINDINGS = """
import torch
layers = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range({count} + 1))
optimizer, x = torch.optim.SGD(layers.parameters()), torch.ones(2)
for _ in range(3):
    total = layers[-1](x)
{cuts}
    total.sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
TRAINING = """
import gradblame, pytest, sys, torch, transformers
def train():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
"""
BLOCKS = """
import time
for count in map(int, sys.argv[1:]):
    start = time.perf_counter()
    for _ in range(count):
        with gradblame.record():
            train()
    print(f"{(time.perf_counter() - start) * 1e3 / count:.0f} ms")
"""
TESTS = """
@pytest.mark.parametrize("number", range(500))
def test_training(number):
    train()
"""


def show(what: str, *command: object, statuses: tuple[int, ...] = (0, 1)) -> None:
    ran = run(*command, statuses=statuses)
    print(f"{what}: {ran.seconds:.2f} s, {ran.peak_mb:.0f} MB", flush=True)


def commands(folder: Path) -> None:
    (folder / "train.py").write_text(FAULTY)
    for layers, steps in [(1, 10), (24, 300)]:
        first, second = runs = [folder / f"{layers}{name}" for name in "ab"]
        for each in runs:
            record(each, folder / "train.py", layers, steps)
        formats = [["report", first, "--format", name] for name in ("text", "json", "csv", "html", "dot", "svg")]
        others = [["check", first], ["why", CUT_LAYER, first], ["fix", first], ["diff", first, second]]
        for command in [*formats, *others, ["diff", "--values", first, second]]:
            words = " ".join(word for word in command if isinstance(word, str) and word != CUT_LAYER)
            show(f"T5 of {layers} layers, {steps} steps, {words}", GRADBLAME, *command)


def baseline(folder: Path) -> None:
    for count in (100, 1000):
        cuts = "\n".join(f"    total = total + layers[{index}](x).detach()" for index in range(count))
        (folder / "train.py").write_text(MANY_FINDINGS.format(count=count, cuts=cuts))
        record(folder / str(count), folder / "train.py")
        (config := folder / f"{count}.toml").touch()
        check = [GRADBLAME, "check", folder / str(count), "--config", config]
        run(*check, "--write-baseline")
        show(f"check with a baseline of {count} findings", *check, statuses=(0,))


def blocks(folder: Path) -> None:
    (folder / "blocks.py").write_text(TRAINING + BLOCKS)
    _, first, last = run(sys.executable, folder / "blocks.py", 1, 100, 900).output.splitlines()
    print(f"record(): {first} each for the first 100, and {last} for the next 900")


def tests(folder: Path) -> None:
    (folder / "test_training.py").write_text(TRAINING + TESTS)
    for options in ([], ["--gradblame"]):
        show(f"pytest {options} over 500 tests", sys.executable, "-m", "pytest", folder, *options, statuses=(0,))


def builds(folder: Path) -> None:
    os.environ.update(GRADBLAME_CACHE=str(folder / "cache"), CCACHE_DISABLE="1")
    show("the recorder's build", GRADBLAME, "build")
    del os.environ["GRADBLAME_CACHE"]


if __name__ == "__main__":
    run_parts(commands, baseline, blocks, tests, builds)
