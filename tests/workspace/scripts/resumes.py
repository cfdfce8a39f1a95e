"""Goes on from its last checkpoint, if there is one."""

import os

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(128, 384), nn.ReLU(), nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, 10)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
X, Y = torch.randn(50, 64, 128), torch.randint(10, (50, 64))


def step(x, y):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()


start = torch.load("last.pt")["step"] + 1 if os.path.exists("last.pt") else 0
for index in range(start, 600):
    step(X[index % 50], Y[index % 50])
    if index % 100 == 99:
        torch.save({"model": model.state_dict(), "step": index}, "last.pt")
