"""What a program can ask of the stand-in."""

import ctypes

runtime = ctypes.CDLL("libcudart.so.13")


def counts():
    """The calls so far. Kernels are counted only with STAND_IN_COUNT=1."""
    return {name: runtime.stand_in_count(name.encode()) for name in ("kernel", "memset", "copy", "event", "wait")}


def contexts():
    """The devices on which this process would have a context."""
    bits = runtime.stand_in_contexts()
    return [index for index in range(bits.bit_length()) if bits >> index & 1]


def fail_assertion():
    """From here on every call fails, as after an assertion in a kernel."""
    runtime.stand_in_fail_assertion()
