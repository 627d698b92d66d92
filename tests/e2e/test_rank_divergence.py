"""Ranks whose collectives do not pair up: the line where they parted, and the rank that did it."""

import random

import pytest
from distributed import replay_ranks
from harness import assert_step_and_edit

pytestmark = pytest.mark.recorded

TRAINING = """
model = DDP(mlp())
optimizer = sgd(model)
impatient()

def train_step():
    optimizer.zero_grad()
    loss = model(batch()).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()
"""

CASES = {}


def case(name, cause, culprits, step, source, ranks=2):
    CASES[name] = pytest.param(cause, culprits, step, source, ranks, id=name)


case("loss_reduced_for_logging", "branch", [0], 4, """
    for step in range(4):
        loss = train_step()
        if rank == 0 and step == 2:  # CAUSE
            dist.all_reduce(loss)
""")  # fmt: skip
case("barrier_in_save_helper", "branch", [0], 3, """
    def save(step):
        if rank != 0:  # CAUSE
            return
        torch.save(model.state_dict(), "weights.pt")
        dist.barrier()

    for step in range(4):
        train_step()
        if step % 2:
            save(step)
""")  # fmt: skip
case("object_broadcast_by_sender_only", "branch", [0], 2, """
    for step in range(3):
        train_step()
        names = [None]
        if rank == 0:  # CAUSE
            names = ["run"]
            dist.broadcast_object_list(names)
""")  # fmt: skip
case("early_stop_on_one_rank", "uneven-steps", [1], 7, """
    for epoch in range(5):
        for step in range(2):
            loss = train_step()
        score = float(loss) * 0 + epoch * rank
        if score > 1:  # CAUSE
            break
""", ranks=2)  # fmt: skip
case("loader_of_other_length", "uneven-steps", [2], 3, """
    loader = torch.utils.data.DataLoader(torch.randn(8 if rank == 2 else 12, 4), batch_size=4)
    for epoch in range(2):
        for inputs in loader:  # CAUSE
            model(inputs).sum().backward()
            optimizer.step()
        dist.barrier()
""", ranks=3)  # fmt: skip
case("uneven_validation", "uneven-steps", [0], 2, """
    def validate(batches):
        with torch.no_grad():
            for inputs in batches:  # CAUSE
                gathered = [torch.empty(4, 4) for _ in range(world)]
                dist.all_gather(gathered, model.module(inputs))

    for epoch in range(2):
        train_step()
        validate([batch() for _ in range(2 + rank)])
""")  # fmt: skip
case("backward_under_a_condition", "backward-skipped", [1], 2, """
    for step in range(4):
        loss = model(batch()).square().mean()
        usable = not (rank == 1 and step == 1)
        if usable:  # CAUSE
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
""")  # fmt: skip
case("batch_skipped_before_forward", "backward-skipped", [0], 3, """
    for step in range(5):
        targets = torch.ones(0 if (rank, step) == (0, 2) else 3)
        if targets.numel() == 0:  # CAUSE
            continue
        train_step()
""")  # fmt: skip
case("early_return_from_step", "backward-skipped", [1], 3, """
    def careful_step(step):
        loss = model(batch()).square().mean() / (step - 2 if rank else 1)
        if not torch.isfinite(loss):  # CAUSE
            return
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for step in range(5):
        careful_step(step)
    dist.barrier()
""")  # fmt: skip
case("exception_swallowed", "backward-skipped", [1], 3, """
    def forward(step):
        loss = model(batch()).square().mean()
        if (rank, step) == (1, 2):
            raise MemoryError
        return loss

    for step in range(5):
        try:
            forward(step).backward()
        except MemoryError:
            continue  # CAUSE
        optimizer.step()
        optimizer.zero_grad()
""")  # fmt: skip
case("sizes_differ", "size-mismatch", [1], 2, """
    train_step()
    found = torch.ones(2 + rank)
    dist.all_gather([torch.empty_like(found) for _ in range(world)], found)  # CAUSE
""")  # fmt: skip
case("equal_sizes_pair_by_accident", "branch", [1], 2, """
    for step in range(3):
        loss = train_step()
        if rank == 1:  # CAUSE
            dist.all_reduce(torch.ones(()))
        dist.all_reduce(loss)
""")  # fmt: skip
case("inside_a_subgroup", "branch", [3], 3, """
    pair, _ = dist.new_subgroups(2, timeout=PATIENCE)
    for step in range(3):
        loss = train_step()
        dist.all_reduce(loss, group=pair)
        if rank == 3 and step == 1:  # CAUSE
            dist.broadcast(loss, 3, group=pair)
""", ranks=4)  # fmt: skip
case("receive_without_send", "branch", [1], 3, """
    pair = dist.new_group(timeout=PATIENCE)
    for step in range(3):
        loss = train_step()
        if rank == 0:
            dist.recv(loss, 1, pair)
        elif step != 1:  # CAUSE
            dist.send(loss, 0, pair)
""")  # fmt: skip
case("both_receive_first", "deadlock", [0], 2, """
    pair = dist.new_group(timeout=PATIENCE)
    loss = train_step()
    dist.recv(torch.empty(()), 1 - rank, pair)  # CAUSE
    dist.send(loss, 1 - rank, pair)
""")  # fmt: skip
case("roots_differ", "root-mismatch", [1], 2, """
    loss = train_step()
    dist.broadcast(loss, src=1 - rank)  # CAUSE
""")  # fmt: skip
case("evaluation_through_wrapper", "buffer-broadcast", [0], 1, """
    normed = DDP(mlp(nn.BatchNorm1d(8)))

    @torch.no_grad()
    def evaluate():
        return normed(batch()).sum()  # CAUSE

    for step in range(3):
        normed(batch()).sum().backward()
        if rank == 0:
            evaluate()
        dist.barrier()
""")  # fmt: skip
case("accumulation_window_differs", "backward-skipped", [0], 1, """
    for step in range(4):
        if step % 2 == 0 and rank == 0:  # CAUSE
            with model.no_sync():
                model(batch()).sum().backward()
        else:
            train_step()
    dist.barrier()
""")  # fmt: skip
case("metric_logged_by_some", "branch", [1], 3, """
    def average(metrics):
        for name in sorted(metrics):
            dist.all_reduce(metrics[name])

    for step in range(3):
        train_step()
        metrics = {"loss": torch.ones(1)}
        if (rank, step) != (1, 1):  # CAUSE
            metrics["recall"] = torch.ones(1)
        average(metrics)
""")  # fmt: skip
case("generation_ends_sooner", "uneven-steps", [0], 2, """
    train_step()
    tokens = 0
    while True:
        dist.all_reduce(torch.ones(2))
        tokens += 1
        if tokens > 2 + rank:  # CAUSE
            break
    dist.barrier()
""")  # fmt: skip
case("layer_on_one_rank", "model-mismatch", [1], None, """
    net = nn.ModuleDict({"body": nn.Linear(4, 4)})
    if rank == 1:
        net["probe"] = nn.Linear(4, 1)  # CAUSE
    DDP(net)
""")  # fmt: skip
case("width_from_local_data", "model-mismatch", [2], None, """
    body = nn.Linear(4, 4)
    head = nn.Linear(4, 5 if rank == 2 else 3)  # CAUSE
    DDP(nn.Sequential(body, head))
""", ranks=3)  # fmt: skip
case("heads_in_another_order", "model-mismatch", [1], None, """
    net = nn.ModuleDict()
    for task in ["tags", "spans"][:: 1 - 2 * rank]:
        net[task] = nn.Linear(4, 4)  # CAUSE
    net.forward = lambda inputs: net["tags"](inputs) + 2 * net["spans"](inputs)
    DDP(net)(batch()).sum().backward()
""")  # fmt: skip
case("hand_written_reduction_skips_none", "branch", [1], 1, """
    heads = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
    optimizer = sgd(heads)
    for step in range(3):
        heads[(step + rank) % 2](batch()).sum().backward()
        for parameter in heads.parameters():
            if parameter.grad is not None:  # CAUSE
                dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
""")  # fmt: skip


