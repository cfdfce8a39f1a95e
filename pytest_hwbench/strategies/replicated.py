"""A whole model on each rank, under DDP: ZeRO 0, and ZeRO 1 with a sharded optimizer."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from pytest_hwbench.case import Case, Training
from pytest_hwbench.strategies.base import Prepared, forward
from pytest_hwbench.strategies.blocks import checkpoint_blocks
from pytest_hwbench.strategies.sharded_optimizer import shard_optimizer
from pytest_hwbench.strategies.update import Update, accumulating_step
from pytest_hwbench.strategies.weights import MetaInitializer, moved
from pytest_hwbench.worker.backend import Backend


def prepare(training: Training, case: Case, backend: Backend) -> Prepared:
    device = backend.device
    MetaInitializer(training.model).fill(case.seed, device)
    model = moved(training.model, device).train()
    if case.layout.checkpointing:
        checkpoint_blocks(model)
    parameters = list(model.parameters())
    optimizer = training.optimizer(parameters)
    before_last: Callable[[], AbstractContextManager[Any]] = nullcontext
    if case.world_size > 1:
        if case.layout.zero:
            optimizer = shard_optimizer(optimizer, group=None, flatten=True)
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        before_last = model.no_sync
    if case.compile:
        model = backend.compile(model)
    step = accumulating_step(
        lambda batch: forward(training, model, batch, case, device),
        Update(parameters, optimizer, training, case, device),
        before_last,
    )
    return Prepared(model, step)
