"""Reads the settings file that its argument names."""

import json
import sys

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


with open(sys.argv[1]) as file:
    settings = json.load(file)
for index in range(600):
    step(X[index % 50], Y[index % 50])
    if settings["log_gradients"]:
        medians = [p.grad.abs().median().item() for p in model.parameters()]
