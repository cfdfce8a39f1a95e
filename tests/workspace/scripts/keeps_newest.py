"""Saves every 100 steps, and keeps only the newest checkpoint."""

import glob
import os
import shutil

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


for index in range(1, 1001):
    step(X[index % 50], Y[index % 50])
    if index % 100 == 0:
        for old in glob.glob("out/checkpoint-*"):
            shutil.rmtree(old)
        os.makedirs(f"out/checkpoint-{index}")
        torch.save(model.state_dict(), f"out/checkpoint-{index}/model.pt")
        torch.save(model.state_dict(), "out/last.pt")
