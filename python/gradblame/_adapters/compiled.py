"""torch.compile: notes the frames of each captured op, and records each call of a graph as those ops."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.optimizer import Optimizer

from .._interrupts import is_interrupt
from .._native import GRAD_OFF, Native, RegionCall
from .captured_graphs import Translation
from .patching import AdapterPatches, hide_from_dynamo, standing_for

_RESUMED = "torch_dynamo_resume_in_"
_graph_numbers = itertools.count(1)


class _Frame(NamedTuple):
    code: CodeType
    offset: int
    owner: weakref.ref[object] | None  # The module or the optimizer that it is a method of.


@functools.lru_cache(maxsize=4096)
def _offsets(code: CodeType) -> dict[object, int]:
    """By position and by line. Dynamo's own offsets are those of code that it has rewritten."""
    offsets: dict[object, int] = {line: offset for offset, line in reversed(list(dis.findlinestarts(code)))}
    if sys.version_info >= (3, 11):
        offsets.update((position, 2 * index) for index, position in enumerate(code.co_positions()))
    return offsets


def _frame_of(translator: Any) -> _Frame:
    code = translator.f_code
    resumed = sys.modules["torch._dynamo.resume_execution"].ContinueExecutionCache.generated_code_metadata.get(code)
    if resumed is not None:
        code = resumed.code
    first = translator.symbolic_locals.get(code.co_varnames[0]) if code.co_argcount else None
    # Asking a lazy variable for its value would add a guard.
    held = vars(first) if first is not None else {}
    if (cache := held.get("_cache")) is not None:
        held = vars(cache) if cache.vt is None else vars(cache.vt)
    owner = held.get("value")
    offsets = _offsets(code)
    position = tuple(getattr(translator.current_instruction, "positions", None) or ())
    offset = offsets.get(position, offsets.get(translator.lineno, 0))
    return _Frame(code, offset, weakref.ref(owner) if issubclass(type(owner), (nn.Module, Optimizer)) else None)


def _owner_of(frame: _Frame) -> object:
    return frame.owner() if frame.owner is not None else None


class _Region:
    """One captured graph. It may outlive the recording that it was compiled in, and serve a later one."""

    def __init__(self, module: Any, frames: Any, root: CodeType, is_grad_on: bool) -> None:
        self.number = next(_graph_numbers)
        self._root = root
        graph = Translation(module, is_grad_on).graph
        self.constants = tuple(graph.constants)
        self._result_slots, self._may_communicate = graph.result_slots, graph.may_communicate
        self._ops = []
        self._optimizers = set()
        for op in graph.ops:
            op.node, op.switch = frames.get(op.node, ()), frames.get(op.switch, ()) if op.switch else ()
            stepping = [each.owner for each in op.node if each.code.co_name == "step"]
            stepping = [each for each in stepping if each is not None and isinstance(each(), Optimizer)]
            if stepping and op.is_grad_off:  # Its arithmetic is no part of the value graph.
                self._optimizers.add(stepping[0])
            else:
                self._ops.append(op)
        # Blocks that are compiled one by one share a graph, so modules are known by their paths in the outermost.
        outermost = next((_owner_of(op.node[0]) for op in self._ops if op.node), None)
        named = outermost.named_modules() if isinstance(outermost, nn.Module) else ()
        self._paths = {id(each): path for path, each in named}

    def optimizers(self) -> list[Optimizer]:
        return [optimizer for each in self._optimizers if isinstance(optimizer := each(), Optimizer)]

    def define(self, native: Native) -> None:
        """For the call in progress, whose rewritten frame gives way to the frames of each op."""
        frame: FrameType | None = sys._getframe()
        depth = 1
        while frame is not None and not self._is_rewritten(frame.f_code):
            frame, depth = frame.f_back, depth + 1
        while frame is not None and frame.f_code.co_name.startswith(_RESUMED):
            frame, depth = frame.f_back, depth + 1
        code = frame.f_code if frame is not None else None
        outermost = frame.f_locals.get(code.co_varnames[0]) if frame and code and code.co_argcount else None
        modules = dict(outermost.named_modules()) if issubclass(type(outermost), nn.Module) else {}  # type: ignore[union-attr]
        stacks: dict[tuple[_Frame, ...], int] = {}
        for frames in {each for op in self._ops for each in (op.node, op.switch)}:
            owners = [_owner_of(each) for each in frames]
            owners = [modules.get(self._paths.get(id(each), "?"), each) for each in owners]
            placed = [(each.code, each.offset, owner) for each, owner in zip(frames, owners)]
            stacks[frames] = native.region_stack(depth if frame is not None and frames else 0, placed)
        ops = [
            (
                op.kind,
                op.name,
                GRAD_OFF * op.is_grad_off,
                stacks[op.node],
                stacks[op.switch] if op.switch else 0,
                op.inputs,
                op.outputs,
            )
            for op in self._ops
        ]
        native.define_region(self.number, ops, self._result_slots, self._may_communicate)

    def _is_rewritten(self, code: CodeType) -> bool:
        return (code.co_name, code.co_filename) == (self._root.co_name, self._root.co_filename)


