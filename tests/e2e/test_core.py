"""One program for each way in which the recorder depends on torch's or Python's internals. `make matrix` runs these."""

import textwrap

import pytest
from harness import PYTHON, blamed_line, gradblame, marked_lines, record

pytestmark = pytest.mark.core

TRAINING = """
import os, time
import torch
import torch.distributed as dist
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
{forward}

model = Net()
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    {wrap}
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    optimizer.zero_grad()
    model(torch.randn(2, 4)).sum().backward()
    optimizer.step()
if dist.is_initialized():
    dist.destroy_process_group()
    time.sleep(0.2)
"""
DDP = "model = nn.parallel.DistributedDataParallel(model)"
FSDP = "import torch.distributed.fsdp as f; model = f.FullyShardedDataParallel(model, device_id=torch.device('cpu'))"
BODY = ["body.bias", "body.weight"]


def training(*forward, wrap=DDP):
    return TRAINING.format(forward=textwrap.indent("\n".join(forward), " " * 8), wrap=wrap)


@pytest.mark.parametrize("wrap", [DDP, FSDP], ids=["ddp", "fsdp"])
def test_a_healthy_job_is_wholly_seen(tmp_path, wrap):
    run = record(tmp_path, training("return self.head(self.body(x))", wrap=wrap), ranks=2)
    run.assert_healthy()
    assert [rank["backwards"] for rank in run.report()["ranks"]] == [3, 3]
    assert run.report()["not_judged"] == []


@pytest.mark.parametrize(
    ("cause", "forward"),
    [
        ("detach", ["return self.head(self.body(x).detach())  # CAUSE"]),
        ("data", ["return self.head(self.body(x).data)  # CAUSE"]),
        ("no-grad", ["with torch.no_grad():  # CAUSE", "    x = self.body(x)", "return self.head(x)"]),
    ],
)
def test_a_cut_under_ddp(tmp_path, cause, forward):
    finding = record(tmp_path, training(*forward), ranks=2).assert_blames("unused-parameter", cause)
    assert sorted(finding["parameters"]) == BODY


def test_frames_of_closures_and_generators(tmp_path):
    forward = ["def outputs():", "    yield self.body(x).detach()  # CAUSE", "return self.head(next(outputs()))"]
    finding = record(tmp_path, training(*forward)).assert_blames("unused-parameter", "detach")
    assert sorted(finding["parameters"]) == BODY
    assert [frame["function"].split(".")[-1] for frame in finding["cause"]["stack"][:2]] == ["outputs", "forward"]


def test_a_write_to_a_saved_tensor(tmp_path):
    source = training("x = self.body(x).sigmoid()  # VICTIM", "x += 1  # CAUSE", "return self.head(x)")
    finding = record(tmp_path, source).assert_blames("inplace-modification", "inplace-op")
    assert {blamed_line(finding["victim"])} == marked_lines(source, "VICTIM")


def test_a_branch_on_one_rank(tmp_path):
    source = training("if dist.get_rank() == 0:  # CAUSE", "    x = self.body(x)", "return self.head(x)")
    record(tmp_path, source, ranks=2).assert_blames("unused-parameter", "branch")


def test_an_output_hidden_from_fsdp(tmp_path):
    source = training("self.kept = self.head(self.body(x))  # CAUSE", wrap=FSDP)
    source = source.replace("model(torch.randn(2, 4)).sum()", "model(torch.randn(2, 4)); model.kept.sum()")
    record(tmp_path, source, ranks=2).assert_blames("fsdp-state", "output-hidden")


def test_the_doctor_and_its_self_test_find_nothing_wrong(tmp_path):
    assert gradblame("build", "--python", PYTHON, folder=tmp_path).returncode == 0
    shown = gradblame("doctor", "--python", PYTHON, folder=tmp_path)
    assert shown.returncode == 0, shown.stdout + shown.stderr
    states = {line.split()[1]: line.split()[0] for line in shown.stdout.splitlines()}
    assert [states[subject] for subject in ("torch", "compiler", "cache", "recorder", "self-test")] == ["ok"] * 5
