"""Translates a graph that dynamo captured into ops as the recorder would have seen them, and changes nothing in it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .._interrupts import ignoring
from .._native import Kind, OperandFlag, Operands

# Where a Python function is not called as its operator is.
_OPERATORS = {
    **dict.fromkeys(("float", "half", "double", "bfloat16", "long", "int", "bool", "type", "cpu", "cuda"), "to"),
    **{f"i{name}": f"{name}_" for name in ("add", "sub", "mul", "pow")},
    "truediv": "div",
    "itruediv": "div_",
    "getitem": "slice",
    "setitem": "copy_",
    "cross_entropy": "cross_entropy_loss",
    "_get_data_attr": "data",
    "_linear": "linear",
}
_INLINED = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap", "invoke_subgraph")
# Operators that run subgraphs. Each branch of `cond` counts as run, and a loop's body as run once.
_BRANCHING, _LOOPING = "cond", ("while_loop", "scan", "map_impl")
_NO_SLOT = 2**32 - 1


@dataclass
class Op:
    kind: Kind
    name: str
    node: Any
    is_grad_off: bool
    switch: Any  # The node that switched grad mode off, if one in this graph did.
    inputs: Operands
    outputs: Operands


@dataclass
class _Value:
    slot: int
    example: torch.Tensor

    def operand(self, more: int = 0) -> tuple[int, int]:
        is_floating = self.example.dtype.is_floating_point or self.example.dtype.is_complex
        flags = OperandFlag.REQUIRES_GRAD * self.example.requires_grad | OperandFlag.FLOATING * is_floating
        return self.slot, flags | more


def _leaves(nested: object) -> Iterator[Any]:
    if isinstance(nested, (list, tuple, dict)):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from _leaves(item)
    else:
        yield nested


def _values_in(nested: object) -> list[_Value]:
    return [leaf for leaf in _leaves(nested) if isinstance(leaf, _Value)]


def _shares_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    with ignoring(RuntimeError):  # Sparse and batched tensors have no storage.
        return bool(one.untyped_storage()._cdata == other.untyped_storage()._cdata)
    return False


def _name_of(node: Any) -> str:
    target = node.args[1] if node.target is getattr else node.target
    name = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    name = name.partition(".")[0]
    return _OPERATORS.get(name, name) + ("_" if node.kwargs.get("inplace") is True else "")


@dataclass
class Graph:
    ops: list[Op] = field(default_factory=list)
    result_slots: list[int] = field(default_factory=list)
    constants: list[torch.Tensor] = field(default_factory=list)  # They follow the call's arguments.
    may_communicate: bool = False


class Translation:
    def __init__(self, module: Any, is_grad_on: bool) -> None:
        self.graph = Graph()
        self._switched_off_by: Any = None
        self._is_grad_off = not is_grad_on
        nodes = list(module.graph.nodes)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        self._slots = itertools.count()
        arguments = [self._argument(node.meta.get("example_value")) for node in placeholders]
        self._constants = {}
        for node in nodes:
            held = operator.attrgetter(node.target)(module) if node.op in ("get_attr", "call_module") else None
            tensors: list[Any] = list(held.parameters()) if node.op == "call_module" and held is not None else [held]
            if all(isinstance(each, torch.Tensor) for each in tensors):
                self._constants[node] = [self._argument(each) for each in tensors]
                self.graph.constants += tensors
        results = self._run(module, arguments)
        self.graph.result_slots = [each.slot if isinstance(each, _Value) else _NO_SLOT for each in results or ()]

    def _argument(self, example: object) -> _Value | None:
        slot = next(self._slots)
        if not isinstance(example, torch.Tensor):
            return None
        self.graph.may_communicate |= hasattr(example, "__tensor_flatten__")
        return _Value(slot, example)

    def _run(self, module: Any, arguments: list[Any]) -> Any:
        known: dict[Any, Any] = {}
        given = iter(arguments)
        for node in module.graph.nodes:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), known.get)
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                known[node] = next(given, None)
            elif node.op == "get_attr":
                is_constant = node in self._constants
                known[node] = self._constants[node][0] if is_constant else operator.attrgetter(node.target)(module)
            else:
                known[node] = self._call(node, args, kwargs)
        return None

    def _call(self, node: Any, args: Any, kwargs: Any) -> Any:
        name = _name_of(node)
        if node.target is operator.getitem and isinstance(args[0], (list, tuple)):
            return args[0][args[1]]
        if name in _INLINED and isinstance(args[0], torch.fx.GraphModule):
            return self._run(args[0], list(args[2:] if name == "invoke_subgraph" else args[1:]))
        if name == _BRANCHING and isinstance(args[1], torch.fx.GraphModule):
            args = [self._run(branch, list(args[3])) for branch in args[1:3]]
        elif name in _LOOPING and (bodies := [each for each in args if isinstance(each, torch.fx.GraphModule)]):
            args = self._run(bodies[-1], list(_leaves(args[len(bodies) :])))
        elif name == "_set_grad_enabled":
            return self._switch(node, bool(args[0]))
        elif name == "_enter_inference_mode":
            was_on = not self._is_grad_off
            self._switch(node, not args[0])
            return was_on
        elif name == "_exit_inference_mode":
            return self._switch(node, bool(args[0]))
        self.graph.may_communicate |= "c10d" in str(node.target) or name in ("redistribute", "full_tensor")
        inputs = _values_in((args, kwargs, self._constants.get(node)))
        example = node.meta.get("example_value")
        result = self._results(example, inputs)
        outputs = _values_in(result)
        is_write = bool(inputs) and name.endswith("_") and name not in ("requires_grad_", "detach_")
        is_write = is_write and (example is None or any(each is inputs[0] for each in outputs))
        is_write = is_write or (bool(inputs) and name.startswith("_foreach_") and name.endswith("_"))
        written = (_values_in(args[:1]) or inputs[:1]) if is_write else []
        if not outputs and not is_write and name not in ("item", "tolist"):
            return result
        alias = [inputs and _shares_memory(each.example, inputs[0].example) for each in outputs]
        is_function = name == "autograd_function_apply"
        self.graph.ops.append(
            Op(
                Kind.FUNCTION if is_function else Kind.OP,
                "Function" if is_function else name if name == "data" else f"aten::{name}",
                node,
                self._is_grad_off,
                self._switched_off_by if self._is_grad_off else None,
                [each.operand(OperandFlag.WRITTEN * any(each is one for one in written)) for each in inputs],
                [each.operand(OperandFlag.ALIAS * bool(shares)) for each, shares in zip(outputs, alias)],
            )
        )
        return result

    def _results(self, example: object, inputs: list[_Value]) -> Any:
        if isinstance(example, (list, tuple)):
            return [self._results(each, inputs) for each in example]
        if not isinstance(example, torch.Tensor):
            return None
        return next((each for each in inputs if each.example is example), None) or _Value(next(self._slots), example)

    def _switch(self, node: Any, is_on: bool) -> None:
        if not is_on and not self._is_grad_off:
            self._switched_off_by = node
        self._is_grad_off = not is_on
