"""Names the line that broke a PyTorch run's gradients.

with gradblame.record() as run:
    train()
run.check()
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._results import (
        Allow,
        Cause,
        CheckFailed,
        CouldNotJudge,
        Finding,
        Frame,
        GradblameError,
        NotJudged,
        Place,
        Step,
    )
    from ._run import Run, record
else:
    # The command line, the start-up hook and every pytest import this package, and must not pay for the API.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'gradblame' has no attribute {name!r}")
        import importlib

        return getattr(importlib.import_module("._run" if name in ("Run", "record") else "._results", __name__), name)

    def __dir__():
        return __all__


__all__ = [
    "Allow",
    "Cause",
    "CheckFailed",
    "CouldNotJudge",
    "Finding",
    "Frame",
    "GradblameError",
    "NotJudged",
    "Place",
    "Run",
    "Step",
    "record",
]
