"""The built-in training loop."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pytest_hwbench.case import Case, Training
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.worker import batches
from pytest_hwbench.worker.backends import Backend
from pytest_hwbench.worker.clock import Step, StepClock

_AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}


def train(training: Training, case: Case, backend: Backend, clock: StepClock) -> None:
    """Take steps for as long as the clock returns."""
    step = _prepare(training, case, backend)
    count_samples = training.samples or partial(batches.count_samples, declared=case.batch_size)
    count_tokens = training.tokens or batches.count_tokens
    stream = batches.endless(training.batches)
    first = next(stream)
    clock.start(
        work=_describe(training.model, first),
        batches_in_flight=batches.in_flight(training.batches),
    )
    for batch in itertools.chain([first], stream):
        samples, tokens = int(count_samples(batch)), count_tokens(batch)
        flops = float(training.flops(batch)) if training.flops else None
        loss, skipped = step(backend.move(batch))
        clock.tick(Step(loss, samples, None if tokens is None else int(tokens), flops, skipped))


def _prepare(
    training: Training, case: Case, backend: Backend
) -> Callable[[Any], tuple[torch.Tensor, torch.Tensor | None]]:
    """Move and wrap the model. The returned step gives its loss and whether it was skipped."""
    kind = backend.device.type
    model = training.model.to(backend.device).train()
    parameters = list(model.parameters())
    optimizer = training.optimizer(parameters)
    if case.world_size > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if case.compile:
        model = torch.compile(model)
    scaler = torch.amp.GradScaler(kind) if case.precision == "fp16" else None
    if scaler:
        _zero_momentum(optimizer)
    one = torch.ones((), device=backend.device)
    dtype = _AUTOCAST.get(case.precision)

    def forward(batch: Any) -> torch.Tensor:
        if dtype is None:
            return _checked(training.loss(model, batch), kind)
        with torch.autocast(kind, dtype):
            return _checked(training.loss(model, batch), kind)

    def step(batch: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        loss = forward(batch)
        (scaler.scale(loss) if scaler else loss).backward()
        if training.max_grad_norm is not None:
            if scaler:
                scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(parameters, training.max_grad_norm)
        skipped = None
        if scaler:
            # The scale falls exactly when a step is skipped. get_scale() would sync the device.
            scale = scaler.scale(one)
            scaler.step(optimizer)
            scaler.update()
            new_scale = scaler.scale(one)
            skipped = (new_scale < scale) | (new_scale == 0)
        else:
            optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), skipped

    return step


def _zero_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD leaves its momentum uninitialised if the scaler skips the first step."""
    if isinstance(optimizer, torch.optim.SGD):
        for group in optimizer.param_groups:
            if group["fused"] and group["momentum"]:
                for parameter in group["params"]:
                    state = optimizer.state[parameter]
                    state.setdefault("momentum_buffer", torch.zeros_like(parameter))


def _checked(loss: Any, device_type: str) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
        raise HwbenchError(f"Training.loss must return a scalar tensor, not {got}")
    if loss.device.type != device_type:
        raise HwbenchError(f"the loss was computed on {loss.device.type}, not on {device_type}")
    return loss


def _describe(model: torch.nn.Module, batch: Any) -> dict[str, Any]:
    # A lazy module's parameters have no size until its first forward pass.
    sized = [p for p in model.parameters() if not torch.nn.parameter.is_lazy(p)]
    return {
        "parameters": sum(p.numel() for p in sized),
        "trainable_parameters": sum(p.numel() for p in sized if p.requires_grad),
        "input_shapes": {name: list(t.shape) for name, t in batches.named_tensors(batch)},
    }
