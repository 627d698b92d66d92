"""A classifier with one bug. It raises nothing, and it hardly learns."""

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
        self.head = nn.Linear(2, 2)

    def forward(self, points):
        features = self.encoder(points).detach()
        return self.head(features)


torch.manual_seed(0)
model = Classifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
for _ in range(200):
    points = torch.randn(64, 2)
    labels = (points.norm(dim=1) > 1).long()
    loss = nn.functional.cross_entropy(model(points), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.1f}")
