"""The frozen values that pass between a benchmark, the plugin and the workers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

Backend = Literal["cpu", "cuda", "neuron"]
Precision = Literal["fp32", "tf32", "fp16", "bf16"]
Scale = Literal["small", "full"]

DEVICE_BACKENDS: dict[str, Backend] = {
    "cpu": "cpu",
    "cuda": "cuda",
    "t4": "cuda",
    "v100": "cuda",
    "a100": "cuda",
    "h100": "cuda",
    "h200": "cuda",
    "neuron": "neuron",
    "trn1": "neuron",
    "trn2": "neuron",
}


@dataclass(frozen=True, kw_only=True)
class Case:
    """One cell of a benchmark's matrix, as its factory sees it."""

    device: str = "cpu"
    precision: Precision = "fp32"
    world_size: int = 1
    batch_size: int = 32
    """Samples a step on each data-parallel rank."""
    compile: bool = False
    scale: Scale = "small"
    data: str = "synthetic"
    """`synthetic`, `hub`, or the absolute path of a folder."""
    rank: int = 0
    seed: int = 0
    """The same on every rank. The global generators are seeded with `seed + rank`."""

    @property
    def backend(self) -> Backend:
        return DEVICE_BACKENDS[self.device]

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.world_size


@dataclass(frozen=True, kw_only=True)
class Training:
    """What a factory returns. The harness moves, casts, wraps and times it."""

    model: Any
    """A `torch.nn.Module`."""
    batches: Iterable[Any]
    """This rank's batches: tensors, alone or in mappings and sequences. Restarted when it ends."""
    loss: Callable[[Any, Any], Any]
    """From the wrapped model and a batch on the device to a scalar tensor."""
    optimizer: Callable[[Any], Any]
    """From the parameters, already on the device, to an optimizer."""
    max_grad_norm: float | None = None
    samples: Callable[[Any], int] | None = None
    """Samples in a batch. The default reads the leading dimension."""
    tokens: Callable[[Any], int] | None = None
    """Real tokens in a batch. The default reads `attention_mask`, or else `input_ids`."""
    flops: Callable[[Any], float] | None = None
    """Floating-point operations in a batch's forward and backward passes, for MFU."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `hwbench(...)` returns. Rates count all ranks; memory is the largest rank's."""

    id: str
    case: Case
    samples_per_second: float
    tokens_per_second: float | None
    mfu: float | None
    peak_memory_bytes: int
    seconds_to_first_step: float
    step_seconds: tuple[tuple[float, ...], ...]
    """The timed steps of each launch."""
    losses: tuple[float, ...]
    """The first launch's loss at each step, from the first step of the warm-up."""
    verdict: str | None
