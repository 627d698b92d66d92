"""The gradient ledger on real runs: what it shows, what it leaves alone, and where its key and its sketches go."""

import re
import struct

import pytest
from harness import execute, gradblame, launcher, record

ACCUMULATES = """
import os, sys, time, torch, torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
way, rank = sys.argv[1], int(os.environ.get("RANK", 0))
if way == "own_keys":
    os.environ["GRADBLAME_KEY"] = str(rank)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(7, 53), nn.Tanh(), nn.Linear(53, 3))
if way != "plain":
    dist.init_process_group("gloo")
if way in ("ddp", "own_keys"):
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
if way in ("fsdp1", "fsdp1_originals"):
    model = fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=way != "fsdp1")
if way == "fsdp2":
    fsdp.fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 + rank)
for _ in range(3):
    for _ in range(4):
        (model(torch.randn(5, 7)).square().mean() / 4).backward()
    clip = getattr(model, "clip_grad_norm_", lambda limit: nn.utils.clip_grad_norm_(model.parameters(), limit))
    clip(0.01)
    optimizer.step()
    optimizer.zero_grad()
if way != "plain":
    dist.destroy_process_group()
    time.sleep(0.3)
"""


def story(folder):
    told = gradblame("why", "*", folder=folder)
    assert told.returncode == 0, told.stderr
    return " ".join(told.stdout.split())


@pytest.mark.parametrize("way", ["ddp", "fsdp1", "fsdp1_originals", "fsdp2"])
def test_why_shows_each_backward_of_each_rank(tmp_path, way):
    run = record(tmp_path, ACCUMULATES, way, ranks=2)
    run.assert_silent()
    assert "no plain sum" not in " ".join(run.result.stderr.split())
    told = story(tmp_path)
    assert "(4 parameter tensors) Each of 8 backward passes on 2 ranks entered the step once, with weight 1/8." in told
    assert "backward 1 2 3 4 rank 0 1/8 1/8 1/8 1/8 rank 1 1/8 1/8 1/8 1/8 x 1/4 the loss is scaled" in told
    assert re.search(r"x 0\.\d+ scaled .*train\.py:\d+ \| .*clip.* the optimizer reads them", told)


def test_ranks_with_other_keys_are_judged_one_by_one(tmp_path):
    run = record(tmp_path, ACCUMULATES, "own_keys", ranks=2)
    run.assert_silent()
    assert "gradients across ranks, which had different keys" in " ".join(run.result.stderr.split())


def test_without_values_there_is_no_sketch_and_the_summary_says_so(tmp_path):
    run = record(tmp_path, ACCUMULATES, "plain", options=["--values", "off"])
    run.assert_silent()
    assert "accumulation, as no values were read" in " ".join(run.result.stderr.split())
    assert " Audit " not in gradblame("dump", "gradblame-out/run-1/process-1.gbt", folder=tmp_path).stdout


def test_the_key_is_made_once_for_its_owner_and_is_in_no_output(tmp_path):
    env = {"GRADBLAME_KEY": "", "XDG_CONFIG_HOME": tmp_path / "configuration"}
    run = record(tmp_path, ACCUMULATES, "ddp", ranks=2, env=env)
    assert "different keys" not in " ".join(run.result.stderr.split())
    (file,) = (tmp_path / "configuration/gradblame").iterdir()
    assert (file.name, file.stat().st_mode & 0o777) == ("key", 0o600)
    key = file.read_bytes().strip()
    assert len(key) > 40
    record(tmp_path, ACCUMULATES, "plain", env=env)
    assert file.read_bytes().strip() == key
    assert [
        each for each in (tmp_path / "gradblame-out").rglob("*") if each.is_file() and key in each.read_bytes()
    ] == []


def test_no_report_holds_a_sketch(tmp_path):
    """Another key gives other sketches of the same run, so whatever held one would differ."""
    program = ACCUMULATES.replace("    for _ in range(4):\n", "    for _ in range(4):\n        optimizer.zero_grad()\n")
    commands = [["report", "--format", each] for each in ("text", "json", "html", "markdown", "sarif", "dot")]
    commands += [["why", "*"], ["dump", "gradblame-out/run-1/process-1.gbt"]]
    outputs, traces = [], []
    for key in ("first", "second"):
        (folder := tmp_path / key).mkdir()
        assert record(folder, program, "plain", env={"GRADBLAME_KEY": key}).problems()
        texts = [gradblame(*each, folder=folder).stdout.replace(str(folder), "") for each in commands]
        assert all(texts)
        outputs.append([re.sub(r"\d{4}-\d\d-\d\d.\d\d:\d\d(:\d\d)?", "", each) for each in texts])
        traces.append((folder / "gradblame-out/run-1/process-1.gbt").read_bytes())
    assert outputs[0] == outputs[1]
    words = [{struct.unpack_from("<Q", each, at)[0] for at in range(len(each) - 8)} for each in traces]
    assert len(words[0] - words[1]) > 3 * 4 * 3 * 16, "the traces should differ in their sketches"


def test_audits_leave_gradients_where_they_were_and_results_as_they_were(tmp_path):
    """Autograd takes a gradient over without a copy only if nothing else refers to it."""
    program = """
import torch
torch.manual_seed(0)
net, arrived = torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.LayerNorm(40)), {}
for weight in net.parameters():
    weight.register_hook(lambda gradient, weight=weight: arrived.update({weight: gradient.data_ptr()}))
optimizer = torch.optim.Adam(net.parameters())
for _ in range(8):
    net(torch.randn(3, 40)).pow(3).mean().backward()
    print([weight.grad.data_ptr() == arrived[weight] for weight in net.parameters()])
    torch.nn.utils.clip_grad_norm_(net.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
print([weight.tolist() for weight in net.parameters()], torch.rand(1).item())
"""
    recorded = record(tmp_path, program).result
    assert "(6 audited steps)" in " ".join(recorded.stderr.split())
    assert "True" in recorded.stdout
    assert recorded.stdout == execute(launcher(1), tmp_path).stdout
