"""launches.py WORKLOAD [STEPS]: what a steady step asks of the device, or all of so many steps.

It needs the stand-in, with STAND_IN_COUNT=1.
"""

import json
import sys

import cuda_stand_in
import torch
from models import WORKLOADS

STEADY_STEP = 50  # Past the first steps, and none that is sampled.

model, loss_of = WORKLOADS[sys.argv[1]]("cuda")
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
total = int(sys.argv[2]) if len(sys.argv) > 2 else 0
for step in range(total or STEADY_STEP):
    if step == 0 or not total:
        before = cuda_stand_in.counts()
    with torch.autocast("cuda", torch.bfloat16):
        loss = loss_of(model)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
print(json.dumps({name: count - before[name] for name, count in cuda_stand_in.counts().items()}))
