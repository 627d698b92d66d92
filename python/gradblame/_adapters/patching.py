"""Reversible ways to watch torch's Python code, none of which lets an adapter's own error reach the program."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

from .._interrupts import ignoring, is_interrupt
from .._native import Kind, Native

Observer = Callable[..., None]
Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])

_observers: dict[int, tuple[Patches, Observer]] = {}
_keys = itertools.count()


def hide_from_dynamo(code: CodeType, with_callees: bool = True) -> None:
    """Keeps torch.compile from compiling this code as a frame of its own."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        callees = skip if with_callees else frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, callees))
    else:
        frames.skip_code(code)


def standing_for(function: Callable[..., Any]) -> Callable[[Wrapper], Wrapper]:
    """As functools.wraps, and with the signature also for inspect.getfullargspec, which does not look inside."""

    def decorate(wrapper: Wrapper) -> Wrapper:
        functools.update_wrapper(wrapper, function)
        with ignoring(ValueError):  # A built-in function may have none.
            own = inspect.signature(function, follow_wrapped=False).parameters.values()
            # One that only hands its arguments on looks as this wrapper does already.
            if [each.kind for each in own] != [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]:
                vars(wrapper)["__signature__"] = inspect.signature(function)
        return wrapper

    return decorate


def _observe(key: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    patches, observer = _observers.get(key, (None, None))
    if patches is None or observer is None or patches.has_failed:
        return
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
    compiler = set_eval_frame(None)
    try:
        observer(*args, **kwargs)
    except Exception as error:
        if is_interrupt(error):
            raise
        patches.fail(error)
    finally:
        set_eval_frame(compiler)


hide_from_dynamo(_observe.__code__)


class Patches:
    """Changes that are undone together. After an observer's error, they observe nothing more."""

    def __init__(self) -> None:
        self.has_failed = False
        self._undo = contextlib.ExitStack()

    def fail(self, error: Exception) -> None:
        self.has_failed = True

    def remove(self) -> None:
        self._undo.close()

    def on_removal(self, undo: Callable[[], object]) -> None:
        self._undo.callback(undo)

    def guarded(self, observer: Observer) -> Observer:
        # torch.compile traces this function too, with all in its closure, and breaks the graph at what it cannot.
        key = next(_keys)

        def guard(*args: Any, **kwargs: Any) -> None:
            if not is_compiling():
                _observe(key, args, kwargs)

        hide_from_dynamo(guard.__code__)
        _observers[key] = self, observer
        self._undo.callback(_observers.pop, key)
        return guard

    def replace(self, owner: Any, name: str, value: object) -> None:
        previous = vars(owner).get(name)

        def restore() -> None:
            # Whoever wrapped ours since still calls it, so it stays, and observes nothing.
            if vars(owner).get(name) is value:
                setattr(owner, name, previous) if previous is not None else delattr(owner, name)

        setattr(owner, name, value)
        self._undo.callback(restore)

    def watch(
        self,
        owner: Any,
        name: str,
        before: Observer | None = None,
        after: Observer | None = None,
        returned: Observer | None = None,
    ) -> None:
        """Calls the observers around a function, with its arguments. The last gets its result before those."""
        function = getattr(owner, name)
        call_before = before and self.guarded(before)
        call_after = after and self.guarded(after)
        call_returned = returned and self.guarded(returned)

        @standing_for(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if call_before is not None:
                call_before(*args, **kwargs)
            result = function(*args, **kwargs)
            if call_after is not None:
                call_after(*args, **kwargs)
            if call_returned is not None:
                call_returned(result, *args, **kwargs)
            return result

        hide_from_dynamo(cast(FunctionType, watched).__code__, with_callees=False)
        self.replace(owner, name, watched)

    def watch_attribute(self, owner: type, name: str, observer: Observer) -> None:
        """Calls observer(instance, value) when an instance's attribute gets another value."""
        self.replace(owner, name, _WatchedAttribute(name, self.guarded(observer)))

    def when_imported(self, name: str, install: Callable[[ModuleType], None]) -> None:
        """Importing a module that the program does not would cost time, and could change what it does."""
        install = self.guarded(install)
        if name in sys.modules:
            install(sys.modules[name])
            return
        watcher = _ImportWatcher(name, install)
        sys.meta_path.insert(0, watcher)
        self._undo.callback(watcher.retire)


class AdapterPatches(Patches):
    """One adapter's. If it fails, the report says what was not observed."""

    def __init__(self, native: Native, subject: str) -> None:
        super().__init__()
        self.native = native
        self._subject = subject

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self.native.emit(Kind.UNOBSERVED, name=f"{self._subject} ({type(error).__name__})", message=str(error))


class _WatchedAttribute:
    """Has no __get__, so reads go straight to the instance's own dictionary."""

    def __init__(self, name: str, observer: Observer) -> None:
        self._name = name
        self._observer = observer

    def __set__(self, instance: object, value: object) -> None:
        changed = instance.__dict__.get(self._name) is not value
        instance.__dict__[self._name] = value
        if changed:
            self._observer(instance, value)


hide_from_dynamo(_WatchedAttribute.__set__.__code__)


class _ImportWatcher:
    def __init__(self, name: str, install: Observer) -> None:
        self._name = name
        self._install = install
        self._is_asking_others = False  # One of them may ask all the others too.

    def retire(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking_others:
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

        def execute_then_install(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            self.retire()
            self._install(module)

        loader.exec_module = execute_then_install  # type: ignore[method-assign]
        return spec
