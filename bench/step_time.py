"""The cost of a training step under gradblame and under other tools, as a ratio to plain PyTorch.

    python bench/step_time.py [--device cuda] [--ranks N] [--tools NAME...] -- [WORKLOAD...]

Each tool trains in processes of its own, and takes turns with a plain run, one at a time and in alternating order, so
that both meet the same load on the machine. The table gives the median of the pairs' ratios, and their quartiles.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GRADBLAME = os.environ.get("GRADBLAME_PROGRAM", "gradblame")
STEPPER, FINE_TUNE = (Path(__file__).with_name(name) for name in ("stepper.py", "fine_tune.py"))
# Left to itself, malloc returns memory in one process and not in another, which moves a step by a tenth.
SETTINGS = {"OMP_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": str(1 << 32), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}
RECORDERS = {"gradblame": [], "values_off": ["--values", "off"], "light": ["--light"]}
# The first steps are recorded or read in full, and are not timed.
FULL_STEPS, FULL_STEPS_UNDER_LIGHT = 5, 33
# A second plain run shows the noise.
CLOSE_TO_PLAIN = (*RECORDERS, "plain")


class Job(contextlib.AbstractContextManager):
    def __init__(self, tool: str, workload: str, options: argparse.Namespace) -> None:
        self.folder = tempfile.TemporaryDirectory()
        command = [sys.executable, str(FINE_TUNE if workload == "trainer" else STEPPER), tool, workload, options.device]
        command = [GRADBLAME, "run", *RECORDERS[tool], "--", *command] if tool in RECORDERS else command
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.ranks = []
        for rank in range(options.ranks):
            place = {"RANK": str(rank), "WORLD_SIZE": str(options.ranks)} if options.ranks > 1 else {}
            env = os.environ | SETTINGS | place
            self.ranks.append(subprocess.Popen(command, cwd=self.folder.name, env=env, **pipes))

    def turn(self) -> float:
        for rank in self.ranks:
            print(file=rank.stdin, flush=True)
        return max(self.answer(rank) for rank in self.ranks)

    @staticmethod
    def answer(rank: subprocess.Popen[str]) -> float:
        if line := rank.stdout.readline():
            return float(line)
        sys.stderr.write(rank.stderr.read())
        raise ChildProcessError(f"ended with status {rank.wait()}")

    def __exit__(self, *_: object) -> None:
        for rank in self.ranks:
            rank.communicate()
        self.folder.cleanup()


def compare(plain: Job, observed: Job, seconds: float, warm_up: int) -> str:
    for job in (plain, observed) * warm_up:
        job.turn()
    pairs, end = [], time.monotonic() + seconds
    while len(pairs) < 3 or time.monotonic() < end:
        pairs.append({job: job.turn() for job in (plain, observed)[:: (-1) ** len(pairs)]})
    low, middle, high = statistics.quantiles([pair[observed] / pair[plain] for pair in pairs], method="inclusive")
    usual = statistics.median(pair[plain] for pair in pairs)
    return f"{middle:7.3f}x  ({low:.3f} to {high:.3f})  {len(pairs)} pairs, plain {usual * 1e3:.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["gpt2-16", "gpt2-256", "resnet18"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--ranks", type=int, default=1, help="more than one trains under DDP")
    parser.add_argument("--tools", nargs="+", default=["gradblame", "detect_anomaly"], help="see stepper.py")
    parser.add_argument("--seconds", type=float, default=30, help="for gradblame and plain; the others get a sixth")
    options = parser.parse_args()
    for workload in options.workloads:
        with Job("plain", workload, options) as plain:
            for tool in options.tools:
                with Job(tool, workload, options) as observed:
                    try:
                        row = compare(
                            plain,
                            observed,
                            options.seconds / (1 if tool in CLOSE_TO_PLAIN else 6),
                            FULL_STEPS_UNDER_LIGHT if tool == "light" else FULL_STEPS,
                        )
                    except ChildProcessError as error:
                        if tool in CLOSE_TO_PLAIN:
                            raise
                        row = str(error)
                print(f"{workload:9} {options.ranks} {tool:15} {row}", flush=True)


if __name__ == "__main__":
    main()
