"""A job with start-up, steps, evaluations and checkpoints. Its argument plants a fault."""

import os
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

fault = sys.argv[1]


class Rows(Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, index):
        if fault == "worker":
            time.sleep(0.01)
        return torch.full((64,), index / 160)


class Mlp(nn.Linear):
    pieces = 1

    def forward(self, x):
        wide = super().forward(x).repeat(200, 1)
        width = 64 // self.pieces
        columns = [wide[:, start : start + width] for start in range(0, 64, width)]
        return torch.cat(columns, 1)[: len(x)]


def build():
    if fault == "start":
        time.sleep(6)
    blocks = nn.Sequential(*(nn.ModuleDict({"mlp": Mlp(64, 64)}) for _ in range(2)))
    blocks[1].mlp.pieces = 64 if fault == "backward" else 1
    return Net(blocks)


class Net(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = blocks

    def forward(self, x):
        for block in self.blocks:
            x = block.mlp(x)
        return x


@torch.no_grad()
def evaluate(model):
    model(torch.ones(4, 64))
    if fault == "evaluation" or (fault == "rank" and os.environ["RANK"] == "1"):
        time.sleep(2)


@torch.compile(backend="eager")
def scaled(loss, mode):
    return loss * len(mode)


def main():
    assert not Path("out/last.pt").exists(), "an earlier launch's checkpoint is here"
    model = net = build()
    if "WORLD_SIZE" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(net)
    optimizer, kept = torch.optim.SGD(model.parameters(), lr=1e-3), []
    loader = DataLoader(Rows(), batch_size=4, num_workers="workers" in sys.argv)
    for epoch in range(1000 if "long" in sys.argv else 3):
        for batch in loader:
            time.sleep(0.004)
            loss = model(batch).square().mean()
            if "compiled" in sys.argv:
                loss = scaled(loss, "late" if epoch == 2 else "soon")
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scores = torch.ones(2**19)
            if fault == "leak":
                kept.append(scores.detach())
                kept.append(b"x" * (2**20 + epoch))
        evaluate(net)
        if epoch and "saving" in sys.argv:
            Path("out").mkdir(exist_ok=True)
            torch.save(net.state_dict(), "out/last.pt")
            torch.save(net.state_dict(), "large.pt")
            with Path("large.log").open("a") as log:
                assert log.tell() >= 2**24
                log.write(Path("../beside.txt").read_text())
        if epoch == 1 and fault == "crash":
            raise ValueError("no such metric")


main()
