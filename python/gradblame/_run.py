"""`record()`, and the run that it gives."""

from __future__ import annotations

import contextlib
import csv
import functools
import html
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, get_args

from . import _analyzer
from ._results import (
    Allow,
    CheckFailed,
    CouldNotJudge,
    Finding,
    GradblameError,
    NotJudged,
    Severity,
    Step,
    finding_from,
    gap_from,
    step_from,
)

Format = Literal["text", "json", "csv", "html", "dot", "svg", "markdown", "sarif"]
Values = Literal["off", "gradients", "ops"]

_DEFAULT_FOLDER = "gradblame-out"


def record(
    folder: str | os.PathLike[str] | None = None,
    *,
    source: bool = True,
    values: Values | None = None,
    light: bool = False,
) -> Run:
    """Records a `with` block, and the Python processes that are started in it.

    The traces go to a new run in `folder`. Without one they are deleted with the Run, except that the ranks of a job
    meet in gradblame-out. `source=False` keeps source text out of the traces. `values` and `light` are as
    the options of `gradblame run`.
    """
    return Run(folder, source=source, values=values, light=light)


def _remove_if_owner(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has a copy of the Run.
        shutil.rmtree(folder, ignore_errors=True)


class Run:
    """One recording. Its results can be read once it has stopped."""

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        source: bool = True,
        values: Values | None = None,
        light: bool = False,
    ) -> None:
        if values is not None and values not in get_args(Values):
            raise GradblameError(f"values is 'off', 'gradients' or 'ops', not {values!r}")
        self._values, self._light = values, light
        self._keeps_source = source
        self._output = None if folder is None else Path(folder).absolute()
        self._run_folder: Path | None = None
        self._block: contextlib.ExitStack | None = None
        self._is_shared = False

    def start(self) -> Run:
        """For where a `with` does not fit, as over several cells of a notebook."""
        if self._run_folder is not None:
            raise GradblameError("this run was started before. Call gradblame.record() again for another")
        from . import _block

        block, folder = contextlib.ExitStack(), _block.folder_to_share(self._keeps_source)
        self._is_shared = folder is not None
        if folder is None:
            output = self._output or (Path(_DEFAULT_FOLDER).absolute() if _block.is_one_of_several_ranks() else None)
            folder = _block.create_run_folder(output or self._temporary_folder())
            block.enter_context(_block.recording_into(folder, self._keeps_source, self._values, self._light))
        self._run_folder, self._block = folder, block
        return self

    def stop(self) -> None:
        self.__exit__(None, None, None)

    def __enter__(self) -> Run:
        return self.start()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        block, self._block = self._block, None
        if block is not None:
            block.__exit__(kind, error, trace)

    @property
    def folder(self) -> Path:
        """Where the traces are. `gradblame report` and `gradblame why` take it."""
        if self._run_folder is None or self._block is not None:
            raise GradblameError("the results can be read only after the `with` block has ended, or after stop()")
        return self._run_folder

    @property
    def findings(self) -> list[Finding]:
        """All of them, root cause first, whatever gradblame.toml allows."""
        return [finding_from(judged["finding"]) for judged in self._analysis[0]["findings"]]

    @property
    def not_judged(self) -> list[NotJudged]:
        return [gap_from(gap) for gap in self._analysis[0]["not_judged"]]

    @property
    def backwards(self) -> int:
        return int(self._analysis[0]["backwards"])

    @property
    def steps(self) -> list[Step]:
        """The loss, the gradient's norm and the rate of each step. Of several jobs, the last one's."""
        rows = self.report("csv").splitlines() if self._analysis[0]["jobs"] else []
        return [step_from(row) for row in csv.DictReader(rows)]

    def report(self, format: Format = "text") -> str:
        """As `gradblame report`. Of several jobs, the text tells of all, and other formats of the last."""
        verdict, text = self._analysis
        if format == "text":
            return "\n".join(_analyzer.report(self.folder, job, format) for job in verdict["jobs"]) or text
        return _analyzer.report(self.folder, self.folder.name, format)

    def check(
        self,
        *,
        allow: Sequence[Allow] = (),
        must_train: Sequence[str] = (),
        must_stay_frozen: Sequence[str] = (),
        accept_not_judged: Sequence[str] = (),
        fail_on: Severity | None = None,
        strict: bool | None = None,
        config: str | os.PathLike[str] | bool = True,
        shared_config: bool = False,
    ) -> None:
        """Raises CheckFailed unless `gradblame check` would pass.

        The arguments add to the configuration file. `config` names that file; True looks for it, False reads none.
        With `shared_config` the file also describes other programs, so its patterns need not match here.
        """
        __tracebackhide__ = True
        settings = dict(
            allow=allow,
            must_train=must_train,
            must_stay_frozen=must_stay_frozen,
            accept_not_judged=accept_not_judged,
            fail_on=fail_on,
            strict=strict,
        )
        failure = self._judge({**settings, "config": config, "shared_config": shared_config})
        try:
            if failure is not None:
                raise failure
        finally:
            del failure  # Its traceback holds this frame, and the cycle would keep the traces on disk.

    def _judge(self, settings: dict[str, Any], working_folder: str | None = None) -> CheckFailed | None:
        config = settings.pop("config", True)
        source = [] if config is True else [f"--config={os.fspath(config)}"] if config else ["--no-config"]
        shared = ["--shared-config"] if settings.pop("shared_config") else []
        partial = ["--partial-run"] if settings.pop("partial_run", False) else []
        verdict, text = self._ask([*shared, *partial, *source], settings, working_folder)
        if verdict["outcome"] == "passed":
            return None
        findings = [finding_from(judged["finding"]) for judged in verdict["findings"] if judged["standing"] == "fails"]
        failure = CheckFailed if verdict["outcome"] == "failed" else CouldNotJudge
        return failure("\n" + text.rstrip(), findings, [gap_from(gap) for gap in verdict["not_judged"]])

    def _ask(
        self, options: list[str], settings: dict[str, Any], folder: str | None = None
    ) -> tuple[dict[str, Any], str]:
        if self._is_shared:  # The outer recording goes on.
            settings["accept_not_judged"] = [*settings.get("accept_not_judged", ()), "unfinished"]
        return _analyzer.check(self.folder, [*options, "--expect", _analyzer.toml_pairs(settings)], folder)

    @functools.cached_property
    def _analysis(self) -> tuple[dict[str, Any], str]:
        return self._ask(["--no-config"], {})

    def _temporary_folder(self) -> Path:
        folder = tempfile.mkdtemp(prefix="gradblame-")
        weakref.finalize(self, _remove_if_owner, folder, os.getpid())
        return Path(folder).absolute()

    def _has_stopped(self) -> bool:
        return self._run_folder is not None and self._block is None

    def __repr__(self) -> str:
        state = "recording" if self._block else self._run_folder or "not started"
        return f"<gradblame.Run: {state}>"

    def __str__(self) -> str:
        return self.report() if self._has_stopped() else repr(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str | None:
        """The text stands outside the frame, because viewers drop the frames of a notebook that they do not trust."""
        if not self._has_stopped():
            return None
        shown = f'<pre style="white-space:pre;overflow-x:auto;line-height:1.3">{html.escape(self.report())}</pre>'
        if not self._analysis[0]["jobs"]:
            return shown
        return (
            f'{shown}<details><summary style="cursor:pointer;display:list-item">Full report</summary>'
            '<iframe title="gradblame report" sandbox="allow-scripts" style="width:100%;height:40em;border:0" '
            f'srcdoc="{html.escape(self.report("html"))}"></iframe></details>'
        )
