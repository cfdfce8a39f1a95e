"""A job that logs its own throughput, in the way of training that its argument names.

A step waits for 40 ms, as a host does for its card, and computes for about 2. So two runs
differ by what hwbench did, and hardly by how the machine drifted between them.
"""

import os
import sys
import time

import torch
from torch.utils.data import DataLoader

STEPS, WARM_STEPS, BATCH = 80, 10, 5


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(256, 256)
        self.starts = []

    def forward(self, batch):
        self.starts.append(time.perf_counter())
        time.sleep(0.04)
        if len(self.starts) == STEPS:
            ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
            seconds = (self.starts[-1] - self.starts[WARM_STEPS]) / (STEPS - 1 - WARM_STEPS)
            print(f"logged {ranks * len(batch) / seconds} samples/s", flush=True)
        return super().forward(batch).square().mean()


def batches(shards=1):
    return DataLoader(torch.ones(STEPS * BATCH * shards, 256), BATCH)


def plain(rank=None):
    model = Model()
    if rank is not None:
        address = "env://" if "MASTER_PORT" in os.environ else "tcp://127.0.0.1:29521"
        torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for batch in batches():
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(), Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, batches(2))
    for batch in loader:
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()


def deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to compile.
    model = Model()
    groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0}]
    config = {"train_micro_batch_size_per_gpu": BATCH, "zero_optimization": {"stage": 1}}
    torch.distributed.init_process_group("gloo")
    optimizer = torch.optim.AdamW(groups)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for batch in batches():
        engine.backward(engine(batch))
        engine.step()


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-4)

    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1)
    trainer.fit(Module(), batches(2))


if __name__ == "__main__":
    match sys.argv[-1]:  # DeepSpeed puts an option before it.
        case "ddp" | "slurm":
            plain(int(os.environ.get("RANK") or os.environ["SLURM_PROCID"]))
        case "spawn":
            torch.multiprocessing.spawn(plain, nprocs=2)
        case name:
            globals()[name]()
