"""The instructions of a training step under gradblame, over plain PyTorch's, as callgrind counts them.

    python bench/instructions.py [WORKLOAD...]

Unlike the time, the count does not depend on what else the machine does. It takes some minutes for the default
workload, and far longer for a compute-bound one.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from step_time import GRADBLAME, RECORDERS, SETTINGS

# None of these steps is audited. Under --light the recorder samples none in full, and reads no large gradient in them.
WARM_UP, COUNTED = 20, 3
SWITCH = """#include <valgrind/callgrind.h>
void start(void) { CALLGRIND_START_INSTRUMENTATION; }
void stop(void) { CALLGRIND_STOP_INSTRUMENTATION; }
"""


def train(workload: str, switch: str) -> None:
    import torch
    from models import WORKLOADS, trainer

    torch.manual_seed(0)
    step, counting = trainer(*WORKLOADS[workload]("cpu")), ctypes.CDLL(switch)
    for _ in range(WARM_UP):
        step()
    counting.start()
    for _ in range(COUNTED):
        step()
    counting.stop()


def count(tool: str, workload: str, folder: Path) -> int:
    profile = folder / f"{workload}-{tool}.out"
    command = ["valgrind", "--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={profile}"]
    command += [sys.executable, __file__, "--switch", str(folder / "switch.so"), workload]
    if tool in RECORDERS:
        command = [GRADBLAME, "run", *RECORDERS[tool], "--", *command]
    env = os.environ | SETTINGS | {"PYTHONHASHSEED": "0"} | ({"GRADBLAME_LIGHT_AFTER": "4"} if tool == "light" else {})
    subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)
    return int(re.findall(r"^totals: (\d+)", profile.read_text(), re.MULTILINE)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["gpt2-16"])
    parser.add_argument("--keep", type=Path, help="a folder for callgrind's profiles")
    parser.add_argument("--switch", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.switch:
        return train(options.workloads[0], options.switch)
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(os.cpu_count()) as pool:
        folder = (options.keep or Path(temporary)).resolve()
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", folder / "switch.so"], input=SWITCH, text=True, check=True)
        for workload in options.workloads:
            counts = {tool: pool.submit(count, tool, workload, folder) for tool in ("plain", *RECORDERS)}
            for tool in RECORDERS:
                print(f"{workload:9} {tool:11} {counts[tool].result() / counts['plain'].result():.3f}x", flush=True)


if __name__ == "__main__":
    main()
