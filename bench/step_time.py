"""The cost of a training step under gradblame and under other tools, as a ratio to plain PyTorch.

    python bench/step_time.py [--device cuda] [--tools NAME...] [WORKLOAD...]
    torchrun --nproc-per-node 2 bench/step_time.py [WORKLOAD...]

Plain and observed turns alternate in one process. A turn's figure is its fastest step; the table gives the median of
the turns' ratios, and their quartiles.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator

import gradblame
import torch
import torch.distributed as dist
from models import WORKLOADS, trainer
from torch.nn.parallel import DistributedDataParallel

Step = Callable[[], None]
Tool = Callable[[], contextlib.AbstractContextManager[Step]]
TURN_SECONDS = 0.25


class Bench:
    def __init__(self, workload: str, device: str) -> None:
        self.workload, self.device = workload, device
        self.model, self.loss_of = WORKLOADS[workload](device)
        self.step = trainer(DistributedDataParallel(self.model) if dist.is_initialized() else self.model, self.loss_of)
        self.debugged_step: Step | None = None

    @contextlib.contextmanager
    def gradblame(self) -> Iterator[Step]:
        with tempfile.TemporaryDirectory() as folder, gradblame.record(folder):
            yield self.step

    @contextlib.contextmanager
    def detect_anomaly(self) -> Iterator[Step]:
        with torch.autograd.set_detect_anomaly(True, check_nan=False):
            yield self.step

    @contextlib.contextmanager
    def debug_mode(self) -> Iterator[Step]:
        from torch.utils._debug_mode import DebugMode

        def step() -> None:
            with DebugMode(record_stack_trace=True):
                self.step()

        yield step

    @contextlib.contextmanager
    def torchlens(self) -> Iterator[Step]:
        """It logs a forward of its own, so that forward's extra cost is added to a plain step."""
        import torchlens

        log = getattr(torchlens, "trace", None) or torchlens.log_forward_pass

        def logged(inputs: torch.Tensor) -> object:
            outputs = []
            hook = self.model.register_forward_hook(lambda module, arguments, output: outputs.append(output))
            log(self.model, inputs)
            hook.remove()
            return outputs[-1]

        yield trainer(self.model, lambda _: self.loss_of(logged))
        torchlens.backends.torch.wrappers.unwrap_torch()

    @contextlib.contextmanager
    def ddp_debug(self) -> Iterator[Step]:
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        if self.debugged_step is None:
            model, loss_of = WORKLOADS[self.workload](self.device)
            self.debugged_step = trainer(DistributedDataParallel(model, process_group=dist.new_group()), loss_of)
        yield self.debugged_step
        dist.set_debug_level(dist.DebugLevel.OFF)

    def seconds(self, step: Step) -> float:
        start = time.perf_counter()
        step()
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def turn(self, tool: Tool) -> float:
        with tool() as step:
            count = torch.tensor(TURN_SECONDS / min(self.seconds(step), self.seconds(step)))
            if dist.is_initialized():
                dist.broadcast(count, 0)
            return min(self.seconds(step) for _ in range(max(3, int(count))))

    def compare(self, tool: str, turns: int) -> str:
        tools = {"plain": lambda: contextlib.nullcontext(self.step), tool: getattr(self, tool)}
        times = [{name: self.turn(tools[name]) for name in list(tools)[:: (-1) ** turn]} for turn in range(turns)]
        low, middle, high = statistics.quantiles([each[tool] / each["plain"] for each in times], method="inclusive")
        plain = statistics.median(each["plain"] for each in times)
        return f"{self.workload:10} {tool:15} {middle:7.3f}x  ({low:.3f} to {high:.3f})  plain {plain * 1e3:.1f} ms"


def main() -> None:
    is_rank = "RANK" in os.environ
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["gpt2-16", "gpt2-256", "resnet18"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tools", nargs="+", default=["gradblame", "ddp_debug" if is_rank else "detect_anomaly"])
    parser.add_argument("--turns", type=int, default=11, help="for gradblame; the other tools get three")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if is_rank:
        dist.init_process_group("gloo")
    for workload in options.workloads:
        bench = Bench(workload, options.device)
        for tool in options.tools:
            row = bench.compare(tool, options.turns if tool == "gradblame" else 3)
            if not is_rank or dist.get_rank() == 0:
                print(row + ("  (DDP)" if is_rank else ""), flush=True)
    if is_rank:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
