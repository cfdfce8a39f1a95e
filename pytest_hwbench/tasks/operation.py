"""Timing any callable: no model, loss or optimizer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import torch

from pytest_hwbench.case import Case, Operation
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.layout import Layout
from pytest_hwbench.precisions import NUMBER_FORMATS
from pytest_hwbench.worker.backend import Backend
from pytest_hwbench.worker.batches import count_parameters, map_tensors, shapes
from pytest_hwbench.worker.clock import Step, StepClock
from pytest_hwbench.worker.protocol import Job, StepSize


def call_repeatedly(operation: Operation, job: Job, backend: Backend, clock: StepClock) -> None:
    """Call for as long as the clock returns. Every call gets the same inputs."""
    if job.case.layout != Layout():
        raise HwbenchError(
            "an Operation has no model to spread over ranks: drop the marker's layout"
        )
    call, size = prepare_call(operation, job.case, backend)
    step = Step(flops=size.declared_flops)
    clock.start(size)
    while True:
        result = call()  # A lazy device computes only what is still held.
        if not backend.has_device_clock:
            backend.wait()  # Or a call's time would be that of queueing it.
        del result
        clock.tick(step)


def prepare_call(
    operation: Operation, case: Case, backend: Backend
) -> tuple[Callable[[], Any], StepSize]:
    """Move and cast an operation's inputs, and bind them."""
    if not callable(run := operation.run):
        raise HwbenchError(f"Operation.run must be a callable, not {type(run).__name__}")
    dtype = getattr(torch, NUMBER_FORMATS[case.precision].dtype)

    def placed(tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor.detach().to(backend.device, dtype if tensor.is_floating_point() else None)
        return moved.requires_grad_(tensor.requires_grad)

    inputs = map_tensors(placed, operation.inputs)
    keywords: Mapping[str, Any] = inputs if isinstance(inputs, Mapping) else {}
    arguments = (
        inputs if isinstance(inputs, list | tuple) else () if keywords is inputs else [inputs]
    )
    size = replace(
        count_parameters(run.parameters() if isinstance(run, torch.nn.Module) else []),
        input_shapes=shapes(keywords or arguments),
        declared_flops=_amount("flops", operation.flops),
        declared_bytes=_amount("bytes", operation.bytes),
    )
    if isinstance(run, torch.nn.Module):
        run = run.to(backend.device, dtype)
    if case.compile:
        run = backend.compile(run)
    backend.end_step()
    return partial(run, *arguments, **keywords), size


def _amount(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, Real) and 0 < float(value) <= 1e24):
        raise HwbenchError(f"Operation.{name} must be a number above 0, up to 1e24, not {value!r}")
    return None if value is None else float(value)
