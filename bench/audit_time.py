"""What the audited steps add to 1,000 steps: `gradblame run -- python bench/audit_time.py WORKLOAD`."""

import statistics
import sys
import time

import torch
from models import WORKLOADS, trainer

STEPS = 1000
# An audit begins at the end of the step before its pair. The first steps are left out, as torch warms up in them.
PAIRS = [range(second - 2, second + 1) for second in (32, 64, 128, 256, 512)]
PAIRS_IN_ALL = 9

torch.set_num_threads(1)
step = trainer(*WORKLOADS[sys.argv[1]]("cpu"))
seconds = [0.0]
for _ in range(STEPS):
    start = time.perf_counter()
    step()
    seconds.append(time.perf_counter() - start)
usual = statistics.median(seconds)
extra = statistics.median(sum(seconds[number] - usual for number in pair) for pair in PAIRS)
print(f"a pair of audited steps costs {extra / usual:.2f} steps: {PAIRS_IN_ALL * extra / usual / STEPS:.4f}x in all")