class Compiled:
    current: Compiled | None = None
    graphs_seen = 0

    def __init__(self, patches: AdapterPatches, stepped: Callable[[Optimizer], None]) -> None:
        self._patches = patches
        self._stepped = stepped
        self._frames: weakref.WeakKeyDictionary[Any, tuple[_Frame, ...]] = weakref.WeakKeyDictionary()
        self._define = patches.guarded(lambda region: region.define(patches.native))
        self._tell_steps = patches.guarded(self._note_steps)
        self._idle_steppers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # Dynamo counts for the whole process, also the graphs that an earlier recording saw.
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        patches.native.know_all_regions(counters.get("stats", {}).get("unique_graphs", 0) <= Compiled.graphs_seen)
        patches.when_imported("torch._dynamo.output_graph", self._install)
        Compiled.current = self
        patches.on_removal(lambda: setattr(Compiled, "current", None))

    def _note_steps(self, region: _Region) -> None:
        for optimizer in region.optimizers():
            self._stepped(optimizer)

    def _install(self, module: ModuleType) -> None:
        create_node, call_user_compiler = module.SubgraphTracer.create_node, module.OutputGraph.call_user_compiler
        begin_graph = module.OutputGraph.__init__

        # These run while torch says that it is compiling, when the usual observers keep still.
        @standing_for(create_node)
        def noting_frames(tracer: Any, *args: Any, **kwargs: Any) -> Any:
            node = create_node(tracer, *args, **kwargs)
            with self._failing_quietly():
                self._note_frames(tracer.output_graph, node)
            return node

        @standing_for(call_user_compiler)
        def compiling(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
            region = None
            # An exported graph or a package is stored, and must hold nothing of the recorder's.
            if not output.export and getattr(output, "package", None) is None:
                with self._failing_quietly():
                    region = _Region(graph, self._frames, output.root_tx.f_code, torch.is_grad_enabled())
            compiled = call_user_compiler(output, graph, *args, **kwargs)
            if region is None:
                return compiled
            Compiled.graphs_seen += 1
            return _recorded(region, compiled)

        @standing_for(begin_graph)
        def beginning(output: Any, *args: Any, **kwargs: Any) -> None:
            begin_graph(output, *args, **kwargs)
            with self._failing_quietly():
                self._note_step_without_gradients(output)

        self._patches.replace(module.SubgraphTracer, "create_node", noting_frames)
        self._patches.replace(module.OutputGraph, "call_user_compiler", compiling)
        self._patches.replace(module.OutputGraph, "__init__", beginning)

    def _note_step_without_gradients(self, output: Any) -> None:
        """Its hooks keep still and it leaves no graph to call, so it shows only once, as it is compiled."""
        arguments = list(output.local_scope.values())
        optimizer = next((each for each in arguments if issubclass(type(each), Optimizer)), None)
        if optimizer is None or output.code_options["co_name"] != "step" or optimizer in self._idle_steppers:
            return
        held = [each for group in optimizer.param_groups for each in group["params"]]
        if not any(map(callable, arguments)) and all(each.grad is None for each in held):
            self._idle_steppers.add(optimizer)
            self._stepped(optimizer)

    @contextlib.contextmanager
    def _failing_quietly(self) -> Any:
        try:
            yield
        except Exception as error:
            if is_interrupt(error):
                raise
            if not self._patches.has_failed:
                self._patches.fail(error)

    def _note_frames(self, output: Any, node: Any) -> None:
        frames = []
        translator = output.current_tx if node.op.startswith("call_") else None
        while translator is not None:
            frames.append(_frame_of(translator))
            translator = getattr(translator, "parent", None)
        self._frames[node] = tuple(reversed(frames))


def _recorded(region: _Region, compiled: Callable[..., Any]) -> Callable[..., Any]:
    def call_region(*args: Any) -> Any:
        adapter = Compiled.current
        if adapter is None:
            return compiled(*args)
        native, tensors = adapter._patches.native, args + region.constants
        for _ in range(2):  # Both tries must have one stack.
            if (call := native.begin_region(region.number, tensors)) != RegionCall.UNKNOWN:
                break
            adapter._define(region)
        if call != RegionCall.BEGUN:
            return compiled(*args)
        results = None
        try:
            results = compiled(*args)
        finally:
            native.end_region(tensors, results)
        if region._optimizers:
            adapter._tell_steps(region)
        return results

    hide_from_dynamo(call_region.__code__, with_callees=False)
    return call_region
