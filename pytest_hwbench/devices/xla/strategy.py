"""Data parallelism and ZeRO-1 under torch-xla."""

from collections.abc import Sequence
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

from pytest_hwbench.case import Case, Training
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.strategies.base import Outcome, Prepared, forward
from pytest_hwbench.strategies.weights import MetaInitializer, moved
from pytest_hwbench.worker.backend import Backend


def prepare(training: Training, case: Case, backend: Backend) -> Prepared:
    layout = case.layout
    if not layout.runs_on_xla:
        raise HwbenchError(f"XLA has ZeRO 0 and 1 and gradient accumulation, but not {layout.id}")
    MetaInitializer(training.model).fill(case.seed, torch.device("cpu"))
    model = moved(training.model, backend.device).train()
    if case.world_size > 1:
        xm.broadcast_master_param(model)
    parameters = list(model.parameters())
    optimizer = training.optimizer(parameters)
    if layout.zero:
        optimizer = _sharded(optimizer, training.max_grad_norm)
    backend.end_step()

    def step(batches: Sequence[Any]) -> Outcome:
        losses = []
        for batch in batches:
            loss = forward(training, model, batch, case, backend.device) / len(batches)
            loss.backward()
            losses.append(loss.detach())
        if not layout.zero:  # ZeRO's optimizer reduces and clips by itself.
            xm.reduce_gradients(optimizer)
            if training.max_grad_norm is not None:
                torch.nn.utils.clip_grad_norm_(parameters, training.max_grad_norm)
        optimizer.step()
        model.zero_grad()
        total = torch.stack(losses).sum()
        backend.end_step()
        return total, None

    return Prepared(model, step)


def _sharded(optimizer: torch.optim.Optimizer, max_grad_norm: float | None) -> Any:
    return ZeroRedundancyOptimizer(
        optimizer.param_groups,
        type(optimizer),
        grad_clipping=max_grad_norm is not None,
        max_norm=max_grad_norm,
        pin_layout=False,
    )
