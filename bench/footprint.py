"""Start-up, memory, trace size and the speed of analysis.

python bench/footprint.py [startup] [long_run] [sizes] [audits] [large_step] [long_job] [many_ranks] [two_runs] [hang]
    [page] [growth] [heap]
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from replicate import replicate

GRADBLAME = os.environ.get("GRADBLAME_PROGRAM", "gradblame")
LONG_RUN = Path(__file__).resolve().with_name("long_run.py")
GROWTH = Path(__file__).resolve().with_name("growth.py")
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
HANG = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
print(time.time(), flush=True)
if dist.get_rank() == 0:
    dist.barrier()
dist.all_reduce(torch.ones(1))
"""
MANY_PARAMETERS = """
import time, torch
torch.distributed.init_process_group("gloo")
layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(1000)))
layers[500].register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
model = torch.nn.parallel.DistributedDataParallel(layers, find_unused_parameters=True)
optimizer = torch.optim.SGD(model.parameters())
for inputs in torch.randn(10, 4):
    model(inputs).sum().backward()
    optimizer.step()
torch.distributed.destroy_process_group()
time.sleep(0.3)
"""
TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


@dataclass
class Ran:
    output: str
    seconds: float
    peak_mb: float


def run(*command: object, statuses: tuple[int, ...] = (0,)) -> Ran:
    start = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        output = child.stdout.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) not in statuses:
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
    for turn in range(15):
        delays = {}
        for index in (turn % 2, 1 - turn % 2):
            start = time.time()
            delays[index] = float(ways[index]().output) - start
        extras.append(delays[1] - delays[0])
    low, middle, high = statistics.quantiles(extras, method="inclusive")
    print(f"start-up: {middle:+.2f} s ({low:+.2f} to {high:+.2f}), {len(extras)} pairs")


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


def audits(folder: Path) -> None:
    steps, stored = 10_000, []
    for name, options in [("with", []), ("without", ["--values", "off"])]:
        run(GRADBLAME, "run", "-o", folder / name, *options, "--", sys.executable, LONG_RUN, "gpt2-16", steps)
        stored.append(next((folder / name).rglob("*.gbt")).stat().st_size)
    print(f"gpt2-16: values and sketches take {(stored[0] - stored[1]) / steps:.0f} bytes a step, over {steps} steps")


def large_step(folder: Path) -> None:
    for ops in (100_000, 1_000_000):
        (folder / "large.py").write_text(LARGE_STEP.format(ops=ops))
        record(folder / str(ops), folder / "large.py")
        if analyse(folder / str(ops), f"a step of {ops} ops")["findings"][0]["cause"]["kind"] != "detach":
            sys.exit("the detach was not found")


def long_job(folder: Path) -> None:
    for workload, counts in [("mlp", (30_000, 300_000)), ("experts", (1000, 10_000))]:
        for steps in counts:
            real, many = folder / f"{workload}-{steps}", folder / f"{workload}-{steps}-8"
            record(real, *TWO_RANKS[:-1], 1, LONG_RUN, workload, steps)
            replicate(real, many, 8)
            analyse(many, f"{workload}, 8 replicated ranks of {steps} steps")


def many_ranks(folder: Path) -> None:
    record(folder / "real", *TWO_RANKS, LONG_RUN, "gpt2-16", 100)
    for ranks in (102, 1024):
        replicate(folder / "real", folder / str(ranks), ranks)
        if len(analyse(folder / str(ranks), f"{ranks} replicated ranks")["ranks"]) != ranks:
            sys.exit("the copies were not taken for one job")


def two_runs(folder: Path) -> None:
    for name in "ab":
        record(folder / name, *TWO_RANKS, LONG_RUN, "gpt2-16", 100)
        replicate(folder / name, folder / f"{name}-64", 64)
    compared = run(GRADBLAME, "diff", "--values", folder / "a-64", folder / "b-64")
    print(f"diff --values of two jobs of 64 replicated ranks: {compared.seconds:.2f} s, {compared.peak_mb:.0f} MB")


def hang(folder: Path) -> None:
    (folder / "hang.py").write_text(HANG)
    command = [GRADBLAME, "run", "--kill-on-hang", "--", sys.executable, *TWO_RANKS, "hang.py"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        explained = next(time.time() for line in job.stderr if "the job hangs" in line)
        print(f"hang: explained {explained - float(job.stdout.readline()[:14]):.1f} s after the mismatch")
        job.communicate()


def page(folder: Path) -> None:
    from playwright.sync_api import sync_playwright

    (folder / "train.py").write_text(MANY_PARAMETERS)
    record(folder / "real", *TWO_RANKS, folder / "train.py")
    replicate(folder / "real", folder / "many", 64)
    run(GRADBLAME, "report", folder / "many", "-o", folder / "page.html")
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--no-sandbox"]).new_page()
        start = time.perf_counter()
        tab.goto((folder / "page.html").as_uri())
        tab.wait_for_selector("html[data-ready]")
        size = (folder / "page.html").stat().st_size
        print(f"page of 2000 parameters on 64 ranks: {size / 1e6:.2f} MB, ready in {time.perf_counter() - start:.2f} s")


def growth(folder: Path) -> None:
    for shape, size in [("models", 800), ("optimizers", 800), ("nesting", 100), ("lines", 1000)]:
        for count in (size, 10 * size):
            record(folder / f"{shape}-{count}", GROWTH, shape, count)
            analyse(folder / f"{shape}-{count}", f"{count} {shape}")


def heap(folder: Path) -> None:
    program = [LONG_RUN, "gpt2-256", 300]
    extra = record(folder, *program).peak_mb - run(sys.executable, *program).peak_mb
    print(f"peak memory of gpt2-256 over 300 steps: {extra:.0f} MB beyond plain")


def run_parts(*parts: Callable[[Path], None]) -> None:
    """Those that the command line names, or all."""
    by_name = {part.__name__: part for part in parts}
    for name in sys.argv[1:] or by_name:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            by_name[name](Path(scratch))


if __name__ == "__main__":
    run_parts(startup, long_run, sizes, audits, large_step, long_job, many_ranks, two_runs, hang, page, growth, heap)
