"""Five samples a step on each rank. It joins a process group if a launcher has given it a rank."""

import os
import sys

import torch
from torch.utils.data import DataLoader


def train(rank=None, port=None):
    model = torch.nn.Linear(4, 1)
    if rank is not None:
        address = f"tcp://127.0.0.1:{port}"
        torch.distributed.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
    elif "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    if torch.distributed.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(torch.ones(300, 4), batch_size=5):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    assert sys._getframe().f_back is None, "something runs above __main__"
    torch.multiprocessing.set_start_method("spawn")
    if "spawn" in sys.argv:
        torch.multiprocessing.spawn(train, args=(29517,), nprocs=2)
    else:
        train()
