"""Importing this moves a program that was written for a CPU to a GPU."""

import functools
import os
import warnings

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

CYCLES_PER_MS = 2_000_000


def _take_cpu_for_cuda(owner, keyword):
    original = owner.__init__

    @functools.wraps(original)
    def with_cuda(self, *arguments, **keywords):
        keywords.pop(keyword, None)
        original(self, "cuda", *arguments[1:], **keywords)

    owner.__init__ = with_cuda


torch.cuda.set_device(int(os.environ.get("RANK", 0)) % torch.cuda.device_count())
torch.set_default_device("cuda")
# The default device holds for this thread only, and a checkpoint recomputes on autograd's.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
torch.from_numpy = functools.partial(torch.as_tensor, device="cuda")
_take_cpu_for_cuda(torch.autocast, "device_type")
_take_cpu_for_cuda(torch.amp.GradScaler, "device")
# A real device is kept busy, so that it lags as the stand-in does.
if lag := int(os.environ.get("STAND_IN_LAG_MS", 0)):
    register_optimizer_step_post_hook(lambda *_: torch.cuda._sleep(lag * CYCLES_PER_MS))
