"""The upkeep of tests/data/recordings: nothing is stored in vain, or stored again without need."""

import sys

import pytest
import recordings
from harness import ROOT, execute

PROGRAM = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(int(open("../steps").read())):
    optimizer.zero_grad()
    model(torch.randn(2, 4)).sum().backward()
    optimizer.step()
"""


@pytest.mark.recorded
def test_each_stored_file_has_its_test():
    listed = execute([sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "recorded", "tests/e2e"], ROOT)
    assert listed.returncode == 0, listed.stdout
    runs = {recordings.run_name(line) for line in listed.stdout.splitlines() if "::" in line}
    used = {f"{name}.tar.xz" for name in runs} | {f"{name}.txt" for name in recordings.TO_THE_LETTER}
    stored = {path.relative_to(recordings.FOLDER).as_posix() for path in recordings.FOLDER.glob("*/*")}
    assert sorted(stored - used) == [], "delete these files"
    assert sorted((recordings.TO_THE_LETTER | set(recordings.stored_comments())) - runs) == [], "these name no test"


def test_a_run_is_stored_anew_only_when_its_events_change(tmp_path, monkeypatch):
    monkeypatch.setattr(recordings, "FOLDER", tmp_path / "stored")
    monkeypatch.setattr(recordings, "current", recordings.Current("test_module.py::test[name]", "runs"))

    def archive_after(attempt, steps):
        (tmp_path / "steps").write_text(str(steps))
        (tmp_path / attempt).mkdir()
        assert recordings.replay(tmp_path / attempt, PROGRAM).report()["ranks"][0]["steps"] == steps
        archive = tmp_path / "stored/module/name.tar.xz"
        return archive.stat().st_mtime_ns, archive.read_bytes()

    first = archive_after("first", steps=2)
    assert archive_after("again", steps=2) == first
    assert archive_after("longer", steps=3) != first
