"""`gradblame diff`, and what a run says of itself when it is passed on."""

import json
import os
import shlex

import pytest
from harness import execute, gradblame, launcher, marked_lines, record

PROGRAM = """
import torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
{top}
first = nn.Linear(4, 4)
second = nn.Linear(4, 1)
{built}
opt = torch.optim.{optimizer}
for step in range({steps}):
    opt.zero_grad()
    hidden = first(torch.randn(2, 4))
    {middle}
    second(hidden).square().mean().backward()
    opt.step()
    if step == 7:
        dist.barrier()
"""
HELD = "([*first.parameters(), *second.parameters()], lr=0.1)"
USUAL = {"top": "", "built": "", "optimizer": "SGD" + HELD, "steps": 5, "middle": ""}
CHANGES = {
    "frozen": ({"built": "first.requires_grad_(False)  # CAUSE"}, "training", "is frozen"),
    "cut": ({"middle": "hidden = hidden.detach()  # CAUSE"}, "training", "gets no gradient"),
    "rounded": ({"middle": "hidden = hidden.round() + 1  # CAUSE"}, "training", "gets only zero gradients"),
    "stops": ({"middle": "first.requires_grad_(step < 2)  # CAUSE"}, "training", "gets no gradient from step 3 on"),
    "nan": ({"middle": "hidden = hidden / (step != 3)  # CAUSE"}, "finding", None),
    "stale": ({"middle": "hidden = hidden.tanh()\n    hidden.data.mul_(2)  # CAUSE"}, "finding", None),
    "optimizer": ({"optimizer": f"Adam{HELD}  # CAUSE"}, "optimizer", "is stepped by Adam"),
    "collective": ({"middle": "dist.all_reduce(torch.ones(1))  # CAUSE"}, "collective", "is called"),
}


def diff(folder, *options, first=1, second=2):
    return gradblame("diff", f"gradblame-out/run-{first}", f"gradblame-out/run-{second}", *options, folder=folder)


@pytest.mark.parametrize("change", CHANGES)
def test_a_difference_is_told_with_its_line(tmp_path, change):
    settings, about, state = CHANGES[change]
    record(tmp_path, PROGRAM.format(**USUAL))
    run = record(tmp_path, PROGRAM.format(**USUAL | settings))
    told = diff(tmp_path, "--format", "json")
    [difference] = json.loads(told.stdout)["differences"]
    if state is None:
        assert difference["first"] == "has no such finding"
        state = difference["second"]
    assert (told.returncode, difference["about"], difference["second"]) == (1, about, state)
    assert {difference["location"]["line"]} == marked_lines(run.source, "CAUSE")
    assert about != "collective" or difference["subject"].startswith("all_reduce ")
    for format_name in ("text", "markdown"):
        shown = diff(tmp_path, "--format", format_name).stdout
        assert state[:20] in shown and f"train.py:{difference['location']['line']}" in shown
    [reverse] = json.loads(diff(tmp_path, "--format", "json", first=2, second=1).stdout)["differences"]
    assert reverse["first"] == state


def test_moved_lines_and_a_longer_run_are_no_difference(tmp_path):
    record(tmp_path, PROGRAM.format(**USUAL))
    record(tmp_path, PROGRAM.format(**USUAL | {"top": "\n\n# New.", "steps": 12}))
    assert (same := diff(tmp_path)).returncode == 0, same.stdout
    assert "the 7 steps that only one run has" in " ".join(same.stdout.split()).partition("Not compared:")[2]
    assert diff(tmp_path, second=3).returncode == 2


def test_a_finding_that_both_runs_have_is_no_difference(tmp_path):
    for top in ("", "\n\n"):
        assert record(tmp_path, PROGRAM.format(**USUAL | CHANGES["stale"][0] | {"top": top})).problems()
    assert (same := diff(tmp_path)).returncode == 0, same.stdout


