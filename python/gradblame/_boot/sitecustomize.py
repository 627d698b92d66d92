"""`gradblame run` puts this folder on PYTHONPATH, so that every Python of the command runs this file at start-up.

It waits for `import torch`, needs only the standard library, and then makes way for any other sitecustomize.
It must parse in any Python 3, also one that is too old to be recorded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _start_recording() -> None:
    import importlib
    import importlib.util

    try:
        if "gradblame" not in sys.modules:
            # By path, because the command's Python need not have gradblame installed.
            package = os.path.join(os.path.dirname(_FOLDER), "__init__.py")
            spec = importlib.util.spec_from_file_location("gradblame", package)
            if spec is None or spec.loader is None:
                raise ImportError(package)
            sys.modules["gradblame"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["gradblame"])
        importlib.import_module("gradblame._interrupts")
        importlib.import_module("gradblame._recording").record_process(os.environ["GRADBLAME_RUN"])
    except Exception as error:
        interrupts = sys.modules.get("gradblame._interrupts")
        if interrupts is not None and interrupts.is_interrupt(error):
            raise
        sys.stderr.write("gradblame: this process is not recorded: " + repr(error) + "\n")


class _TorchWatcher:
    """A finder that finds nothing itself, and starts the recorder once torch's own loader has finished."""

    _is_asking_others = False  # One of them may ask all the others too.

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != "torch" or self._is_asking_others:
            return None
        self._is_asking_others = True
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._is_asking_others = False
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_then_record(module: "ModuleType") -> None:
            del loader.exec_module
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                _start_recording()

        loader.exec_module = execute_then_record  # type: ignore[method-assign]
        return spec


def _run_other_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if os.environ.get("GRADBLAME_RUN") and os.environ.get("GRADBLAME") != "0":
    if "torch" in sys.modules:
        _start_recording()
    else:
        sys.meta_path.insert(0, _TorchWatcher())
_run_other_sitecustomize()
