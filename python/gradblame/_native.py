"""The compiled recorder as the adapters see it. The numbers are those of trace/event.h."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from types import CodeType
from typing import Protocol, cast

from . import _build, _self_test


class Kind(IntEnum):
    OP = 0
    FUNCTION = 1
    MODULE = 8
    CHILD = 9
    PARAMETER = 10
    BUFFER = 11
    OPTIMIZER = 12
    WORLD = 15
    PAYLOAD = 18
    WRAP = 19
    UNIT = 24
    UNIT_STATE = 25
    UNIT_OUTPUT = 26
    FAILURE = 28
    UNOBSERVED = 30
    MEMBERS = 33
    LEFT = 34
    SCHEDULE = 37


class StandInRole(IntEnum):
    SHARD = 0
    GATHERED = 1


class StateOwner(IntEnum):
    UNIT = 0
    PARAMETERS = 1
    STORAGE = 2


class FailureScope(IntEnum):
    PROCESS = 0
    THREAD = 1
    UNWINDING = 2


class RegionCall(IntEnum):
    NOT_RECORDED = 0
    UNKNOWN = 1
    BEGUN = 2


class OperandFlag(IntEnum):
    REQUIRES_GRAD = 1
    FLOATING = 2
    WRITTEN = 4
    ALIAS = 8


Operands = list[tuple[int, int]]  # Each is a slot and its flags.
# A parameter's id or 0, its sizes, the corner and the sizes of a box in it, and where in the tensor the box begins.
Piece = tuple[int, tuple[int, ...], tuple[int, ...], tuple[int, ...], int]
GRAD_OFF = 1
UNCAUGHT = 1 << 13
CURRENT_STACK = -1


class Native(Protocol):
    """Every function is harmless while nothing is recorded; those that return an id then return 0."""

    def start(
        self,
        folder: str,
        properties: dict[str, str],
        tensor_type: type,
        sample: object,
        sample_address: int,
        engine_method: object,
        before_backward: Callable[[], None],
        /,
    ) -> None: ...
    def stop(self, exit_status: int | None, /) -> None: ...
    def lost_in_fork(self) -> bool: ...
    def has_file(self) -> int: ...
    def emit(
        self,
        kind: Kind,
        name: str = ...,
        subject: int = ...,
        value: int = ...,
        other: int = ...,
        flags: int = ...,
        stack: int = ...,
        inputs: Sequence[object] = ...,
        outputs: Sequence[object] = ...,
        message: str = ...,
    ) -> None:
        """`inputs` and `outputs` are lists of tensors or of the ids that declare() gave.

        `message` is an exception's. It is added to `name`, as far as the trace may keep it.
        """

    def declare(self, tensor: object, /) -> int: ...
    def instances_among(self, objects: list[object], types: tuple[type, ...], /) -> list[object]: ...
    def shape(self, tensor: object, /) -> int: ...
    def stack_outside(self, built: object, /) -> int: ...
    def traceback_stack(self, frames: list[tuple[CodeType, int]], /) -> int: ...
    def add_module(self, module: object, /) -> int: ...
    def forget_module(self, table: Mapping[int, object], address: int, reference: object, /) -> None:
        """A weak reference's callback, which also takes the module out of `table`."""

    def optimizer(self, number: int, name: str, held: list[object], at_zero_rate: list[object], /) -> None: ...
    def step(
        self,
        number: int,
        name: str,
        held: list[object],
        at_zero_rate: list[object],
        in_engine: list[object],
        highest_rate: object,
        settings: str,
        /,
    ) -> None:
        """Here and below, a number may also be a tensor, or None if it is not known."""

    def own_count(self, number: int, steps: object, /) -> None: ...
    def clip(self, parameters: list[object], norm: object, limit: object, shards: int, /) -> None: ...
    def loss_scale(self, scale: object, /) -> None: ...
    def scaler_update(self) -> None: ...
    def checkpoint(self) -> None: ...
    def read_first_weights(self, held: list[object], in_engine: list[object], /) -> None: ...
    def read_resting_weights(self, parameters: list[object], /) -> None: ...
    def is_step_sketched(self) -> bool: ...
    def before_update(
        self, number: int, held: list[object], partial: list[object], is_read_late: bool, gradient_scale: object, /
    ) -> None: ...
    def after_update(
        self, number: int, held: list[object], partial: list[object], is_read_late: bool, gradient_scale: object, /
    ) -> None: ...
    def place(self, tensor: object, count: int, pieces: list[Piece], shards: int, /) -> None:
        """Says which parts of which parameters the `count` numbers of a tensor's gradient are."""

    def set_shard_slot(self, descriptor: object, /) -> None: ...
    def stand_in(self, tensor: object, role: StandInRole, parameters: list[int], /) -> None: ...
    def set_engine_folder(self, folder: str, /) -> None: ...
    def know_all_regions(self, knows: bool, /) -> None: ...
    def region_stack(self, replaced: int, frames: list[tuple[CodeType, int, object]], /) -> int: ...
    def define_region(
        self,
        graph: int,
        ops: list[tuple[Kind, str, int, int, int, Operands, Operands]],
        result_slots: list[int],
        may_communicate: bool,
        /,
    ) -> None:
        """An op is its kind, name, flags, stack, the stack that switched grad mode off, its inputs and its outputs."""

    def begin_region(self, graph: int, arguments: object, /) -> int: ...
    def end_region(self, arguments: object, results: object, /) -> None: ...
    def set_property(self, key: str, value: str, /) -> None: ...
    def is_thread_recorded(self) -> bool: ...
    def take_progress(self) -> tuple[bool, bool]:
        """Since the last call: whether gradients were cleared, and whether a leaf was written after its backward."""

    def on_branch(self, code: CodeType, source: int, destination: int, /) -> object: ...
    def wants_more_branches(self) -> int:
        """Whether, since the last call, a function that was left alone has turned out to matter."""

    def create_run_folder(self, output: str, /) -> str: ...
    def source_requests(self) -> list[tuple[str, bool, str]]:
        """Each is a path, whether it is on disk, and the text that it had earlier in the run."""

    def offer_source(self, path: str, text: str, compiles_to: list[CodeType] = ..., /) -> None: ...
    def close_source_requests(self) -> None: ...


@functools.cache
def load() -> Native:
    library = _build.recorder_library()
    _self_test.vouch_for_torch()
    spec = importlib.util.spec_from_file_location("gradblame_recorder", library)
    if spec is None:
        raise _build.BuildError(f"cannot load {library}")
    try:
        return cast(Native, importlib.util.module_from_spec(spec))
    except ImportError as error:
        raise _build.BuildError(f"cannot load the recorder ({error}): run `gradblame build --force`") from None
