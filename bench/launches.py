"""launches.py WORKLOAD: what a steady step asks of the device. It needs the stand-in, with STAND_IN_COUNT=1."""

import json
import sys

import cuda_stand_in
import torch
from models import WORKLOADS

STEADY_STEP = 50  # Past the first steps, and none that is sampled.

model, loss_of = WORKLOADS[sys.argv[1]]("cuda")
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(STEADY_STEP):
    before = cuda_stand_in.counts()
    with torch.autocast("cuda", torch.bfloat16):
        loss = loss_of(model)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
print(json.dumps({name: count - before[name] for name, count in cuda_stand_in.counts().items()}))
