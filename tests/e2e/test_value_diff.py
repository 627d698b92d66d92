"""`gradblame diff --values`."""

import html
import json

import pytest
from checking import assert_valid
from harness import ROOT, blamed_line, gradblame, record
from two_runs import OTHER, PROGRAM, SAME, assert_other, assert_same, cases, diff, record_both

ZERO = """
import sys, time, torch, torch.distributed as dist
from torch import nn
stage, factor = map(int, sys.argv[1:])
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
batches = torch.randn(6, 16, 5)
if stage == 0:
    for batch in batches:
        model(batch).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    sys.exit()
import deepspeed
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2, "gradient_clipping": 0.1,
          "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000,
                                "stage3_prefetch_bucket_size": 0, "stage3_param_persistence_threshold": 0}}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for batch in batches:
    for part in batch.chunk(2)[dist.get_rank()].chunk(2):
        engine.backward(engine(part).square().mean() * factor)
        engine.step()
dist.destroy_process_group()
time.sleep(0.5)
"""


@pytest.mark.parametrize("runs", cases(SAME))
def test_one_job_is_the_same_however_it_is_run(tmp_path, runs):
    record_both(record, tmp_path, runs)
    assert_same(tmp_path)


@pytest.mark.parametrize("case", cases(OTHER))
def test_the_first_difference_is_told(tmp_path, case):
    record_both(record, tmp_path, case[0])
    assert_other(tmp_path, *case[1:])


@pytest.mark.parametrize("name", ["weights_not_loaded", "moments_lost", "same_shard", "wrong_backward", "factor"])
def test_the_order_of_the_runs_does_not_change_the_stage(tmp_path, name):
    record_both(record, tmp_path, OTHER[name][0])
    forwards, backwards = (
        json.loads(diff(tmp_path, "--format", "json", runs=runs).stdout)["first_difference"] for runs in ("12", "21")
    )
    assert (backwards["stage"], backwards["cause"]) == (forwards["stage"], forwards["cause"])
    assert [blamed_line(each) for each in backwards["places"][:1]] == [
        blamed_line(each) for each in forwards["places"][:1]
    ]


@pytest.mark.parametrize(("stage", "factor"), [(1, 1), (2, 1), (3, 1), (2, 2)])
def test_zero_against_one_rank(tmp_path, stage, factor):
    record(tmp_path, ZERO, 0, 1)
    result = record(tmp_path, ZERO, stage, factor, ranks=2).result
    assert result.returncode == 0, result.stderr
    if factor == 1:
        assert_same(tmp_path)
        assert "gradient norms" in json.loads(diff(tmp_path, "--format", "json").stdout)["closeness"]
    else:
        assert_other(tmp_path, "gradients", 1, "scale", None, "2.0 times as long")


def test_every_format_tells_the_same(tmp_path):
    record_both(record, tmp_path, "| factor=4 name='<b>*x*'")
    told = json.loads(diff(tmp_path, "--format", "json").stdout)
    assert_valid(told, "diff-values")
    assert [each["ratio"] for each in told["layers"]] == pytest.approx([4] * len(told["layers"]), rel=1e-4)
    for name in ("out.txt", "out.md", "out.html"):
        assert diff(tmp_path, "-o", name).returncode == 1
        assert "4.0 times as long" in " ".join((tmp_path / name).read_text().split())
    page = (tmp_path / "out.html").read_text()
    assert "<b>*x*" not in page and "<b>*x*.weight" in html.unescape(page)
    assert (tmp_path / "out.md").read_text().startswith("### gradblame: the runs first differ in the forward of step 1")


def assert_refused(folder, words):
    shown = diff(folder)
    assert (shown.returncode, words in " ".join(shown.stdout.split())) == (2, True), shown.stdout + shown.stderr
    assert_valid(json.loads(diff(folder, "--format", "json").stdout), "diff-values")
    assert diff(folder, "--format", "html").returncode == 2


def test_other_keys_are_refused(tmp_path):
    record(tmp_path, PROGRAM, "steps=2")
    record(tmp_path, PROGRAM, "steps=2", env={"GRADBLAME_KEY": "another"})
    assert_refused(tmp_path, "different keys")


@pytest.mark.parametrize(
    ("runs", "words"),
    [
        ("steps=10 saves | resumed", "no step in common: the first run has steps 1 to 10, and the second 11 to 24"),
        ("| --values=off", "the second run was recorded by an older gradblame, or with --values off"),
    ],
)
def test_runs_that_cannot_be_compared_are_refused(tmp_path, runs, words):
    record_both(record, tmp_path, runs)
    assert_refused(tmp_path, words)


def test_a_trace_of_an_earlier_release_is_refused(tmp_path):
    old = ROOT / "tests/data/format-2"
    shown = gradblame("diff", "--values", old, old, folder=tmp_path)
    assert (shown.returncode, "recorded by an older gradblame" in shown.stdout) == (2, True)


def test_a_missing_rank_is_refused(tmp_path):
    record_both(record, tmp_path, "steps=2 | steps=2 ranks=2")
    max(tmp_path.glob("gradblame-out/run-2/*.gbt")).unlink()
    assert_refused(tmp_path, "the second run has no trace of rank")


def test_plain_diff_leaves_out_what_only_the_ranks_bring(tmp_path):
    record_both(record, tmp_path, "steps=3 | steps=3 ranks=2")
    shown = gradblame("diff", "gradblame-out/run-1", "gradblame-out/run-2", folder=tmp_path)
    assert shown.returncode == 0, shown.stdout
