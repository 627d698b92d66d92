"""One small language model that can be trained in many ways, and what `diff --values` must say of two of them."""

import json

import pytest
from harness import blamed_line, gradblame, marked_lines
from sharding import ranks_for
from step_numbers import split_settings

PROGRAM = """\
import os, sys, time
import torch, torch.distributed as dist, torch.distributed.fsdp, torch.nn.functional as F
from torch import nn
way = {name: eval(value or "True") for name, _, value in (word.partition("=") for word in sys.argv[1:])}.get
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = torch.empty(0).device

class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return gradient * way("slope", 3) * context.saved_tensors[0] ** 2

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 32), nn.LayerNorm(32)
        self.query, self.key, self.value = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.add_module(way("name", "up"), nn.Linear(32, 64))
        self.head = nn.Linear(64, 50)
        if way("gain"):
            self.gain = nn.Parameter(torch.ones(32))  # GAIN

    def attend(self, q, k, v):
        if way("sdpa"):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        mask = torch.ones(8, 8, dtype=torch.bool, device=q.device).triu(way("peek", 0) + 1)  # MASK
        scores = (q @ k.transpose(1, 2) / 32**0.5).masked_fill(mask, float("-inf"))  # SCORES
        return scores.softmax(-1) @ v

    def forward(self, tokens):
        x = self.embed(tokens)  # INPUT
        if way("gain"):
            x = x * self.gain
        if way("extra"):
            x = x + 0.1  # EXTRA
        h = self.norm(x)
        x = x + self.attend(self.query(h), self.key(h), self.value(h))
        x = F.dropout(x, way("dropout", 0.0), self.training)  # DROPOUT
        x = getattr(self, way("name", "up"))(x)
        x = F.relu(x) if way("relu") else F.gelu(x, approximate=way("gelu", "none"))  # ACTIVATION
        cube = Cube.apply(x) if way("slope") else x**3  # CUBE
        return self.head(x + 0.1 * (cube.detach() if way("cut") else cube))  # CUT

def batch(step):
    step += 100 * (step >= way("other_data", 1000))
    tokens = torch.randint(1, 50, (16, 9), generator=torch.Generator().manual_seed(step), device="cpu")
    labels = tokens[:, :-1] if way("unshifted") else tokens[:, 1:]
    if way("padded"):
        labels = labels.masked_fill(torch.arange(8, device="cpu") > torch.arange(16, device="cpu")[:, None] // 2, -100)
    order = slice(None) if not way("reversed") else list(range(15, -1, -1))
    return tokens[order, :-1].to(device), labels[order].to(device)

torch.manual_seed(0)
net = model = Net()
if way("other_head"):
    nn.init.normal_(net.head.weight, std=0.1)
if way("frozen"):
    net.embed.requires_grad_(False)
    net.embed.weight.mul_(way("frozen"))
torch.manual_seed(way("seed", 0))
if world > 1:
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    if way("fsdp") == 1:
        model = dist.fsdp.FullyShardedDataParallel(net, device_id=device, use_orig_params=way("views", True))
    elif way("fsdp"):
        dist.fsdp.fully_shard(net, mesh=dist.device_mesh.init_device_mesh(device.type, (world,)))
    elif not way("by_hand"):
        model = nn.parallel.DistributedDataParallel(net)
if way("compiled"):
    model = torch.compile(model, backend="aot_eager")
kind = getattr(torch.optim, way("optimizer", "AdamW"))
groups = [{"params": [each], "lr": way("first_rate")} if way("first_rate") and not index else {"params": [each]}
          for index, each in enumerate(model.parameters())]
held = groups if way("first_rate") else model.parameters()
optimizer = kind(held, lr=way("rate", 0.003), **way("settings", {}))  # OPTIMIZER
factor = lambda step: 1 / (1 + step / 50) / (1 + (step >= way("halved", 1000)))
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)  # SCHEDULE
scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=bool(way("scaler")))
state = {"model": net, "optimizer": optimizer, "schedule": schedule}
if way("resumed"):
    saved = torch.load("saved.pt", weights_only=False)
    for name in state.keys() - {way("lost")}:
        state[name].load_state_dict(saved[name])
parts = way("parts", 1)
for step in range(10 if way("resumed") else 0, way("steps", 24)):
    if step == way("evaluates"):
        net.eval()
    if way("validates"):
        with torch.no_grad():
            model(batch(500)[0])
    tokens, labels = batch(step)
    count = (labels >= 0).sum()
    tokens, labels = (each.chunk(world)[0 if way("same_shard") else rank] for each in (tokens, labels))
    for x, y in zip(tokens.chunk(parts), labels.chunk(parts)):
        with torch.autocast("cpu", torch.bfloat16, enabled=bool(way("bfloat16"))):
            logits = model(x).flatten(0, 1)
        if way("means"):
            loss = F.cross_entropy(logits.float(), y.flatten()) / parts  # MEANS
        else:
            loss = F.cross_entropy(logits.float(), y.flatten(), reduction="sum") / count * world  # LOSS
        if way("factor"):
            loss = loss * way("factor")  # FACTOR
        scaler.scale(loss).backward()
        if way("nudge"):
            with torch.no_grad():
                net.head.weight.mul_(way("nudge") if x.storage_offset() == 0 else 1 / way("nudge"))  # NUDGE
    for parameter in net.parameters() if way("by_hand") else []:
        dist.all_reduce(parameter.grad)
        parameter.grad /= way("by_hand")
    if way("clip"):
        scaler.unscale_(optimizer)
        if way("fsdp") == 1:
            model.clip_grad_norm_(way("clip"))
        else:
            nn.utils.clip_grad_norm_(net.parameters(), way("clip"))
    scaler.step(optimizer)
    scaler.update()
    schedule.step()
    if not way("never_cleared"):
        optimizer.zero_grad()
    if way("clamped"):
        net.head.weight.data.clamp_(-0.05, 0.05)
    if step == 9 and way("saves"):
        torch.save({name: each.state_dict() for name, each in state.items()}, "saved.pt")
if world > 1:
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.3)
"""

