"""Programs that print each step's true numbers, and programs with and without a spike."""

import csv
import json

import pytest
from harness import gradblame

PRELUDE = """\
import json, os, sys, time
import torch, torch.distributed as dist, torch.distributed.fsdp
from torch import nn
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = torch.empty(0).device
if world > 1:
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(net.parameters(), lr=0.001)
truths = []

def batch(step, part=0):
    generator = torch.Generator().manual_seed(1000 * step + 10 * part + rank)
    return torch.randn(16, 8, generator=generator, device="cpu").to(device)

def loss_of(model, x):
    return (model(x) - 1 - x[:, :1]).square().mean()  # CALL

def norm():
    gradients = [each.grad for each in net.parameters()]
    return torch.cat([getattr(each, "full_tensor", lambda: each)().flatten() for each in gradients]).norm()

def tell(loss, before, after=None, rate=0.001):
    truths.append([loss.detach().clone(), before, before if after is None else after, rate])
"""
ENDING = """
if rank == 0:
    print(json.dumps([[float(number) for number in row] for row in truths]))
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.3)
"""
MEAN = "loss = loss.detach() / world; dist.all_reduce(loss)"

# Each has its ranks. The first takes its norm from a twin, so that only the optimizer fetches a gradient.
NUMBERS = {
    "untouched": (1, """
import copy
for step in range(6):
    twin = copy.deepcopy(net)
    true = torch.cat([each.flatten() for each in torch.autograd.grad(loss_of(twin, batch(step)), [*twin.parameters()])])
    (loss := loss_of(net, batch(step))).backward()
    optimizer.step()
    optimizer.zero_grad()
    tell(loss, true.norm())
"""),
    "accumulated_clipped_and_scheduled": (1, """
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
for step in range(40):
    losses = [loss_of(net, batch(step, part)) / 3 for part in range(3)]
    for loss in losses:
        loss.backward()
    before = nn.utils.clip_grad_norm_(net.parameters(), 0.5)
    tell(sum(losses), before, before.clamp(max=0.5), 0.001 * 0.9**step)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad(set_to_none=step % 2 == 0)
"""),
    "clipped_by_value": (1, """
for step in range(6):
    (loss := loss_of(net, batch(step))).backward()
    before = norm()
    nn.utils.clip_grad_value_(net.parameters(), 0.05)
    tell(loss, before, norm())
    optimizer.step()
    optimizer.zero_grad()
"""),
    "clipped_by_largest_entry": (1, """
for step in range(6):
    (loss := loss_of(net, batch(step))).backward()
    before = norm()
    nn.utils.clip_grad_norm_(net.parameters(), 0.05, norm_type="inf")
    tell(loss, before, norm())
    optimizer.step()
    optimizer.zero_grad()
"""),
    "scaled": (1, """
scaler = torch.amp.GradScaler("cpu", growth_interval=2)
for step in range(6):
    scaler.scale(loss := loss_of(net, batch(step))).backward()
    tell(loss, norm() / scaler.get_scale())
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""),
    "scaled_and_fused": (1, """
optimizer = torch.optim.Adam(net.parameters(), lr=torch.tensor(0.001), fused=True)
scaler = torch.amp.GradScaler("cpu")
for step in range(6):
    scaler.scale(loss := loss_of(net, batch(step))).backward()
    tell(loss, norm() / scaler.get_scale())
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""),
    "closure": (1, """
def closure():
    optimizer.zero_grad()
    (loss := loss_of(net, batch(step))).backward()
    before = nn.utils.clip_grad_norm_(net.parameters(), 0.5)
    tell(loss, before, before.clamp(max=0.5))
for step in range(6):
    optimizer.step(closure)
"""),
    "ddp": (2, f"""
model = nn.parallel.DistributedDataParallel(net)
for step in range(6):
    (loss := loss_of(model, batch(step))).backward()
    before = norm()
    optimizer.step()
    optimizer.zero_grad()
    {MEAN}
    tell(loss, before)
"""),
    "averaged_by_hand": (2, f"""
for step in range(6):
    (loss := loss_of(net, batch(step))).backward()
    for each in net.parameters():
        dist.all_reduce(each.grad.div_(world))
    before = norm()
    optimizer.step()
    optimizer.zero_grad()
    {MEAN}
    tell(loss, before)
"""),
    "fsdp2": (2, f"""
dist.fsdp.fully_shard(net, mesh=dist.device_mesh.init_device_mesh(device.type, (world,)))
optimizer = torch.optim.Adam(net.parameters(), lr=0.001)
for step in range(6):
    (loss := loss_of(net, batch(step))).backward()
    before = norm()
    if step > 2:
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
    after = norm()
    optimizer.step()
    optimizer.zero_grad()
    {MEAN}
    tell(loss, before, after)
"""),
}  # fmt: skip
COLUMNS = ("loss", "gradient_norm", "clipped_gradient_norm", "learning_rate")


def rows_of(folder, *options):
    return list(csv.DictReader(gradblame("report", "--format", "csv", *options, folder=folder).stdout.splitlines()))


