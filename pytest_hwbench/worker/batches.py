"""Reading a user's batches, whatever their structure, and the size of the model that takes them."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.worker.protocol import StepSize


def endless(batches: Iterable[Any]) -> Iterator[Any]:
    """Repeat the batches without keeping them, as epochs do."""
    count = 0
    while True:
        before = count
        for batch in batches:
            count += 1
            yield batch
        if count == 0:
            raise HwbenchError("the factory's `batches` is empty")
        if count == before:
            raise HwbenchError(
                f"the factory's `batches` ended after {count} batches and can't start again: "
                "pass a list, a DataLoader or an endless iterator"
            )


def in_flight(batches: Iterable[Any]) -> int:
    """How many batches a loader's processes prepare ahead, even if a generator hides the loader."""
    return len(multiprocessing.active_children()) * (getattr(batches, "prefetch_factor", 0) or 2)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], batch: Any) -> Any:
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        items = {key: map_tensors(function, value) for key, value in batch.items()}
        return items if isinstance(batch, dict) else type(batch)(items)  # type: ignore[call-arg]
    if isinstance(batch, list | tuple):
        values = [map_tensors(function, value) for value in batch]
        return getattr(batch, "_make", type(batch))(values)
    return batch


def named_tensors(batch: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(batch, torch.Tensor):
        yield name or "batch", batch
    elif isinstance(batch, Mapping | list | tuple):
        for key, value in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            yield from named_tensors(value, f"{name}.{key}" if name else str(key))


def shapes(batch: Any) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in named_tensors(_opened(batch))}


def _opened(batch: Any) -> Any:
    """A batch of the user's own class, as its attributes."""
    if isinstance(batch, torch.Tensor | Mapping | list | tuple):
        return batch
    names = [*getattr(batch, "__dict__", ()), *getattr(batch, "__slots__", ())]
    return {name: getattr(batch, name, None) for name in names}


def count_samples(batch: Any, declared: int) -> int:
    """The declared size if a tensor agrees with it, or else the first tensor's length."""
    # This runs in every timed step, so the usual batch is answered without a walk.
    lead = next(iter(batch.values()), None) if type(batch) is dict else None
    if type(lead) is torch.Tensor and lead.shape[:1] == (declared,):
        return declared
    lengths = [tensor.shape[0] for _, tensor in named_tensors(_opened(batch)) if tensor.ndim]
    return lengths[0] if lengths and declared not in lengths else declared


def is_token_ids(value: Any) -> bool:
    is_matrix = isinstance(value, torch.Tensor) and value.ndim == 2
    return is_matrix and value.dtype in (torch.int64, torch.int32)


def count_tokens(batch: Any) -> int | None:
    if isinstance(batch, list | tuple) and batch and is_token_ids(batch[0]):
        return int(batch[0].numel())
    if not isinstance(batch, Mapping):
        return None
    mask, ids = batch.get("attention_mask"), batch.get("input_ids")
    # Counting a mask that is already on an accelerator would stall the step.
    if isinstance(mask, torch.Tensor) and mask.ndim == 2:
        return int(mask.count_nonzero()) if mask.is_cpu else None
    return ids.numel() if isinstance(ids, torch.Tensor) else None


def count_parameters(parameters: Any) -> StepSize:
    # A lazy module's parameters have no size until its first forward pass.
    sized = [p for p in parameters if not torch.nn.parameter.is_lazy(p)]
    return StepSize(
        parameters=sum(p.numel() for p in sized),
        trainable_parameters=sum(p.numel() for p in sized if p.requires_grad),
    )
