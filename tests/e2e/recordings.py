"""Stored runs, which let the analyzer be tested in seconds and without torch.

A test that is marked `recorded` calls `replay` where another would call `harness.record`. Its run is taken from
tests/data/recordings, and must give the report that is stored beside it.

    --live=N        every Nth of these tests then runs its program as well
    --store=runs    runs each program, and stores its traces and its report anew
    --store=text    stores the reports anew
"""

import hashlib
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import harness
import trace_scrubbing

FOLDER = harness.ROOT / "tests/data/recordings"
RUN = "gradblame-out/run-1"


@dataclass
class Current:
    """Set for each test by conftest.py."""

    name: str = ""  # Its module and id.
    mode: str = "replay"  # Or live, runs or text.

    @property
    def runs_program(self):
        return self.mode in ("live", "runs")


current = Current()


def _path(ending):
    module, _, test = current.name.partition("::")
    return FOLDER / Path(module).stem.removeprefix("test_") / (re.sub(r"^[^[]*\[(.*)]$", r"\1", test) + ending)


def _neutral_paths(folder):
    """Longest first, so that a folder inside another gets its own."""
    places = {
        Path(harness.GRADBLAME).resolve().parents[1]: "/opt/gradblame",
        harness.ROOT: "/opt/checkout",
        Path(harness.PYTHON).parents[1]: "/opt/venv",
        sys.prefix: "/opt/venv",
        sys.base_prefix: "/opt/python",
        folder: "/srv/project",
    }
    return sorted(((str(old).encode(), new.encode()) for old, new in places.items()), key=lambda pair: -len(pair[0]))


def _store(run, digest):
    files = {"about.json": json.dumps({"program": digest, "status": run.result.returncode}).encode()}
    for path in sorted((run.folder / RUN).iterdir()):
        if path.suffix == ".gbt":
            files[path.name] = trace_scrubbing.scrubbed(path.read_bytes(), _neutral_paths(run.folder))
        elif path.suffix in (".txt", ".quotes"):
            files[path.name] = path.read_bytes()
    _path(".tar.xz").parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(_path(".tar.xz"), "w:xz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    shutil.rmtree(run.folder / "gradblame-out")


def _load(folder, digest):
    """Unpacks the run, and returns the command's exit status."""
    assert _path(".tar.xz").exists(), "this test has no recording: run `make recordings`"
    (folder / RUN).mkdir(parents=True)
    with tarfile.open(_path(".tar.xz")) as archive:
        for entry in archive:
            (folder / RUN / entry.name).write_bytes(archive.extractfile(entry).read())
    about = json.loads((folder / RUN / "about.json").read_text())
    assert about["program"] == digest, "the program has changed since it was recorded: run `make recordings`"
    return about["status"]


def replay(folder, source, *arguments, ranks=1, options=()):
    source = textwrap.dedent(source)
    digest = hashlib.sha256(repr((source, arguments, ranks, list(options))).encode()).hexdigest()[:16]
    if current.runs_program:
        run = harness.record(folder, source, *arguments, ranks=ranks, options=options)
        if current.mode == "live":
            return run
        _store(run, digest)
    status = _load(folder, digest)
    report = harness.gradblame("report", folder=folder).stdout
    if current.mode != "replay":
        _path(".txt").write_text(report, encoding="utf-8")
    assert report == _path(".txt").read_text(encoding="utf-8"), "if the new report is better, run `make reports`"
    return harness.Recorded(folder, source, subprocess.CompletedProcess([], status, "", report))
