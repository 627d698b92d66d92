"""The modules and optimizers that the program made before recording began."""

from __future__ import annotations

import gc
import weakref

from torch import nn
from torch.optim.optimizer import Optimizer

from . import _native


def existing() -> list[object]:
    return _native.load().instances_among(gc.get_objects(), (nn.Module, Optimizer))


def living() -> list[object]:
    """A dead model that still holds a living one would decide that one's names."""
    found = [weakref.ref(each) for each in existing()]
    # A full collection takes far longer than a small test does, and the last test's garbage is still young.
    for generation in (1, 2):
        if any(reference() is not None for reference in found):
            gc.collect(generation)
    return [each for reference in found if (each := reference()) is not None]
