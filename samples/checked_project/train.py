"""Trains for far longer than a check should take. `gradblame run --steps` ends it."""

import torch
from model import TAGS, WORDS, Tagger
from torch.nn.functional import cross_entropy


def train(steps):
    model = Tagger()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(steps):
        words = torch.randint(WORDS, (8, 12))
        loss = cross_entropy(model(words).flatten(0, 1), (words % TAGS).flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 1000 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    train(steps=5000)
