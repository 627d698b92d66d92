"""Jobs that hang, lose a rank, restart or span machines."""

import json
import os

import pytest
from distributed import program, record_ranks
from harness import GRADBLAME, PYTHON, blamed_line, execute, finish, free_port, gradblame, launcher, marked_lines, start

TRAINING = """
model = DDP(mlp())
optimizer = sgd(model)
for step in range(4):
    loss = model(batch()).sum()
    {}
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
"""
EXTRA_BARRIER = TRAINING.format("if rank == 1 and step == 2:  # CAUSE\n        dist.barrier()")
SKIPPED_STEP = TRAINING.format("if rank == 1 and step == 2:  # CAUSE\n        continue")


def read_until(stream, text):
    seen = ""
    while text not in seen:
        line = stream.readline()
        assert line, seen
        seen += line
    return seen


def report(folder, *arguments):
    return json.loads(gradblame("report", *arguments, "--format", "json", folder=folder).stdout)


def start_job(folder, source, *options):
    (folder / "train.py").write_text(program(source))
    return start([GRADBLAME, "run", *options, "--", *launcher(2)], folder)


def assert_blames_marked_line(folder, found):
    (finding,) = found["findings"]
    assert blamed_line(finding["cause"]) in marked_lines((folder / "train.py").read_text(), "CAUSE")
    assert finding["cause"]["ranks"] == [1]


def test_hang_is_explained_while_it_hangs_and_the_job_is_left_alone(tmp_path):
    job = start_job(tmp_path, EXTRA_BARRIER)
    try:
        assert "error[rank-divergence]" in read_until(job.stderr, "fix:")
        found = report(tmp_path)
        assert job.poll() is None
    finally:
        job.terminate()
        finish(job)
    assert [rank["state"] for rank in found["ranks"]] == ["running", "running"]
    assert_blames_marked_line(tmp_path, found)


def test_kill_on_hang_ends_the_job(tmp_path):
    run = record_ranks(tmp_path, SKIPPED_STEP, options=["--kill-on-hang"])
    assert run.result.returncode != 0
    run.assert_blames("rank-divergence", "backward-skipped")


def test_kill_on_hang_ends_ranks_that_outlive_their_launcher(tmp_path):
    stubborn = (
        "import signal\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\nopen(f'pid-{rank}', 'w').write(str(os.getpid()))"
    )
    (tmp_path / "train.py").write_text(program(stubborn, SKIPPED_STEP))
    ended = gradblame("run", "--kill-on-hang", "--", *launcher(2, cold=True), folder=tmp_path)
    assert "error[rank-divergence]" in ended.stderr
    assert ended.stderr.count("Shown above") == 1
    assert [os.path.exists("/proc/" + path.read_text()) for path in tmp_path.glob("pid-*")] == [False, False]


def test_slow_rank_is_shown_but_not_blamed(tmp_path):
    # It reads its own trace first, as a tracker that takes a snapshot of the folder does.
    waiting = """while rank == 1 and step == 2 and not os.path.exists('go'):
        [path.read_bytes() for path in __import__('pathlib').Path().rglob('*.gbt')]
        time.sleep(0.1)"""
    job = start_job(tmp_path, TRAINING.format(waiting), "--kill-on-hang", "--silence", "4")
    try:
        shown = read_until(job.stderr, "may only be slow")
    finally:
        (tmp_path / "go").touch()
    ended = finish(job)
    assert ended.returncode == 0
    assert "error[" not in shown + ended.stderr
    assert report(tmp_path)["findings"] == []


@pytest.mark.parametrize(
    ("cause", "death"),
    [
        ("killed", "os.kill(os.getpid(), signal.SIGKILL)"),
        ("out-of-memory", "torch.empty(1 << 50)"),
        ("exception", "{}['label']"),
    ],
    ids=["killed", "out-of-memory", "exception"],
)
def test_lost_rank_is_named(tmp_path, cause, death):
    run = record_ranks(tmp_path, TRAINING.format(f"if rank == 1 and step == 2:\n        {death}"), ranks=3)
    (finding,) = run.problems()
    assert (finding["kind"], finding["cause"]["kind"], finding["cause"]["ranks"]) == ("rank-lost", cause, [1])


