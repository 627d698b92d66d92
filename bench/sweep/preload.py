"""Imported once by the warm Python. The libraries import each architecture's code only when it is first built."""

import contextlib

import frameworks  # noqa: F401
import torch
import zoo

for build in zoo.ARCHITECTURES.values():
    # A builder that is broken shows in its own run. On the meta device nothing is computed before the fork.
    with contextlib.suppress(Exception), torch.device("meta"):
        build()