def test_every_job_of_a_run_is_compared(tmp_path):
    (tmp_path / "good.py").write_text(PROGRAM.format(**USUAL))
    (tmp_path / "cut.py").write_text(PROGRAM.format(**USUAL | CHANGES["cut"][0]))
    for scripts in (["good.py", "good.py"], ["cut.py", "good.py"], ["good.py"]):
        command = "; ".join(shlex.join(map(str, launcher(1, script))) for script in scripts)
        gradblame("run", "--", "sh", "-c", command, folder=tmp_path)
    [difference] = json.loads(diff(tmp_path, "--format", "json").stdout)["differences"]
    assert (difference["job"], difference["second"]) == ("run-2.1", "gets no gradient")
    [unpaired] = json.loads(diff(tmp_path, "--format", "json", second=3).stdout)["differences"]
    assert (unpaired["about"], unpaired["subject"], unpaired["second"]) == ("job", "run-1.2", "did not run")
    for jobs, status in (("1.1 2.2", 0), ("1.1 2.1", 1), ("2", 0), ("1 2 3", 2)):
        options = [f"--job={job}" for job in jobs.split()]
        assert gradblame("diff", "gradblame-out", "gradblame-out", *options, folder=tmp_path).returncode == status


def test_a_run_says_what_ran_and_keeps_out_of_git(tmp_path):
    git = ["git", "-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
    execute([*git, "init"], tmp_path)
    execute([*git, "commit", "--allow-empty", "-m", "Start"], tmp_path)
    report = record(tmp_path, PROGRAM.format(**USUAL), "--token=secret", cold=True).report()
    assert (report["program"], report["commit"]) == (
        "train.py",
        execute([*git, "rev-parse", "HEAD"], tmp_path).stdout.strip(),
    )
    assert report["started_at"].endswith("Z") and "secret" not in json.dumps(report)
    assert execute([*git, "status", "--short"], tmp_path).stdout == "?? train.py\n"
    alone = gradblame("report", "gradblame-out/run-1/process-1.gbt", "--format", "json", folder=tmp_path)
    assert json.loads(alone.stdout)["ranks"] == report["ranks"]


def test_expect_can_be_repeated(tagger):
    rules = ['allow = [{kind = "unused-parameter"}]', 'must-stay-frozen = ["head.*"]']
    told = gradblame(
        "check", "--expect", rules[0], "--expect", rules[1], tagger, "--format", "json", folder=tagger.parent
    )
    standings = {each["finding"]["kind"]: each["standing"] for each in json.loads(told.stdout)["findings"]}
    assert (standings["unused-parameter"], standings["must-stay-frozen"]) == ("allowed", "fails")


def test_a_baseline_keeps_a_file_in_utf16(tagger, tmp_path):
    (tmp_path / "gradblame.toml").write_text("# größe\n", encoding="utf-16")
    assert gradblame("check", tagger, "--write-baseline", folder=tmp_path).returncode == 0
    text = (tmp_path / "gradblame.toml").read_text(encoding="utf-16")
    assert text.startswith("# größe\n") and "unused-parameter" in text


def test_a_baseline_keeps_its_files_links_and_leaves_a_read_only_one(tagger, tmp_path):
    config = tmp_path / "gradblame.toml"
    config.write_text("")
    os.link(config, tmp_path / "twin.toml")
    config.chmod(0o444)
    refused = gradblame("check", tagger, "--write-baseline", folder=tmp_path)
    assert refused.returncode == 2 and "read-only" in refused.stderr and config.read_text() == ""
    config.chmod(0o640)
    assert gradblame("check", tagger, "--write-baseline", folder=tmp_path).returncode == 0
    assert "unused-parameter" in (tmp_path / "twin.toml").read_text()


def test_a_difference_inside_a_library_is_told_with_the_librarys_line(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/tuning.py").write_text(
        "def prepare(layer, freezes):\n    layer.requires_grad_(not freezes)\n"
    )
    top = "import sys; sys.path.insert(0, 'site-packages'); import tuning"
    for freezes in (False, True):
        record(tmp_path, PROGRAM.format(**USUAL | {"top": top, "built": f"tuning.prepare(first, {freezes})"}))
    shown = diff(tmp_path).stdout
    assert "tuning.py:2 in prepare" in shown and "train.py:8" in shown
