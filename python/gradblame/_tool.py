"""The script that `build` and `doctor` start. That Python need not have gradblame installed, and may be too old."""

import importlib
import os
import sys
import types

if __name__ == "__main__":
    if sys.hexversion < 0x03090000:
        sys.exit("gradblame: " + sys.executable + " is older than Python 3.9: name another with --python")
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))]
    sys.modules["gradblame"] = types.ModuleType("gradblame")
    sys.modules["gradblame"].__path__ = [folder]
    sys.exit(importlib.import_module("gradblame._doctor").main(*sys.argv[1:]))