def check_numbers(record, folder, name, options=()):
    ranks, body = NUMBERS[name]
    run = record(folder, PRELUDE + body + ENDING, ranks=ranks, options=options)
    assert run.result.returncode == 0, run.result.stderr
    truths, rows = json.loads(run.result.stdout.splitlines()[-1]), rows_of(folder)  # Gloo may print too.
    assert [int(row["step"]) for row in rows] == list(range(1, len(truths) + 1))
    for row, truth in zip(rows, truths):
        assert [float(row[column]) for column in COLUMNS] == pytest.approx(truth, rel=1e-4), row


SPIKY = (
    PRELUDE
    + """
way = {name: eval(value or "True") for name, _, value in (word.partition("=") for word in sys.argv[1:])}.get
model = nn.parallel.DistributedDataParallel(net) if world > 1 else net
if way("count"):
    loss_of(net, batch(0)).mul(0).backward()
    saved = optimizer.state_dict()
    zeros = lambda each: {"step": torch.tensor(way("count")), "exp_avg": 0 * each.data, "exp_avg_sq": 0 * each.data}
    optimizer.load_state_dict(saved | {"state": dict(enumerate(map(zeros, net.parameters())))})
def steepen(module, inputs, output):
    if factor > 1 and way("inside"):
        return factor * output - (factor - 1) * output.detach()
net[2].register_forward_hook(steepen)
for step in range(1, way("steps", 60) + 1):
    for part in range(1, way("parts", 1) + 1):
        is_hit = step in way("at", ()) and (rank, part) == (world - 1, way("part", 1))
        factor = way("factor", 300) if is_hit else 1
        x = batch(step, part)[: way("samples", 16)]
        loss = loss_of(model, x) * (1 if way("inside") else factor) * eval(way("weight", "1"))
        (loss / way("parts", 1)).backward()
    if way("penalty") and step % 16 == 0:
        (100 * loss_of(model, x)).backward()
    if way("clip"):
        nn.utils.clip_grad_norm_(net.parameters(), way("clip"))
    optimizer.step()
    optimizer.zero_grad()
"""
    + ENDING
)

# The settings, the step of the note, and words of it.
SPIKES = {
    "unclipped": ("at=[37]", 37, "Nothing clipped it. It begins at the loss"),
    "held": ("at=[37] clip=1", 37, "Clipping held it to 1.0."),
    "let_through": ("at=[37] clip=1e6", 37, "Clipping let it through."),
    "inside": ("at=[37] inside", 37, "it begins in the Linear `2`"),
    "micro_batch": ("at=[37] parts=4 part=3", 37, "from micro-batch 3 of 4."),
    "rank": ("ranks=2 at=[21] parts=2 part=2", 21, "from micro-batch 2 of 2 on rank 1."),
    "early": ("at=[4]", 4, ""),
    "last": ("at=[60]", 60, ""),
    "late": ("at=[1234] steps=1300", 1234, ""),
    "three_steps_long": ("at=[30,31,32] weight='1+(step==31)'", 31, ""),
    "many": ("at=range(10,60,10) weight='1+2*(step==30)'", 30, "largest of 5 spikes, at steps 10, 20, 30, 40 and 50"),
    "light": ("--light at=[150] steps=200 clip=1", 150, "Clipping held it"),
    "resumed": ("at=[37] count=500.", 537, ""),
    "in_a_later_stage": ("at=[70] steps=90 weight='1+99*(step>30)'", 70, ""),
}
CALM = {
    "single_samples": "samples=1 steps=2000",
    "wild_but_steady": "weight='torch.randn(()).mul(1.5).exp()' steps=2000",
    "warm_up": "weight='min(1,step/20)**4'",
    "steep_start": "weight='1+1000/step**3'",
    "new_stage": "weight='1+99*(step>30)'",
    "new_stage_near_the_end": "weight='1+99*(step>57)'",
    "new_stage_that_settles": "weight='1+99*(step>30)*0.8**max(step-31,0)'",
    "periodic_penalty": "penalty",
    "small": "at=[37] factor=4",
}


def split_settings(text):
    """Gives the program's arguments, and the keywords of `record`: `ranks=N` and options may stand among them."""
    options = [word for word in text.split() if word.startswith("--")]
    settings = [word for word in text.split() if word not in options]
    ranks = next((int(word.removeprefix("ranks=")) for word in settings if word.startswith("ranks=")), 1)
    return settings, {"ranks": ranks, "options": options}


def spikes_of(record, folder, text):
    settings, keywords = split_settings(text)
    run = record(folder, SPIKY, *settings, **keywords)
    assert run.result.returncode == 0, run.result.stderr
    return [each for each in run.report()["findings"] if each["kind"] == "gradient-spike"]


def check_spike(record, folder, name):
    settings, step, words = SPIKES[name]
    [note] = spikes_of(record, folder, settings)
    assert (note["severity"], note["step"]) == ("note", step)
    assert words in note["context"]
    assert max(rows_of(folder), key=lambda row: float(row["gradient_norm"]))["step"] == str(step)
    return note
