"""Start-up, memory, trace size and the speed of analysis.

python bench/footprint.py [startup] [long_run] [sizes] [large_step] [many_ranks]
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from replicate import replicate

GRADBLAME = os.environ.get("GRADBLAME_PROGRAM", "gradblame")
LONG_RUN = Path(__file__).with_name("long_run.py")
LARGE_STEP = """
import torch
first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()])
hidden = first(torch.ones(2)).detach()
for _ in range({ops}):
    hidden = hidden * 1
second(hidden).sum().backward()
optimizer.step()
"""


@dataclass
class Ran:
    output: str
    seconds: float
    peak_mb: float


def run(*command: object) -> Ran:
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        output = child.stdout.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"failed: {command}")
    return Ran(output, time.perf_counter() - start, usage.ru_maxrss / 1e3)


def record(folder: Path, *arguments: object) -> Ran:
    return run(GRADBLAME, "run", "-o", folder, "--", sys.executable, *arguments)


def analyse(folder: Path, what: str) -> dict:
    report = run(GRADBLAME, "report", folder, "--format", "json")
    page = run(GRADBLAME, "report", folder, "--format", "html")
    print(f"analysis of {what}: {report.seconds:.2f} s, {report.peak_mb:.0f} MB; with the page {page.seconds:.2f} s")
    return json.loads(report.output)


def startup(folder: Path) -> None:
    """Times both up to the program's first line after `import torch`."""
    program = ["-c", "import os, time, torch; print(time.time(), flush=True); os._exit(0)"]
    ways = [lambda: run(sys.executable, *program), lambda: record(folder, *program)]
    extras = []
    for turn in range(9):
        delays = {}
        for index in (turn % 2, 1 - turn % 2):
            start = time.time()
            delays[index] = float(ways[index]().output) - start
        extras.append(delays[1] - delays[0])
    print(f"start-up: {statistics.median(extras):+.2f} s, the median of {len(extras)} pairs")


def long_run(folder: Path) -> None:
    plain = float(run(sys.executable, LONG_RUN, "mlp", 2000).output.split()[-1])
    blames = []
    for steps, fault_step in [(10_000, 1), (100_000, 50_000)]:
        early, late = map(float, record(folder / str(steps), LONG_RUN, "mlp", steps, fault_step).output.split())
        print(f"memory beyond plain: {early - plain:.1f} MB at step {steps // 10}, {late - plain:.1f} MB at {steps}")
        finding = analyse(folder / str(steps), f"{steps} steps")["findings"][0]
        blames.append((finding["kind"], finding["cause"]["kind"], finding["cause"]["location"]["line"]))
        print(f"fault at step {fault_step}: {blames[-1]} at step {finding['step']}")
    if blames[0] != blames[1]:
        sys.exit("the late fault is blamed otherwise than the early one")


def sizes(folder: Path) -> None:
    for workload, steps in [("gpt2-16", 200), ("experts", 1000)]:
        stored = []
        for count in (steps, 3 * steps):
            memory = record(folder / f"{workload}-{count}", LONG_RUN, workload, count).output.split()[-1]
            stored.append(next((folder / f"{workload}-{count}").rglob("*.gbt")).stat().st_size)
        extra = float(memory) - float(run(sys.executable, LONG_RUN, workload, steps).output.split()[-1])
        print(f"{workload}: {(stored[1] - stored[0]) / (2 * steps):.0f} bytes a step, {extra:.1f} MB beyond plain")


def large_step(folder: Path) -> None:
    for ops in (100_000, 1_000_000):
        (folder / "large.py").write_text(LARGE_STEP.format(ops=ops))
        record(folder / str(ops), folder / "large.py")
        if analyse(folder / str(ops), f"a step of {ops} ops")["findings"][0]["cause"]["kind"] != "detach":
            sys.exit("the detach was not found")


def many_ranks(folder: Path) -> None:
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    record(folder / "real", *launch, LONG_RUN, "gpt2-16", 100)
    for ranks in (102, 1024):
        replicate(folder / "real", folder / str(ranks), ranks)
        if len(analyse(folder / str(ranks), f"{ranks} replicated ranks")["ranks"]) != ranks:
            sys.exit("the copies were not taken for one job")


PARTS = {part.__name__: part for part in (startup, long_run, sizes, large_step, many_ranks)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Path(scratch))
