"""Whatever happens to the recorder, training goes on as it would have; whatever ends training, the trace opens."""

import random
import signal
import struct
import textwrap

import pytest
from harness import GRADBLAME, Recorded, blamed_line, execute, finish, gradblame, launcher, marked_lines, record, start

pytestmark = pytest.mark.core

MODEL = """\
import hashlib, os, sys, threading, weakref
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout(), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
digest = hashlib.sha256()

def train_step(inputs=None):
    loss = model(torch.randn(5, 4) if inputs is None else inputs).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    digest.update(loss.item().hex().encode())

def irregular_work(rounds):
    for picks in torch.randint(50, (rounds, 400), generator=torch.Generator().manual_seed(1)).tolist():
        kept = [torch.ones(1) for _ in range(50)]
        torch.stack([kept[pick] for pick in picks])

"""
DIGEST = (
    "\nprint(digest.hexdigest(), hashlib.sha256(repr([p.tolist() for p in model.parameters()]).encode()).hexdigest())\n"
)
# Work that never repeats fills the trace fast.
LONG_RUN = "for step in range(6):\n    train_step()\n    irregular_work({})\n"


def program(body):
    return MODEL + textwrap.dedent(body) + DIGEST


def assert_same_as_plain(run):
    assert run.result.returncode == 0, run.result.stderr
    plain = execute(launcher(1), run.folder)
    assert plain.stdout
    assert run.result.stdout == plain.stdout


def assert_evidence_ends_early(run):
    assert run.result.stderr.count("recording stopped") == 1, run.result.stderr
    assert "no problems" not in run.result.stderr
    assert_same_as_plain(run)


def test_losses_and_weights_are_bit_identical(tmp_path):
    run = record(tmp_path, program("for step in range(20):\n    train_step()"))
    assert_same_as_plain(run)
    assert run.report()["ranks"][0]["steps"] == 20