# Each is "FIRST | SECOND". `ranks=N` and options of `gradblame run` may stand among a run's settings.
SAME = {
    "accumulated": "| parts=4",
    "ddp": "| ranks=2",
    "ddp_accumulated": "parts=4 clip=0.1 | ranks=2 parts=2 clip=0.1",
    "fsdp1": "clip=0.1 | ranks=2 fsdp=1 clip=0.1",
    "fsdp1_flat": "| ranks=2 fsdp=1 views=False",
    "fsdp2": "clip=0.1 | ranks=2 fsdp=2 parts=2 clip=0.1",
    "averaged_by_hand": "| ranks=2 by_hand=2",
    "uneven_lengths": "padded | padded parts=4",
    "fused_attention": "| sdpa",
    "fused_optimizer": "| settings=dict(fused=True)",
    "compiled": "| compiled",
    "scaler": "clip=0.1 | scaler clip=0.1",
    "bfloat16": "bfloat16 | bfloat16 parts=2 sdpa",
    "mixed_against_full": "| bfloat16",
    "renamed": "| name='wide'",
    "other_order": "| reversed",
    "validation": "| validates",
    "same_dropout": "dropout=0.1 | dropout=0.1 sdpa",
    "adam_without_decay": "settings=dict(weight_decay=0) | optimizer='Adam'",
    "resumed": "saves | resumed",
    "resumed_on_two_ranks": "saves | resumed ranks=2",
    "resumed_without_a_count": "saves optimizer='SGD' settings=dict(momentum=0.9) "
    "| resumed optimizer='SGD' settings=dict(momentum=0.9)",
    "light": "--light | --light parts=2",
    "long": "relu steps=300 rate=0.03 | relu steps=300 rate=0.03 parts=4",
}

