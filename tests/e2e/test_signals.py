"""A signal reaches the command as often as it would have without `gradblame run`, and a killed `run` leaves no job."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
from harness import GRADBLAME, finish, start

# Real-time signals queue, so none hides behind another. For each line of input it prints how many have come.
COUNTS_SIGNALS = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGRTMIN})
if sys.argv[1:] == ["own-group"]:
    os.setpgid(0, 0)
print(os.getpid(), flush=True)
for _ in sys.stdin:
    count = int(bool(signal.sigwaitinfo({signal.SIGRTMIN})))
    while signal.sigtimedwait({signal.SIGRTMIN}, 0.3):
        count += 1
    print(count, flush=True)
"""


def children_of(parent):
    return [int(word) for word in Path(f"/proc/{parent}/task/{parent}/children").read_text().split()]


def is_alive(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def signal_each(processes):
    for process in processes:
        os.kill(process, signal.SIGRTMIN)


def named(run, word):
    """As `pkill -f` would choose among the job's processes."""
    return [each for each in (run, *children_of(run)) if word in Path(f"/proc/{each}/cmdline").read_text()]


SENDERS = {
    "to run": lambda run: signal_each([run]),
    "to the group": lambda run: os.killpg(run, signal.SIGRTMIN),
    "to each process, as Slurm does": lambda run: signal_each([run, *children_of(run)]),
    "by the command's name": lambda run: signal_each(named(run, "counts.py")),
    "by gradblame's name": lambda run: signal_each(named(run, "gradblame\0run")),
}


@pytest.mark.parametrize(
    ("sender", "arguments"), [*((name, []) for name in SENDERS), ("to the group", ["own-group"])], ids=str
)
def test_a_signal_arrives_once(tmp_path, sender, arguments):
    (tmp_path / "counts.py").write_text(COUNTS_SIGNALS)
    run = start([GRADBLAME, "run", "--", sys.executable, "counts.py", *arguments], tmp_path)
    run.stdout.readline()
    counts = []
    for _ in range(2):
        SENDERS[sender](run.pid)
        print(file=run.stdin, flush=True)
        counts.append(int(run.stdout.readline()))
    assert (counts, finish(run).returncode) == ([1, 1], 0)


def test_killing_run_kills_the_command_and_what_it_started(tmp_path):
    run = start([GRADBLAME, "run", "--", "sh", "-c", "setsid sleep 600 & echo $$ $!; wait"], tmp_path)
    job = [int(word) for word in run.stdout.readline().split()]
    while len(children_of(run.pid)) < 2:
        time.sleep(0.01)
    run.kill()
    finish(run)  # Its pipes close only when all that hold them have died.
    while any(map(is_alive, job)):
        time.sleep(0.01)
    assert (run.returncode, len(job)) == (-signal.SIGKILL, 2)


def test_what_the_command_leaves_running_on_purpose_stays(tmp_path):
    result = finish(start([GRADBLAME, "run", "--", "sh", "-c", "sleep 600 >/dev/null 2>&1 & echo $!"], tmp_path))
    left = int(result.stdout)
    assert is_alive(left)
    os.kill(left, signal.SIGKILL)
