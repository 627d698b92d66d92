"""Findings while the job runs, and --light."""

import pytest
from harness import GRADBLAME, blamed_line, finish, gradblame, launcher, marked_lines, record, start

LATE = """
import os, sys, time, torch, torch.distributed as dist
from torch import nn
fault, first, last, steps = sys.argv[1], *map(int, sys.argv[2:])
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
    def forward(self, x):
        hidden = self.body(x).exp()
        if now == "detach":
            hidden = hidden.detach()  # detach
        if now == "write":
            hidden += 1  # write
        return self.head((hidden - 9).log() if now == "nan" else hidden)  # nan
model = net = Net()
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for step in range(steps):
    now = fault if first <= step < last else ""
    optimizer.zero_grad(set_to_none=fault != "none")
    (net if now == "bypass" else model)(torch.randn(2, 4)).square().mean().backward()  # bypass
    optimizer.step()
    if "PACED" in os.environ and step % 40 == 39:
        time.sleep(float(os.environ["PACED"]))
if "RANK" in os.environ:
    dist.destroy_process_group()
    time.sleep(0.3)
"""


def run_light(folder, fault, first, last, ranks=1):
    return record(folder, LATE, fault, str(first), str(last), "100", ranks=ranks, options=["--light"])


@pytest.mark.core
@pytest.mark.parametrize("ranks", [1, 2])
def test_light_leaves_ops_out_and_raises_no_alarm(tmp_path, ranks):
    run = run_light(tmp_path, "none", 0, 0, ranks)
    run.assert_healthy()
    assert "which --light left out" in run.report()["not_checked"][-1]
    whole = record(tmp_path, LATE, "none", "0", "0", "100", ranks=ranks).report()
    assert [each["collectives"] for each in whole["ranks"]] == [
        each["collectives"] for each in run_light(tmp_path, "none", 0, 0, ranks).report()["ranks"]
    ]


@pytest.mark.parametrize(
    ("fault", "ranks", "kind"), [("detach", 1, "idle-parameter"), ("bypass", 2, "unsynced-gradients")]
)
def test_light_blames_a_fault_that_starts_late_and_stays(tmp_path, fault, ranks, kind):
    run = run_light(tmp_path, fault, 70, 100, ranks)
    [finding] = run.report()["findings"]
    assert finding["kind"] == kind
    assert blamed_line(finding["cause"]) in marked_lines(run.source, fault), run.result.stderr


@pytest.mark.parametrize(("fault", "kind"), [("write", "inplace-modification"), ("nan", "non-finite")])
def test_light_tells_a_fault_that_shows_once_without_a_line(tmp_path, fault, kind):
    [finding] = run_light(tmp_path, fault, 70, 71).problems()
    assert (finding["kind"], finding["step"], finding["cause"]["location"]) == (kind, 71, None)
    assert finding["fixes"] == ["for the line, run again without --light"]


def test_stop_on_finding_ends_the_job(tmp_path):
    run = record(tmp_path, LATE, "detach", "0", "9999999", "9999999", options=["--stop-on-finding"], env={"PACED": 0.2})
    assert run.result.returncode == 1
    live, _, last = run.result.stderr.partition("as --stop-on-finding asks")
    assert live.count("found so far") == 1 and "hidden.detach()" in live
    (line,) = marked_lines(run.source, "detach")
    assert f"Shown above: the cause is at train.py:{line}." in last and "hidden.detach()" not in last
    assert "hidden.detach()" in gradblame("report", folder=tmp_path).stdout


def test_a_finding_that_later_steps_refute_is_withdrawn(tmp_path):
    source = LATE.replace("if first <= step < last", "if not os.path.exists('told')").replace(
        "for step in range(steps):", "for step in iter(lambda: os.path.exists('withdrawn') or 39, True):"
    )
    (tmp_path / "train.py").write_text(source)
    command = [GRADBLAME, "run", "--", *launcher(1, "train.py", "detach", "0", "0", "0")]
    child = start(command, tmp_path, {"PACED": 0.02})
    for line in child.stderr:
        if "found so far" in line:
            (tmp_path / "told").touch()
        if "withdrawn" in line:
            (tmp_path / "withdrawn").touch()
            break
    assert "warning[unused-parameter] at train.py" in line
    ended = finish(child)
    assert ended.returncode == 0 and "warning" not in ended.stderr


def test_an_allowed_finding_does_not_stop_the_job(tmp_path):
    options = ["--stop-on-finding", "--expect", 'allow = [{kind = "unused-parameter"}]']
    assert record(tmp_path, LATE, "detach", "0", "50", "50", options=options).result.returncode == 0
    assert record(tmp_path, LATE, "detach", "0", "50", "50", options=options[:1]).result.returncode == 1
