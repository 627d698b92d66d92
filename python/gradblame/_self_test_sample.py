"""The self-test's program. Each marked line must be blamed, with that cause, and no other."""

import torch
from torch import distributed, nn

healthy: nn.Module = nn.Linear(2, 2)
if distributed.is_available() and distributed.is_gloo_available():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)  # type: ignore
    healthy = nn.parallel.DistributedDataParallel(healthy)
detached, switched_off, overwritten = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)
optimizer = torch.optim.SGD(nn.ModuleList([healthy, detached, switched_off, overwritten]).parameters(), lr=0.01)

for _ in range(3):
    batch = torch.ones(1, 2)
    first = detached(batch).detach()  # fault: detach
    with torch.no_grad():  # fault: no-grad
        second = switched_off(batch)
    saved = first + second
    loss = overwritten(saved).sum() + healthy(batch).sum()
    saved.data.mul_(2)  # fault: data
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if distributed.is_available() and distributed.is_initialized():
    distributed.destroy_process_group()