# The runs, then the stage, the step, the cause, the mark of the line that must be named, and words of the text.
OTHER = {
    "other_head": ("| other_head", "weights", 1, "unknown", None, "in head.weight"),
    "other_frozen_weights": ("frozen=1 | frozen=2", "weights", 1, "unknown", None, "embed.weight"),
    "one_more_parameter": ("| gain", "weights", 1, "parameters", "GAIN", "only the second run has gain"),
    "clamped": ("| clamped", "weights", 2, "unknown", None, "head.weight"),
    "weights_not_loaded": ("saves | resumed lost='model'", "weights", 11, "unknown", None, "checkpoint"),
    "other_data": ("| other_data=0 parts=2", "data", 1, "unknown", "INPUT", "other data"),
    "other_data_later": ("| other_data=19 steps=40", "forward", 20, "unknown", None, "the loss is"),
    "other_data_between_sketches": ("steps=40 | other_data=19 steps=40", "data", 20, "unknown", "INPUT", "step 31"),
    "same_shard": ("| ranks=2 same_shard", "data", 1, "same-shard", "INPUT", "both ranks"),
    "unshifted_labels": ("| unshifted", "data", 1, "unknown", "LOSS", "other targets"),
    "leaking_mask": ("| peek=1", "forward", 1, "op", "SCORES", "as a mask is"),
    "leaking_mask_against_fused": ("sdpa | peek=1", "forward", 1, "op", None, "first differs"),
    "other_activation": ("sdpa | relu", "forward", 1, "op", "ACTIVATION", "`relu`"),
    "slightly_other_activation": ("| gelu='tanh'", "forward", 1, "op", "ACTIVATION", "by only 0.0"),
    "extra_op": ("| extra", "forward", 1, "op", "EXTRA", "second run"),
    "op_left_out": ("extra |", "forward", 1, "op", "EXTRA", "first run"),
    "on_two_ranks": ("ranks=2 fsdp=2 | ranks=2 relu", "forward", 1, "op", "ACTIVATION", "`relu`"),
    "in_bfloat16": ("bfloat16 | bfloat16 relu", "forward", 1, "op", "ACTIVATION", "`relu`"),
    "other_split": ("| relu parts=2", "forward", 1, "unknown", None, "the same ranks and micro-batches"),
    "compiled_forward": ("compiled | compiled relu", "forward", 1, "unknown", None, "--eager"),
    "mean_of_means": ("padded parts=4 | padded parts=4 means", "forward", 1, "op", "MEANS", "first differs"),
    "factor": ("| factor=4", "forward", 1, "op", "FACTOR", "4.0 times as long"),
    "factor_on_other_split": ("| factor=2 ranks=2", "gradients", 1, "scale", None, "2.0 times as long"),
    "factor_behind_clipping": ("clip=0.01 | clip=0.01 factor=4 parts=2", "gradients", 1, "scale", None, "before clip"),
    "small_factor": ("| factor=1.01 parts=2", "gradients", 1, "scale", None, "1.01 times"),
    "other_dropout": ("dropout=0.1 | dropout=0.1 seed=1", "forward", 1, "random", "DROPOUT", "`p` to 0"),
    "dropout_on_other_split": ("dropout=0.1 | dropout=0.1 ranks=2", "forward", 1, "random", "DROPOUT", "no seed"),
    "dropout_after_resume": ("saves dropout=0.1 | resumed dropout=0.1", "forward", 11, "random", "DROPOUT", "restore"),
    "left_in_eval_mode": ("dropout=0.2 | dropout=0.2 evaluates=4", "forward", 5, "random", "DROPOUT", "only the first"),
    "wrong_backward": ("| slope=2", "gradients", 1, "derivative", "CUBE", "gradcheck"),
    "wrong_backward_on_other_split": ("| slope=2 parts=2", "gradients", 1, "unknown", None, "angle"),
    "cut_branch": ("| cut", "gradients", 1, "derivative", "CUT", "first run"),
    "frozen": ("| frozen=1", "gradients", 1, "parameters", None, "embed.weight"),
    "never_cleared": ("| never_cleared", "gradients", 2, "after-backward", None, "clearing"),
    "other_clipping": ("clip=0.1 | clip=0.05", "gradients", 1, "after-backward", None, "after clipping"),
    "summed_by_hand": ("ranks=2 | ranks=2 by_hand=1", "gradients", 1, "after-backward", None, "2.0 times"),
    "other_rate": ("| rate=0.0031", "update", 1, "rate", "SCHEDULE", "0.0031"),
    "other_rate_later": ("| halved=19", "update", 20, "rate", "SCHEDULE", "learning rate"),
    "rate_of_one_group": ("| first_rate=0.001", "update", 1, "settings", "OPTIMIZER", "of embed.weight differ"),
    "moved_inside_step": ("parts=2 nudge=1 | parts=2 nudge=1.1", "update", 1, "unknown", "NUDGE", "moved between"),
    "other_optimizer": ("| optimizer='SGD'", "update", 1, "optimizer", "OPTIMIZER", "SGD in the second"),
    "other_decay": ("| settings=dict(weight_decay=0.1)", "update", 1, "settings", "OPTIMIZER", "`weight_decay`"),
    "other_betas": ("| settings=dict(betas=(0.9,0.95))", "update", 2, "settings", "OPTIMIZER", "0.9/0.95"),
    "moments_lost": ("saves | resumed lost='optimizer'", "update", 11, None, None, "same gradients"),
    "schedule_lost": ("saves | resumed lost='schedule'", "update", 12, "rate", "SCHEDULE", "schedule's state"),
}


def cases(table, names=None):
    return [pytest.param(table[name], id=name) for name in names or table]


def record_both(record, folder, runs):
    if "fsdp=2" in runs:
        ranks_for("fsdp2")  # Skips where torch cannot.
    for run in runs.split("|"):
        settings, keywords = split_settings(run)
        result = record(folder, PROGRAM, *settings, **keywords).result
        assert "Traceback" not in result.stderr and "not judged" not in result.stderr, result.stderr


def diff(folder, *options, runs="12"):
    return gradblame("diff", "--values", *(f"gradblame-out/run-{run}" for run in runs), *options, folder=folder)


def assert_same(folder):
    shown = diff(folder)
    assert shown.returncode == 0, shown.stdout + shown.stderr
    assert json.loads(diff(folder, "--format", "json").stdout)["sketched_steps"], shown.stdout


def assert_other(folder, stage, step, cause, mark, words):
    shown = diff(folder)
    assert shown.returncode == 1, shown.stdout + shown.stderr
    found = json.loads(diff(folder, "--format", "json").stdout)["first_difference"]
    assert (found["stage"], found["step"], found["cause"]) == (stage, step, cause or found["cause"]), shown.stdout
    assert mark is None or blamed_line(found["places"][0]) in marked_lines(PROGRAM, mark), shown.stdout
    assert words in " ".join(shown.stdout.split()), shown.stdout
