"""An encoder returns token states and a pooled summary. The tagger on top uses only the states.

gradblame run -- torchrun --nproc-per-node 2 samples/pooler_dropped.py [--fixed]
"""

import sys

import torch
from ranks import process_group
from torch import nn


class Encoder(nn.Module):
    def __init__(self, with_pooler):
        super().__init__()
        self.embedding = nn.Embedding(50, 8)
        self.pooler = nn.Linear(8, 8) if with_pooler else nn.Identity()

    def forward(self, tokens):
        states = self.embedding(tokens)
        return states, self.pooler(states[:, 0])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder(with_pooler="--fixed" not in sys.argv)
        self.tags = nn.Linear(8, 5)

    def forward(self, tokens):
        return self.tags(self.encoder(tokens)[0]).mT


with process_group():
    tagger = nn.parallel.DistributedDataParallel(Tagger())
    optimizer = torch.optim.AdamW(tagger.parameters())
    for tokens in torch.randint(50, (3, 4, 7)):
        nn.functional.cross_entropy(tagger(tokens), tokens % 5).backward()
        optimizer.step()
        optimizer.zero_grad()