def run_one_per_rank(folder, outputs, **settings):
    """One `gradblame run` for each task, as under srun. An output of None runs that rank without it."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": len(outputs), **settings}
    tasks = [
        start([GRADBLAME, "run", "-o", output, "--"] * bool(output) + launcher(1), folder, shared | {"RANK": rank})
        for rank, output in enumerate(outputs)
    ]
    return [finish(task) for task in tasks]


UNEVEN = TRAINING.format("if rank == 1 and step == 2:  # CAUSE\n        break").replace("dist.barrier()", "")


def test_local_folders_are_read_together(tmp_path):
    (tmp_path / "train.py").write_text(program(UNEVEN))
    run_one_per_rank(tmp_path, ["node0", "node1"])
    assert_blames_marked_line(tmp_path, report(tmp_path, "node0", "node1"))
    assert "missing-rank" in [gap["kind"] for gap in report(tmp_path, "node0")["not_judged"]]


def test_requeued_job_keeps_its_attempts_apart(tmp_path):
    port = free_port()
    for attempt, source in enumerate([UNEVEN, TRAINING.format("")]):
        (tmp_path / "train.py").write_text(program(source))
        run_one_per_rank(tmp_path, ["shared"] * 2, SLURM_JOB_ID=7, SLURM_RESTART_COUNT=attempt, MASTER_PORT=port)
    latest, first = report(tmp_path, "shared"), report(tmp_path, "shared", "--job", "1")
    assert ([rank["backwards"] for rank in latest["ranks"]], latest["findings"]) == ([4, 4], [])
    assert [finding["kind"] for finding in first["findings"]] == ["rank-divergence"]


def test_rank_without_a_trace_is_not_taken_from_an_earlier_job(tmp_path):
    port = free_port()
    (tmp_path / "train.py").write_text(program(TRAINING.format("")))
    run_one_per_rank(tmp_path, ["shared", "shared"], MASTER_PORT=port)
    run_one_per_rank(tmp_path, ["shared", None], MASTER_PORT=port)
    found = report(tmp_path, "shared")
    assert [rank["rank"] for rank in found["ranks"]] == [0]
    assert "missing-rank" in [gap["kind"] for gap in found["not_judged"]]


def test_one_job_is_not_split_by_its_nodes_counts_nor_joined_with_another_on_its_port(tmp_path):
    (tmp_path / "train.py").write_text(program("DDP(nn.Linear(int(sys.argv[1]), 1))"))
    shared = {"MASTER_PORT": free_port(), "WORLD_SIZE": 2}

    def task(rank, address, width, gate="."):
        own = {"RANK": rank, "MASTER_ADDR": address, "TORCHELASTIC_RESTART_COUNT": rank, "SLURM_STEP_ID": rank}
        waiting = f'echo; until [ -e {gate} ]; do sleep 0.1; done; exec "$@"'
        command = [GRADBLAME, "run", "--", "sh", "-c", waiting, "-", *launcher(1, "train.py", width)]
        started = start(command, tmp_path, shared | own)
        started.stdout.readline()  # It has its run folder.
        return started

    tasks = [task(rank, *job) for rank in (0, 1) for job in (("127.0.0.1", 2), ("127.0.0.2", 8, "second"))]
    assert [finish(each).returncode for each in tasks[::2]] == [0, 0]
    (tmp_path / "second").touch()
    assert [finish(each).returncode for each in tasks[1::2]] == [0, 0]
    for run in "1234":
        found = report(tmp_path, "--job", run)
        assert (len(found["ranks"]), found["findings"]) == (2, [])


def torchrun(*options):
    return [GRADBLAME, "run", "--", PYTHON, "-m", "torch.distributed.run", *options, "train.py"]


def test_two_torchrun_nodes_share_a_folder(tmp_path):
    (tmp_path / "train.py").write_text(program(UNEVEN))
    meeting = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    nodes = [start(torchrun(*meeting, "--node-rank", node), tmp_path) for node in range(2)]
    assert any("error[rank-divergence]" in ended.stderr for ended in [finish(node) for node in nodes])
    assert_blames_marked_line(tmp_path, report(tmp_path))


@pytest.mark.slow
def test_elastic_restart_is_a_job_of_its_own(tmp_path):
    crash = "assert (rank, step, os.environ['TORCHELASTIC_RESTART_COUNT']) != (1, 2, '0')"
    (tmp_path / "train.py").write_text(program(TRAINING.format(crash)))
    command = torchrun("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, "--max-restarts", 1)
    ended = execute(command, tmp_path, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1})
    assert ended.returncode == 0
    assert "error[rank-lost]" in ended.stderr
    assert [rank["backwards"] for rank in report(tmp_path)["ranks"]] == [4, 4]
    assert len([name for name in os.listdir(tmp_path / "gradblame-out/run-1") if name.endswith(".gbt")]) == 4
