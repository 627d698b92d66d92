"""Recording changes nothing that the job can notice, and ends it only for what was seen."""

import pytest
from checking import run_python
from distributed import program
from harness import GRADBLAME, execute, finish, launcher, record, start
from sharding import WAYS, ranks_for

LOOP = """
import torch
net = torch.nn.ModuleDict({"body": torch.nn.Linear(4, 4), "aux": torch.nn.Linear(4, 1)})
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
def step(loss_of=lambda hidden: net["aux"](hidden).sum()):
    optimizer.zero_grad()
    loss_of(net["body"](torch.randn(2, 4)).tanh()).backward()
    optimizer.step()
"""


@pytest.mark.core
@pytest.mark.parametrize("error", ["Exception", "AttributeError", "RuntimeError"])
def test_what_a_signal_handler_raises_reaches_the_program(tmp_path, error):
    source = f"""
import random, signal
class Preempted({error}): pass
def on_signal(*_):
    global arrived
    arrived = True
    raise Preempted
signal.signal(signal.SIGALRM, on_signal)
def train():  # In Python 3.13 a loop's last jump can lie outside the try around it.
    while not arrived:
        step()
step()
chance, lost = random.Random(0), 0
for _ in range(150):
    arrived = False
    torch.set_grad_enabled(True)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001 + chance.random() / 1000)
        train()
        lost += 1
    except Preempted:
        pass
print(lost)
"""
    run = record(tmp_path, LOOP + source)
    # Torch's own hasattr() swallows some of these.
    assert error == "AttributeError" or run.result.stdout == "0\n", run.result.stderr
    assert "unobserved" not in [gap["kind"] for gap in run.report()["not_judged"]]


@pytest.mark.parametrize(
    "table",
    [
        "torch.from_file('table', shared=True, size=size)",
        "torch.from_file('table', shared=False, size=size).float().contiguous()",
        "torch.empty(0).set_(torch.UntypedStorage.from_file('table', True, 4 * size)).unsqueeze_(0).squeeze_(0)",
    ],
)
def test_a_mapped_file_is_not_paged_in(tmp_path, table):
    source = f"""
import resource
step()
size = 1 << 28
with open("table", "wb") as file:
    file.truncate(4 * size)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
table = {table}.reshape(-1, 4)
step(lambda hidden: net["aux"](hidden + table[7]).sum())
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
"""
    run = record(tmp_path, LOOP + source)
    (tmp_path / "table").unlink()
    run.assert_healthy()
    assert int(run.result.stdout) < 100


WARM_UPS = {
    "not called": "hidden.sum()",
    "only logged": '(net["aux"](hidden).detach(), hidden.sum())[1]',
}


@pytest.mark.parametrize("warm_up", WARM_UPS)
def test_stop_on_finding_spares_a_job_that_warms_up(tmp_path, warm_up):
    source = f"""
import time
while "found so far" not in open("told").read():
    step(lambda hidden: {WARM_UPS[warm_up]})
    time.sleep(0.02)
time.sleep(3)
for _ in range(30):
    step()
print("finished")
"""
    (tmp_path / "train.py").write_text(LOOP + source)
    command = [GRADBLAME, "run", "--stop-on-finding", "--", *launcher(1)]
    with (tmp_path / "told").open("w") as told:
        ended = finish(start(command, tmp_path, stderr=told))
    assert (ended.returncode, ended.stdout) == (0, "finished\n"), (tmp_path / "told").read_text()


@pytest.mark.core
def test_wrapped_functions_keep_their_signatures(tmp_path):
    source = """
    import inspect, torch, torch.distributed.fsdp, torch.utils.checkpoint
    from torch import nn, optim
    owners = [nn.Module, nn.parallel.DistributedDataParallel, optim.Optimizer, optim.lr_scheduler.LRScheduler]
    owners += [torch.amp.GradScaler, torch.autograd, torch.distributed, torch.distributed.fsdp.FullyShardedDataParallel]
    for owner in owners:
        for name, member in sorted(vars(owner).items()):
            if inspect.isfunction(member):
                described = inspect.getfullargspec(member)
                print(name, described.args, described.kwonlyargs, [*inspect.signature(member).parameters])
    """
    recorded = record(tmp_path, source).result.stdout
    assert "__init__ ['self', 'params', 'defaults']" in recorded
    assert recorded == execute(launcher(1), tmp_path).stdout


WINDOW = """
import gradblame
net = mlp()
model = {wrap}
optimizer = sgd(model)
def train(forward, steps):
    for _ in range(steps):
        forward(batch()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
train(model, 2)
pending = model(batch()).sum()
with gradblame.record("out") as run:
    pending.backward()
    optimizer.step()
    optimizer.zero_grad()
    train({forward}, 4)
if rank == 0:
    print([finding.kind for finding in run.findings if finding.severity != "note"])
"""


@pytest.mark.parametrize(
    ("way", "forward", "found"),
    [("ddp", "model", []), ("ddp", "net", ["unsynced-gradients"]), ("fsdp1", "model", []), ("fsdp2", "model", [])],
)
def test_a_wrapper_that_is_older_than_the_recording_is_found(tmp_path, way, forward, found):
    window = WINDOW.format(wrap="DDP(net)" if way == "ddp" else "shard(net, net[0])", forward=forward)
    ended = run_python(tmp_path, program(WAYS.get(way, ""), window), ranks=2 if way == "ddp" else ranks_for(way))
    assert ended.stdout == f"{found}\n", ended.stderr


def test_an_import_hook_that_asks_every_other_finder_still_works(tmp_path):
    source = """
    import sys
    class Delegating:
        def find_spec(self, name, path=None, target=None):
            others = [finder for finder in sys.meta_path if finder is not self]
            return next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
    sys.meta_path.insert(1, Delegating())
    import torch
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    """
    record(tmp_path, source, cold=True).assert_healthy()
