""" "No problems" is said only of a run that trained and ended well. Any other is told how it ended, and where."""

import pytest
from checking import failing, verdict
from harness import gradblame, launcher, marked_lines, record

START = """\
import ctypes, os, resource, signal, sys, threading, torch
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)  # CAUSE

def backward():
    net(torch.ones(4)).sum().backward()  # BACKWARD

def step():
    optimizer.zero_grad()
    backward()
    optimizer.step()  # STEP

"""
IN_THREAD = """
def work():
    step()
    {}
threading.excepthook = lambda _: None
thread = threading.Thread(target=work)
thread.start(), thread.join()
"""
REFUSES = """
refusals = iter({})
net.weight.register_hook(lambda gradient: 1 / next(refusals) * gradient)
for _ in range(3):
    try:
        step()
    except ZeroDivisionError:
        pass
"""


def said(run):
    return " ".join(run.result.stderr.split())


@pytest.mark.parametrize(
    ("program", "state", "told"),
    [
        ("step()\n{}['key']  # HERE", "failed", "the program raised KeyError: 'key', at {HERE}"),
        ("step()\nsignal.raise_signal(signal.SIGINT)  # HERE", "interrupted", "the program was interrupted at {HERE}"),
        ("step()\nctypes.string_at(0)", "killed", "crashed, last seen at {STEP}. The command was ended by signal 11"),
        ("step()\nraise SystemExit(3)", "failed", "exited with status 3, last seen at {STEP}"),
        ("step()\nos._exit(4)", "failed", "exited with status 4, last seen at {STEP}"),
        (
            "step()\ntry:\n    net(torch.ones(5))  # HERE\nexcept RuntimeError:\n    sys.exit('failed')",
            "failed",
            "exited with status 1, after an op failed at {HERE}",
        ),
        (IN_THREAD.format("{}['key']  # HERE"), "failed", "lost a training thread to KeyError: 'key', at {HERE}"),
        (
            REFUSES.format([0, 0, 0]),
            "finished",
            '3 backward passes at {BACKWARD}, which failed with "division by zero"',
        ),
    ],
    ids=["exception", "ctrl-c", "crash", "status", "os._exit", "logged error", "thread", "every backward"],
)
def test_a_bad_ending_is_told_and_does_not_pass(tmp_path, program, state, told):
    run = record(tmp_path, START + program)
    places = {
        word: f"train.py:{line}" for word in ("HERE", "STEP", "BACKWARD") for line in marked_lines(run.source, word)
    }
    assert told.format(**places) in said(run) and "no problems" not in said(run), run.result.stderr
    assert (run.report()["ranks"][0]["state"], run.report()["findings"]) == (state, [])
    assert [gap["kind"] for gap in verdict(tmp_path)["not_judged"]] == ["unfinished"]


@pytest.mark.parametrize(
    "program",
    [
        "step()\nsys.exit(0)",
        "step()\nos._exit(0)",
        IN_THREAD.format("sys.exit()"),
        REFUSES.format([0, 1, 1]),
        "step()\nlogger = threading.Thread(target=lambda: 1 / 0)\nlogger.start(), logger.join()",
        "import pickle\nstep()\npickle.dumps(os._exit)",
    ],
    ids=["exit", "os._exit", "thread exits", "one backward is retried", "a thread that does not train", "pickle"],
)
def test_a_good_ending_says_what_was_checked(tmp_path, program):
    run = record(tmp_path, START + program)
    run.assert_healthy()
    assert "no problems" in said(run) and "Checked: learning to the end" in said(run), run.result.stderr


def test_without_a_step_it_claims_less(tmp_path):
    run = record(tmp_path, START + "backward()")
    assert "no problems" not in said(run) and "as no optimizer stepped" in said(run)


@pytest.mark.parametrize(
    ("program", "told"),
    [
        ("net(torch.ones(5))", "before its first backward, the program raised RuntimeError"),
        (
            "ctypes.string_at(0)",
            "before its first backward, the program was killed or crashed, last seen at train.py:4",
        ),
    ],
)
def test_a_failure_before_the_first_backward_is_not_blamed_on_the_install(tmp_path, program, told):
    run = record(tmp_path, START + program)
    checked = gradblame("check", folder=tmp_path)
    assert told in said(run) and "PYTHONPATH" not in said(run)
    assert checked.returncode == 2 and told in " ".join(checked.stdout.split())


@pytest.mark.parametrize(
    ("script", "told"),
    [
        ('"$@"; exit 7', "the command exited with status 7"),
        ('"$@"; "$@" fail; true', "another process of the run: before its first backward, it raised AssertionError"),
    ],
)
def test_a_failure_beside_the_training_process_does_not_pass(tmp_path, script, told):
    (tmp_path / "train.py").write_text(START + "assert not sys.argv[1:]\nstep()")
    gradblame("run", "--", "sh", "-c", script, "-", *launcher(1), folder=tmp_path)
    assert [told in gap["message"] for gap in verdict(tmp_path)["not_judged"]] == [True]


@pytest.mark.parametrize(
    "program",
    [
        "for _ in range(3):\n    backward()\n    optimizer.zero_grad()",
        "for index in range(3):\n    backward()\n    if index == 7:\n        optimizer.step()",
        "for _ in range(4):\n    backward()\n    optimizer.zero_grad()\nraise KeyboardInterrupt",
        "other = torch.nn.Linear(1, 1)\nits_own = torch.optim.Adam(other.parameters())\n"
        "for _ in range(3):\n    other(net(torch.ones(4))).sum().backward()\n"
        "    its_own.step()\n    its_own.zero_grad()",
    ],
    ids=["left out", "accumulates for ever", "interrupted", "one of two"],
)
def test_an_optimizer_that_never_steps_is_a_finding(tmp_path, program):
    record(tmp_path, START + program).assert_blames("optimizer-mismatch", "step-skipped")
    assert [each[:2] for each in failing(verdict(tmp_path))] == [("optimizer-mismatch", "step-skipped")]


@pytest.mark.parametrize(
    "program",
    [
        "for _ in range(3):\n    backward()\nraise KeyboardInterrupt",
        "unused, optimizer = optimizer, torch.optim.Adam(net.parameters())\nstep(), step()",
        "for _ in range(3):\n    backward()\n    for each in net.parameters():\n        each.data -= each.grad",
    ],
    ids=["interrupted while it accumulates", "replaced", "by hand"],
)
def test_an_idle_optimizer_alone_is_no_finding(tmp_path, program):
    assert record(tmp_path, START + program).problems() == []


def test_a_write_that_may_change_nothing_is_not_judged_until_it_is_allowed(tmp_path):
    program = """
first = torch.nn.Linear(4, 4)
hidden = first(torch.ones(4))
for _ in range(2):
    net.weight.data *= torch.ones(4)
    hidden = hidden + net(hidden)
hidden.sum().backward()
"""
    assert record(tmp_path, START + program).problems() == []
    assert [gap["kind"] for gap in verdict(tmp_path)["not_judged"]] == ["undecided"]
    assert verdict(tmp_path, "--expect", 'allow = [{kind = "inplace-modification"}]')["outcome"] == "passed"
