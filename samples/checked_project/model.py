"""A small tagger on top of an encoder that was written for whole sentences."""

from torch import nn

WORDS, WIDTH, TAGS = 50, 16, 5


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.context = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.pooler = nn.Linear(WIDTH, WIDTH)

    def forward(self, words):
        states, _ = self.context(self.embedding(words))
        return states, self.pooler(states[:, -1])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()
        self.encoder.embedding.requires_grad_(False)
        self.head = nn.Linear(WIDTH, TAGS)

    def forward(self, words):
        states, _ = self.encoder(words)
        return self.head(states)