@pytest.mark.parametrize(("cause", "culprits", "step", "source", "ranks"), CASES.values())
def test_blames_where_the_ranks_parted(tmp_path, cause, culprits, step, source, ranks):
    finding = replay_ranks(tmp_path, TRAINING, source, ranks=ranks).assert_blames("rank-divergence", cause)
    assert finding["cause"]["ranks"] == culprits
    assert_step_and_edit(finding, step)


FAULTS = {
    "extra_call": ("branch", "if {}:  # CAUSE\n        dist.all_reduce(torch.ones(3))"),
    "missing_call": ("branch", "if not {}:  # CAUSE\n        dist.barrier()"),
    "skipped_step": ("backward-skipped", "if {}:  # CAUSE\n        continue"),
    "left_early": ("uneven-steps", "if {}:  # CAUSE\n        break"),
}


@pytest.mark.parametrize("seed", range(24))
def test_seeded_fault_on_one_of_four_ranks(tmp_path, seed):
    chance = random.Random(seed)
    cause, fault = list(FAULTS.values())[seed % len(FAULTS)]
    culprit, step = chance.randrange(4), chance.randrange(1, 5)
    body = ["inputs = batch()", "loss = model(inputs).sum()", "loss.backward()", "optimizer.step()"]
    body.append("optimizer.zero_grad()")
    if chance.random() < 0.5:
        body.append("dist.all_reduce(loss.detach())")
    body.insert(chance.randrange(1, 3), fault.format(f"turn == {4 * step + culprit}"))
    loop = "for turn in range(rank, 24, 4):\n" + "".join(f"    {line}\n" for line in body)
    finding = replay_ranks(tmp_path, TRAINING, loop, ranks=4).assert_blames("rank-divergence", cause)
    assert finding["cause"]["ranks"] == [culprit]
    assert_step_and_edit(finding, step + 1)
