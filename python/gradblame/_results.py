"""The values and errors of the Python API. They mirror the JSON report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    source: str | None = None


@dataclass(frozen=True)
class Place:
    location: Frame | None
    """The innermost frame outside torch and gradblame."""
    stack: tuple[Frame, ...] = field(repr=False)
    """Innermost first."""


@dataclass(frozen=True)
class Cause(Place):
    kind: str
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: Severity
    message: str
    ranks: tuple[int, ...]
    parameters: tuple[str, ...]
    step: int | None
    cause: Cause
    victim: Place | None
    """The op that saved the tensor, where there is one."""
    fixes: tuple[str, ...]


@dataclass(frozen=True)
class NotJudged:
    """Something that the recording does not show, so that silence about it proves nothing."""

    kind: str
    message: str
    remedy: str


@dataclass(frozen=True)
class Step:
    """One step of one optimizer, over all ranks. A number that could not be read is None."""

    step: int
    """From 1, or after a resume by the optimizer's own count."""
    optimizer: str
    loss: float | None
    gradient_norm: float | None
    clipped_gradient_norm: float | None
    """As the optimizer read it."""
    learning_rate: float | None


class _AllowedKind(TypedDict):
    kind: str


class Allow(_AllowedKind, total=False):
    """One allowance, as `[[allow]]` in gradblame.toml."""

    parameters: Sequence[str]
    cause: str
    file: str
    function: str
    at_most: int
    reason: str


class GradblameError(RuntimeError):
    """gradblame could not do what was asked: the recorder does not build, or a setting is wrong."""


class CheckFailed(AssertionError):
    """The check did not pass. The message is the diagnosis."""

    def __init__(self, message: str, findings: Sequence[Finding] = (), not_judged: Sequence[NotJudged] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)
        self.not_judged = list(not_judged)


class CouldNotJudge(CheckFailed):
    """No finding failed the check, but the recording does not show enough for it to pass."""


def _frame(fields: Mapping[str, Any]) -> Frame:
    return Frame(fields["file"], fields["line"], fields["function"], fields.get("source"))


def _place(fields: Mapping[str, Any]) -> tuple[Frame | None, tuple[Frame, ...]]:
    return _frame(fields["location"]) if fields["location"] else None, tuple(map(_frame, fields["stack"]))


def finding_from(fields: Mapping[str, Any]) -> Finding:
    cause = fields["cause"]
    return Finding(
        kind=fields["kind"],
        severity=fields["severity"],
        message=fields["message"],
        ranks=tuple(fields["ranks"]),
        parameters=tuple(fields["parameters"]),
        step=fields["step"],
        cause=Cause(*_place(cause), kind=cause["kind"], ranks=tuple(cause["ranks"])),
        victim=Place(*_place(fields["victim"])) if "victim" in fields else None,
        fixes=tuple(fields["fixes"]),
    )


def step_from(row: Mapping[str, str]) -> Step:
    numbers = {name: float(cell) if cell else None for name, cell in row.items() if name not in ("step", "optimizer")}
    return Step(int(row["step"]), row["optimizer"], **numbers)


def gap_from(fields: Mapping[str, Any]) -> NotJudged:
    return NotJudged(fields["kind"], fields["message"], fields["remedy"])
