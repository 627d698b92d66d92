"""Each step's loss, norm and rate, and the note of a spike."""

import pytest
from checking import assert_valid, run_python
from harness import blamed_line, marked_lines, record
from sharding import ranks_for
from step_numbers import CALM, NUMBERS, PRELUDE, SPIKES, SPIKY, check_numbers, check_spike, rows_of, spikes_of


@pytest.mark.core
@pytest.mark.parametrize("name", NUMBERS)
def test_the_numbers_are_the_programs_own(tmp_path, name):
    if name == "fsdp2":
        ranks_for(name)  # Skips where torch cannot.
    check_numbers(record, tmp_path, name)


def test_they_are_recorded_under_light(tmp_path):
    check_numbers(record, tmp_path, "accumulated_clipped_and_scheduled", ["--light"])


TWO_OPTIMIZERS = """
critic = nn.Linear(1, 1)
critics = type("=Odd,\\"", (torch.optim.SGD,), {})(critic.parameters(), lr=0.5)
for step in range(1, 5):
    critics.zero_grad()
    (critic(net(batch(step)).detach()).mean() * 0 + critic.bias.sum() * 0 + 7).backward()
    critics.step()
    if step % 2 == 0:
        optimizer.zero_grad()
        (critic(net(batch(step))).mean() * 0 + (9 if step == 2 else float("inf"))).backward()
        optimizer.step()
"""


def test_each_optimizer_has_its_own_losses_and_steps(tmp_path):
    report = record(tmp_path, PRELUDE + TWO_OPTIMIZERS).report()
    assert_valid(report, "report")
    assert [(each["optimizer"], each["step"], each["loss"]) for each in report["curves"]] == [
        ("Adam", [2, 4], [9, "inf"]),
        ('=Odd,"', [1, 2, 3, 4], [7, 7, 7, 7]),
    ]
    assert [row["optimizer"] for row in rows_of(tmp_path)] == 2 * ["Adam"] + 4 * ["'=Odd,\""]


def test_a_run_gives_its_steps(tmp_path):
    source = """
    import gradblame, torch
    weight = torch.nn.Parameter(torch.tensor([3.0, 4.0]))
    optimizer = torch.optim.SGD([weight], lr=0.5)
    with gradblame.record() as run:
        for _ in range(2):
            optimizer.zero_grad()
            (weight.square().sum() / 2).backward()
            optimizer.step()
    assert run.steps == [gradblame.Step(1, "SGD", 12.5, 5, 5, 0.5), gradblame.Step(2, "SGD", 3.125, 2.5, 2.5, 0.5)]
    with gradblame.record() as empty:
        pass
    assert empty.steps == []
    """
    result = run_python(tmp_path, source)
    assert result.returncode == 0, result.stderr


def test_without_values_there_is_only_the_heading(tmp_path):
    record(tmp_path, PRELUDE + NUMBERS["closure"][1], options=["--values", "off"])
    assert rows_of(tmp_path) == []


@pytest.mark.parametrize("name", SPIKES)
def test_a_spike_is_one_note(tmp_path, name):
    note = check_spike(record, tmp_path, name)
    assert name == "light" or blamed_line(note["cause"]) in marked_lines(SPIKY, "CALL")
    assert note["ranks"] == [1 if name == "rank" else 0]


@pytest.mark.parametrize("name", CALM)
def test_this_is_no_spike(tmp_path, name):
    assert spikes_of(record, tmp_path, CALM[name]) == []


def test_other_findings_give_the_own_count_too(tmp_path):
    [problem] = record(tmp_path, SPIKY, "count=500.", "at=[7]", "factor=float('nan')", "steps=9").problems()
    assert problem["context"].startswith("step 7 (507 by the optimizer's own count).")
