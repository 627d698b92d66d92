"""Runs whose findings have no one line to mark: two bugs at once, a lost rank, and rules of the configuration."""

import pytest
from checking import TAGGER, failing, verdict
from distributed import replay_ranks
from harness import assert_step_and_edit, blamed_line, marked_lines
from recordings import replay

pytestmark = pytest.mark.recorded

# The write is a silent error in every step. It explains none of the bugs that are put beside it.
SILENT_WRITE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.first(x).tanh().exp()
        hidden.data += 1  # CAUSE
        return self.second(hidden)

model = DDP(Net())
optimizer = sgd(model)
impatient()
for step in range(3):
    optimizer.zero_grad()
"""
SECOND_BUGS = {
    "unsynced-gradients": "model.module(batch()).sum().backward()  # CAUSE\n    optimizer.step()",
    "rank-lost": "model(batch()).sum().backward()\n    optimizer.step()\n    assert (rank, step) != (1, 1)  # CAUSE",
    "rank-divergence": "model(batch()).sum().backward()\n    optimizer.step()\n"
    "    if rank == 1 and step == 1:  # CAUSE\n        dist.barrier()",
    "optimizer-mismatch": "model(batch()).sum().backward()\n    optimizer.zero_grad()  # CAUSE\n    optimizer.step()",
}
STEPS_AND_EDITS = {
    "inplace-modification": (1, ("safe", "hidden = self.first(x).tanh().exp().clone()")),
    "unsynced-gradients": (1, ("unsafe", "model(batch()).sum().backward()")),
    "rank-lost": (3, None),
    "rank-divergence": (3, None),
    "optimizer-mismatch": (None, ("unsafe", "optimizer.step()")),
}


@pytest.mark.parametrize("kind", SECOND_BUGS)
def test_two_unrelated_bugs_are_two_findings(tmp_path, kind):
    run = replay_ranks(tmp_path, f"{SILENT_WRITE}    {SECOND_BUGS[kind]}\n")
    assert sorted(each["kind"] for each in run.problems()) == sorted(["inplace-modification", kind])
    assert {blamed_line(each["cause"]) for each in run.problems()} == marked_lines(run.source, "CAUSE")
    for finding in run.problems():
        assert_step_and_edit(finding, *STEPS_AND_EDITS[finding["kind"]])


def test_ranks_that_do_as_much_on_other_lines_are_each_blamed_for_their_own(tmp_path):
    source = """
        model, total = DDP(mlp()), 0
        optimizer = sgd(model)
        for step in range(40):
            optimizer.zero_grad()
            loss = model(batch()).square().mean()
            loss.backward()
            optimizer.step()
            if rank == 0:
                total = total + loss  # FIRST
            else:
                total = total - loss  # SECOND
    """
    run = replay_ranks(tmp_path, source)
    assert [(each["kind"], each["cause"]["ranks"], {blamed_line(each["cause"])}) for each in run.problems()] == [
        ("graph-kept", [0], marked_lines(run.source, "FIRST")),
        ("graph-kept", [1], marked_lines(run.source, "SECOND")),
    ]


def test_ranks_that_cut_off_the_same_layer_on_other_lines_are_each_blamed_for_their_own(tmp_path):
    source = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

            def forward(self, x):
                if rank == 0:
                    hidden = self.body(x).detach()  # FIRST
                else:
                    hidden = self.body(x).detach()  # SECOND
                return self.head(hidden)

        model = DDP(Net(), find_unused_parameters=True)
        optimizer = sgd(model)
        for step in range(3):
            optimizer.zero_grad()
            model(batch()).sum().backward()
            optimizer.step()
    """
    run = replay_ranks(tmp_path, source)
    assert [(each["cause"]["ranks"], {blamed_line(each["cause"])}) for each in run.problems()] == [
        ([0], marked_lines(run.source, "FIRST")),
        ([1], marked_lines(run.source, "SECOND")),
    ]


def test_a_killed_rank(tmp_path):
    source = """
        model = DDP(mlp())
        for step in range(3):
            if (rank, step) == (1, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            model(batch()).sum().backward()
    """
    (finding,) = replay_ranks(tmp_path, source).problems()
    assert (finding["kind"], finding["cause"]["kind"], finding["cause"]["ranks"]) == ("rank-lost", "killed", [1])
    assert_step_and_edit(finding, 1)


def test_rules_of_the_configuration(tmp_path):
    replay(tmp_path, TAGGER)
    rules = 'must-train = ["embedding.*"]\nmust-stay-frozen = ["head.*"]\nallow = [{kind = "unused-parameter"}]'
    assert [each[:2] for each in failing(verdict(tmp_path, "--expect", rules))] == [
        ("must-stay-frozen", "never-frozen"),
        ("must-train", "requires-grad-off"),
    ]


def test_each_layer_is_blamed_on_the_freeze_that_held_when_it_was_read(tmp_path):
    source = """
    import torch
    from torch import nn
    frozen = nn.ModuleDict({"early": nn.Linear(4, 4), "late": nn.Linear(4, 4)})
    head = nn.Linear(4, 1)
    optimizer = torch.optim.SGD([*frozen.parameters(), *head.parameters()], lr=0.1)
    for _ in range(3):
        frozen.requires_grad_(False)  # EARLY
        hidden = frozen.early(torch.randn(2, 4))
        frozen.requires_grad_(True)
        frozen.requires_grad_(False)  # LATE
        hidden = frozen.late(hidden)
        frozen.requires_grad_(True)
        optimizer.zero_grad()
        head(hidden).sum().backward()
        optimizer.step()
    """
    run = replay(tmp_path, source)
    blamed = {each["parameters"][0].split(".")[-2]: {blamed_line(each["cause"])} for each in run.report()["findings"]}
    assert blamed == {name: marked_lines(run.source, name.upper()) for name in ("early", "late")}, run.result.stderr