@pytest.mark.parametrize("unmapped", ["0", "1"])
@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGABRT, signal.SIGSEGV, signal.SIGINT], ids=str)
def test_trace_holds_every_finished_step(tmp_path, death, unmapped):
    source = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        train_step()
        delay = {random.Random(f"{death}{unmapped}").uniform(0, 0.5)}
        threading.Timer(delay, os.kill, [os.getpid(), {int(death)}]).start()
        while True:
            os.write(1, b".")
            train_step()
    """
    run = record(tmp_path, program(source), env={"GRADBLAME_NO_MMAP": unmapped})
    assert run.result.returncode == -death
    found = run.report()
    assert found["ranks"][0]["steps"] - len(run.result.stdout) in (0, 1)
    assert found["findings"] == []


def test_file_size_limit_stops_only_the_recording(tmp_path):
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))\n"
    run = record(tmp_path, program(limit + LONG_RUN.format(60)))
    assert_evidence_ends_early(run)
    assert [gap["kind"] for gap in run.report()["not_judged"]] == ["cut-short"]


def test_full_disk_stops_only_the_recording(tmp_path):
    (tmp_path / "small").mkdir()
    mount = "mount -t tmpfs -o size=200k tmpfs small"
    if execute(["sh", "-c", f"unshare -rm {mount}"], tmp_path).returncode != 0:
        pytest.skip("this user cannot make a mount namespace")
    source = program(LONG_RUN.format(60))
    (tmp_path / "train.py").write_text(source)
    command = [GRADBLAME, "run", "-o", "small", "--", *launcher(1, cold=True)]
    run = Recorded(
        tmp_path, source, execute(["unshare", "-rm", "sh", "-c", f'{mount} && "$@"', "-", *command], tmp_path)
    )
    assert_evidence_ends_early(run)
    assert "where its evidence ends" in " ".join(run.result.stderr.split())


def test_deleted_folder_stops_only_the_recording(tmp_path):
    deletion = "import shutil\nshutil.rmtree('gradblame-out', ignore_errors=True)\n"
    assert_evidence_ends_early(record(tmp_path, program(deletion + LONG_RUN.format(60))))


def test_late_fault_is_blamed_after_the_cap_dropped_old_steps(tmp_path):
    source = """
        for step in range(40):
            train_step()
            irregular_work(80)
        hidden = model(torch.randn(5, 4)).exp()
        hidden += 1  # CAUSE
        hidden.sum().backward()
    """
    run = record(tmp_path, program(source), options=["--max-size", "2MB"])
    assert run.assert_blames("inplace-modification", "inplace-op")["step"] == 41
    assert (tmp_path / "gradblame-out/run-1/process-1.gbt").stat().st_size <= 2 << 20
    assert "recording stopped" not in run.result.stderr


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_are_no_ranks(tmp_path, method):
    source = f"""
        if __name__ == "__main__":
            rows = torch.randn(12, 4)
            for inputs in torch.utils.data.DataLoader(rows, 4, num_workers=1, multiprocessing_context="{method}"):
                train_step(inputs)
    """
    run = record(tmp_path, program(source))
    run.assert_healthy()
    assert [rank["backwards"] for rank in run.report()["ranks"]] == [3]


def test_threads_that_train_at_once_are_told_apart(tmp_path):
    source = """
        def train(broken):
            first, second = nn.Linear(4, 4), nn.Linear(4, 1)
            own = torch.optim.SGD([*first.parameters(), *second.parameters()])
            for step in range(100):
                hidden = first(torch.ones(64, 4))
                second(hidden.detach() if broken else hidden).sum().backward()  # CAUSE
                own.step()
                own.zero_grad()

        sys.setswitchinterval(1e-5)
        del model, optimizer
        threads = [threading.Thread(target=train, args=[index == 2]) for index in range(4)]
        for action in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                action(thread)
        model = nn.Identity()
    """
    run = record(tmp_path, program(source))
    assert len(run.assert_blames("unused-parameter", "detach")["parameters"]) == 2
    assert run.report()["ranks"][0]["backwards"] == 400


def test_profiler_sees_what_it_would_have(tmp_path):
    source = """
        with torch.profiler.profile(record_shapes=True) as profile:
            train_step()
        train_step()
        print(sorted((event.key, event.count) for event in profile.key_averages()))
    """
    run = record(tmp_path, program(source))
    assert_same_as_plain(run)
    assert (run.report()["findings"], run.report()["ranks"][0]["backwards"]) == ([], 2)


def test_no_tensor_lives_longer(tmp_path):
    source = """
        import gc
        from torch.multiprocessing.reductions import StorageWeakRef
        gc.disable()
        train_step()
        hidden = model(torch.randn(5, 4)).add_(1)
        hidden.sum().backward()
        tensors = [hidden, model[0].weight, model[0].weight.grad]
        objects = [weakref.ref(each) for each in (*tensors, model, optimizer)]
        memory = [StorageWeakRef(each.untyped_storage()) for each in tensors]
        del hidden, tensors, optimizer
        model = nn.Identity()
        gc.collect()
        print([each() is None for each in objects], [each.expired() for each in memory])
    """
    run = record(tmp_path, program(source))
    assert_same_as_plain(run)
    assert "[True, True, True]" in run.result.stdout


def test_warnings_point_where_they_would_have(tmp_path):
    source = """
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.optim.SGD([model[0].weight] * 2)
        train_step()
        print([(os.path.basename(each.filename), each.lineno) for each in caught])
    """
    assert_same_as_plain(record(tmp_path, program(source)))


def test_trace_holds_no_values_and_no_environment(tmp_path):
    source = "model[0].weight.data.fill_(1234 + 5678 / 7)\ntrain_step(torch.full((5, 4), 1234 + 5678 / 7))"
    record(tmp_path, program(source), env={"API_TOKEN": "hunter-" + "two"}, options=["--no-source"]).assert_healthy()
    stored = (tmp_path / "gradblame-out/run-1/process-1.gbt").read_bytes()
    value = 1234 + 5678 / 7
    for secret in (b"hunter-two", b"API_TOKEN", b"fill_(1234", struct.pack("f", value), struct.pack("d", value)):
        assert secret not in stored


def test_report_never_reads_the_files_that_a_trace_names(tmp_path):
    source = "model(torch.randn(5, 4)).exp().add_(1).sum().backward()"
    record(tmp_path, program(source), options=["--no-source"])
    (tmp_path / "train.py").write_text("private text\n" * 100)
    for shape in ("text", "json", "html"):
        shown = gradblame("report", "--format", shape, folder=tmp_path).stdout
        assert "train.py" in shown
        assert "private text" not in shown


DAMAGE = {
    "empty": (lambda stored: b"", "too short"),
    "foreign": (lambda stored: b"PK" + stored[2:], "not a gradblame trace"),
    "newer": (lambda stored: stored[:8] + b"\x63" + stored[9:], "upgrade gradblame"),
    "truncated": (lambda stored: stored[:-2000], "damaged"),
    "in the tail": (lambda stored: stored[:260] + bytes([stored[260] ^ 1]) + stored[261:], "checksum"),
    "flipped": (lambda stored: stored[:-2000] + bytes([stored[-2000] ^ 1]) + stored[-1999:], "checksum"),
}


def test_damaged_trace_is_never_called_clean(tmp_path):
    record(tmp_path, program(LONG_RUN.format(60))).assert_healthy()
    path = tmp_path / "gradblame-out/run-1/process-1.gbt"
    stored = path.read_bytes()
    for damage, message in DAMAGE.values():
        path.write_bytes(damage(stored))
        shown = finish(start([GRADBLAME, "report"], tmp_path))
        assert message in " ".join((shown.stdout + shown.stderr).split())
        assert "no problems" not in shown.stdout
        assert gradblame("check", folder=tmp_path).returncode == 2


@pytest.mark.parametrize("unmapped", ["0", "1"])
def test_a_program_that_reuses_every_descriptor_keeps_its_files_and_is_still_recorded(tmp_path, unmapped):
    source = """
        train_step()
        theirs = [int(name) for name in os.listdir("/proc/self/fd") if int(name) > 2]
        os.closerange(3, 4096)
        mine = os.open("mine.txt", os.O_RDWR | os.O_CREAT)
        for number in theirs:
            os.dup2(mine, number)
    """
    closing = "for number in theirs:\n    os.write(number, b'.')\n"
    run = record(
        tmp_path, program(textwrap.dedent(source) + LONG_RUN.format(60) + closing), env={"GRADBLAME_NO_MMAP": unmapped}
    )
    run.assert_healthy()
    assert set((tmp_path / "mine.txt").read_text()) == {"."}
    assert (run.report()["ranks"][0]["steps"], run.report()["not_judged"]) == (7, [])


def test_the_recorders_last_words_do_not_go_into_a_file_that_took_standard_errors_place(tmp_path):
    source = "import shutil\nos.close(2)\nmine = open('mine.txt', 'w')\nshutil.rmtree('gradblame-out')\n"
    assert record(tmp_path, program(source + LONG_RUN.format(60))).result.returncode == 0
    assert (tmp_path / "mine.txt").read_text() == ""


def test_an_unknown_file_system_is_not_mapped_so_its_errors_raise_no_signal(tmp_path):
    (tmp_path / "other").mkdir()
    mount = "mount -t ramfs ramfs other"
    if execute(["sh", "-c", f"unshare -rm {mount}"], tmp_path).returncode != 0:
        pytest.skip("this user cannot make a mount namespace")
    # A store into a mapping of a truncated file is a SIGBUS, as one is after a server's error.
    (tmp_path / "train.py").write_text(program("os.truncate('other/run-1/process-1.gbt', 0)\ntrain_step()"))
    command = [GRADBLAME, "run", "-o", "other", "--", *launcher(1, cold=True)]
    result = execute(["unshare", "-rm", "sh", "-c", f'{mount} && "$@"', "-", *command], tmp_path)
    assert result.returncode == 0 and result.stdout, result.stderr


def test_work_that_builds_containers_between_steps_does_not_crowd_out_a_late_fault(tmp_path):
    source = """
        for step in range(60):
            with torch.no_grad():
                for _ in range(20):
                    model[:2](torch.randn(5, 4))
                irregular_work(80)
            hidden = model[:4](torch.randn(5, 4))
            model[4](hidden.detach() if step >= 56 else hidden).sum().backward()  # CAUSE
            optimizer.step()
            optimizer.zero_grad()
    """
    run = record(tmp_path, program(source), options=["--max-size", "1MB"])
    found = run.report()
    assert [{blamed_line(each["cause"])} for each in found["findings"]] == [marked_lines(run.source, "CAUSE")]
    assert [gap["kind"] for gap in found["not_judged"]] == ["dropped"]


def test_deep_nesting_keeps_its_names_and_a_small_page(tmp_path):
    source = """
        class Nest(nn.Module):
            def __init__(self, depth):
                super().__init__()
                self.own, self.inner = nn.Linear(2, 2), Nest(depth - 1) if depth else None

            def forward(self, x):
                return self.inner(self.own(x)) if self.inner else self.own(x).detach()  # CAUSE

        sys.setrecursionlimit(10_000)
        model = nn.Sequential(nn.Identity(), nn.Identity(), Nest(250), nn.Linear(2, 1))
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    """
    names = record(tmp_path, program(source)).assert_blames("unused-parameter", "detach")["parameters"]
    assert set(names) == {f"2.{'inner.' * depth}own.{name}" for depth in range(251) for name in ("weight", "bias")}
    assert (tmp_path / "gradblame-out/report.html").stat().st_size < 1_000_000


@pytest.mark.slow
def test_the_heap_does_not_grow_with_the_steps(tmp_path):
    source = """
        import resource
        layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
        model = nn.TransformerEncoder(layer, 4)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(200):
            train_step(torch.randn(2, 128, 256))
            if step in (40, 199):
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
        sys.exit()
    """
    early, last = map(int, record(tmp_path, program(source), cold=True).result.stdout.split())
    assert last - early <= 30
    assert last - int(execute(launcher(1, cold=True), tmp_path).stdout.split()[-1]) <= 60
