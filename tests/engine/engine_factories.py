"""One factory for all the engine's tests, so that they share their fork servers."""

import itertools
import time
from pathlib import Path

from pytest_hwbench import Operation, Training, record


def build(case, name, **arguments):
    return globals()[name](case, **arguments)


def gemm(case, side=64, flops=None):
    import torch

    record("matrix_bytes", 4 * side * side, unit="B", better="lower")
    wanted = {"fp32": torch.float32, "bf16": torch.bfloat16}[case.precision]

    def multiply(a, b, index):
        assert (a.dtype, b.dtype, index.dtype) == (wanted, wanted, torch.int64)
        return a @ b

    inputs = torch.randn(side, side).double(), torch.randn(side, side), torch.arange(3)
    return Operation(run=multiply, inputs=inputs, flops=flops or 2 * side**3)


def layer(case):
    import torch

    return Operation(run=torch.nn.Linear(4, 2), inputs={"input": torch.ones(3, 4)})


def all_reduce(case):
    import torch

    def reduce(tensor):
        total = tensor.clone()
        torch.distributed.all_reduce(total)
        record("total", total[0])
        record("rank", case.rank)

    return Operation(run=reduce, inputs=torch.ones(256), bytes=1024)


def stalling(case, stall):
    calls = itertools.count(1)
    return Operation(run=lambda: time.sleep(stall if next(calls) % 7 == 0 else 0.002))


def recording(case, metric, value):
    record(metric, value)
    return Operation(run=int)


def unlucky(case, seconds, marker=None):
    """With a marker file, only the first fork server that runs it records these seconds."""
    import torch

    server = repr(id(torch._C))  # Forks share their server's addresses.
    if marker and not Path(marker).exists():
        Path(marker).write_text(server)
    if marker and Path(marker).read_text() != server:
        seconds = 1

    def run():
        time.sleep(0.002)
        record("wait", seconds, unit="s", better="lower")

    return Operation(run=run)


class SlowSamples:
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        import torch

        time.sleep(self.seconds)
        return torch.ones(8)


def training(case, tenth_step=0.0, per_sample=0.0, per_rank=0.0):
    import torch

    steps = itertools.count(1)

    def loss(model, batch):
        time.sleep(0.01 + tenth_step * (next(steps) % 10 == 0) + per_rank * case.rank)
        return model(batch).square().mean()

    return Training(
        model=torch.nn.Linear(8, 1),
        batches=torch.utils.data.DataLoader(SlowSamples(per_sample), 4, num_workers=2),
        loss=loss,
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.01),
    )
