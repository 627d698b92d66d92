"""`check` passes a run for the learning that it showed, and not because no rule spoke."""

import pytest
from checking import failing, verdict
from harness import blamed_line, gradblame, marked_lines, record
from recordings import replay

START = """
import sys, torch
from torch import nn
torch.manual_seed(0)
how = sys.argv[1]
net = nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 1)})
"""
BODY = ["body.bias", "body.weight"]
TRAINS = ("--expect", 'must-train = ["*"]')


def assert_fails_on_marked_line(run, judged, kind, cause, marker):
    assert failing(judged) == [(kind, cause, BODY)]
    (finding,) = (each["finding"] for each in judged["findings"] if each["standing"] == "fails")
    assert blamed_line(finding["cause"]) in marked_lines(run.source, marker)


ONE_BAD_BATCH = f"""{START}
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)  # idle
for step in range(12):
    optimizer.zero_grad()
    hidden = net.body(torch.randn(8, 4))
    hidden = hidden.detach() if how == "cut" else hidden  # cut
    hidden = hidden.round() if how == "flat" else hidden  # flat
    loss = (net.head(hidden) - 1).square().mean()
    loss = loss + hidden.square().mean().item() if how == "term" else loss  # term
    try:
        (loss.detach() if step == 7 else loss).backward()
    except RuntimeError:
        continue
    if how != "idle":
        optimizer.step()
"""


@pytest.mark.recorded
@pytest.mark.parametrize(
    ("how", "kind"),
    [
        ("cut", "unused-parameter"),
        ("flat", "zero-gradient"),
        ("term", "dead-loss-term"),
        ("idle", "optimizer-mismatch"),
        ("none", None),
    ],
    ids=lambda each: each or "healthy",
)
def test_an_error_that_is_survived_and_allowed_hides_nothing(tmp_path, how, kind):
    run = replay(tmp_path, ONE_BAD_BATCH, how)
    judged = verdict(tmp_path, "--expect", 'allow = [{kind = "loss-without-grad"}]')
    failed = [each["finding"] for each in judged["findings"] if each["standing"] == "fails"]
    assert [each["kind"] for each in failed] == ([kind] if kind else [])
    assert {blamed_line(each["cause"]) for each in failed} == marked_lines(run.source, how)
    assert judged["outcome"] == ("failed" if kind else "passed")


NEVER_MOVES = f"""{START}
net.to(torch.bfloat16 if how == "narrow" else torch.float32)  # narrow
optimizer = torch.optim.SGD([{{"params": net.body.parameters(), "lr": 1e-7 if how == "narrow" else 0.1}},
                             {{"params": net.head.parameters()}}], lr=0.1)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(how != "waiting" or step > 30))
norm = nn.BatchNorm1d(4, affine=False) if how == "cancels" else nn.Identity()
for step in range(60):
    optimizer.zero_grad()
    hidden = norm(net.body(torch.randn(8, 4, dtype=net.body.bias.dtype)))
    if how == "zero":
        hidden = hidden * 0  # zero
    (net.head(hidden) - 1).square().mean().backward()
    optimizer.step()
    schedule.step()
"""


@pytest.mark.recorded
@pytest.mark.parametrize("how", ["narrow", "waiting"], ids="too-early-{}".format)
def test_weights_that_have_yet_to_move_are_not_judged(tmp_path, how):
    replay(tmp_path, NEVER_MOVES, how, options=["--steps", "5"])
    for options in ((), TRAINS):
        judged = verdict(tmp_path, *options)
        assert (judged["outcome"], {gap["kind"] for gap in judged["not_judged"]}) == ("not-judged", {"undecided"})


@pytest.mark.recorded
def test_enough_steps_turn_that_into_a_finding(tmp_path):
    run = replay(tmp_path, NEVER_MOVES, "narrow", options=["--steps", "8"])
    assert_fails_on_marked_line(run, verdict(tmp_path), "no-update", "rounded-away", "narrow")


