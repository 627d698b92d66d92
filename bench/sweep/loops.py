"""Training loops with one mistake each, on the line marked CAUSE. They take a function that gives the next loss."""

import torch

STEPS = 4
MICRO_BATCHES = 3
LIMIT = 1e-3  # Low enough to bind in every model.
STEPS_TO_SEE_GROWTH = 40


def never_cleared(model, optimizer, next_loss):
    for _ in range(STEPS):
        next_loss().backward()
        optimizer.step()  # CAUSE


def cleared_before_the_step(model, optimizer, next_loss):
    for _ in range(STEPS):
        next_loss().backward()
        optimizer.zero_grad()  # CAUSE
        optimizer.step()


def clipped_before_backward(model, optimizer, next_loss):
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = next_loss()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # CAUSE
        loss.backward()
        optimizer.step()


def clipped_after_the_step(model, optimizer, next_loss):
    for _ in range(STEPS):
        optimizer.zero_grad()
        next_loss().backward()
        optimizer.step()
        torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT)  # CAUSE


def clipped_while_scaled(model, optimizer, next_loss):
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(next_loss()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # CAUSE
        scaler.step(optimizer)
        scaler.update()


def cleared_before_each_micro_batch(model, optimizer, next_loss):
    for _ in range(STEPS):
        for _ in range(MICRO_BATCHES):
            optimizer.zero_grad()  # CAUSE
            (next_loss() / MICRO_BATCHES).backward()
        optimizer.step()


def clipped_after_each_micro_batch(model, optimizer, next_loss):
    for _ in range(STEPS):
        optimizer.zero_grad()
        for _ in range(MICRO_BATCHES):
            (next_loss() / MICRO_BATCHES).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT)  # CAUSE
        optimizer.step()


def own_sum_never_emptied(model, optimizer, next_loss):
    sums = {weight: torch.zeros_like(weight) for weight in model.parameters()}
    for _ in range(STEPS):
        optimizer.zero_grad()
        next_loss().backward()
        for weight, total in sums.items():
            if weight.grad is not None:
                weight.grad = total.add_(weight.grad).clone()  # CAUSE
        optimizer.step()


def mean_of_uneven_means(model, optimizer, next_loss):
    for _ in range(STEPS):
        optimizer.zero_grad()
        for count in (1, 4):
            losses = torch.stack([next_loss() for _ in range(count)])
            (losses.mean() / 2).backward()  # CAUSE
        optimizer.step()


def dead_term(model, optimizer, next_loss):
    for _ in range(STEPS):
        optimizer.zero_grad()
        extra = next_loss().detach()  # CAUSE
        (next_loss() + 0.1 * extra).backward()
        optimizer.step()


def graph_kept(model, optimizer, next_loss):
    total = 0
    for _ in range(STEPS_TO_SEE_GROWTH):
        optimizer.zero_grad()
        loss = next_loss()
        loss.backward()
        optimizer.step()
        total = total + loss  # CAUSE