@pytest.mark.recorded
def test_a_written_zero_is_meant_unless_the_parameter_must_train(tmp_path):
    run = replay(tmp_path, NEVER_MOVES, "zero", options=["--steps", "5"])
    assert verdict(tmp_path)["outcome"] == "passed"
    judged = verdict(tmp_path, "--expect", 'must-train = ["body.*"]')
    assert_fails_on_marked_line(run, judged, "must-train", "multiplied-by-zero", "zero")


@pytest.mark.recorded
def test_a_bias_that_cancels_out_counts_as_trained(tmp_path):
    replay(tmp_path, NEVER_MOVES, "cancels")
    assert verdict(tmp_path, *TRAINS)["outcome"] == "passed"


FROZEN = f"""{START}
net.body.requires_grad_(how in ("assigned", "by_hand"))
weights, saved = list(net.parameters()), {{name: value.clone() for name, value in net.body.state_dict().items()}}
trainable = [each for each in weights if each.requires_grad]
optimizer = torch.optim.SGD(weights if how == "assigned" else net.head.parameters(), lr=0.1)
for step in range(140):
    loss = net.head(net.body(torch.randn(8, 4))).square().mean()
    for weight, gradient in zip(trainable, torch.autograd.grad(loss, trainable)):
        weight.grad = gradient
    optimizer.step()  # assigned
    for weight in net.body.parameters():
        if how == "by_hand":
            weight.data -= 0.1 * weight.grad  # by_hand
        if how == "once" and step == 100:
            nn.init.normal_(weight)  # once
    if how == "reloaded":
        net.body.load_state_dict(saved)
net.body.weight.data *= 2
"""
STAYS_FROZEN = ("--expect", 'must-stay-frozen = ["body.*"]')


@pytest.mark.recorded
@pytest.mark.parametrize(
    ("how", "cause"), [("assigned", "optimizer-step"), ("by_hand", "inplace-op"), ("once", "inplace-op")]
)
def test_a_frozen_weight_may_not_change_in_any_way(tmp_path, how, cause):
    run = replay(tmp_path, FROZEN, how)
    judged = verdict(tmp_path, *STAYS_FROZEN)
    assert_fails_on_marked_line(run, judged, "must-stay-frozen", cause, how)
    assert [each["finding"]["step"] for each in judged["findings"]] == [101 if how == "once" else 1]


@pytest.mark.recorded
def test_a_frozen_weight_may_be_loaded_again_and_changed_after_training(tmp_path):
    replay(tmp_path, FROZEN, "reloaded")
    assert verdict(tmp_path, *STAYS_FROZEN)["outcome"] == "passed"


@pytest.mark.recorded
def test_why_tells_whether_a_parameter_learned(tmp_path):
    replay(tmp_path, NEVER_MOVES, "zero", options=["--steps", "5"])
    told = {name: " ".join(gradblame("why", name, folder=tmp_path).stdout.split()) for name in ("body.*", "head.bias")}
    assert "learning none from step 1 on" in told["body.*"]
    assert "learning up to step 5, the last on its gradient" in told["head.bias"]


@pytest.mark.recorded
def test_a_limit_that_bites_is_named(tmp_path):
    source = """
        import torch
        weights = [torch.ones(2, requires_grad=True) for _ in range(17)]
        optimizers = [torch.optim.SGD([each], lr=0.1) for each in weights]
        for _ in range(3):
            sum(each.square().sum() for each in weights).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    """
    report = replay(tmp_path, source).report()
    assert "learning to the end (17 of 17 parameter tensors)" in report["checked"]
    assert "stale copies, for optimizers beyond the first 8" in report["not_checked"]


def test_light_samples_whole_steps_however_many_batches_they_accumulate(tmp_path):
    source = f"""{START}
optimizer = torch.optim.SGD(net.parameters(), lr=0.0001)
for step in range(130):
    if step < 20:
        optimizer.zero_grad(set_to_none=False)
    for _ in range(8):
        net.head(net.body(torch.randn(8, 4)).tanh()).square().mean().backward()
    optimizer.step()  # CAUSE
"""
    record(tmp_path, source, "none", options=["--light"]).assert_blames("gradient-handling", "never-cleared")
