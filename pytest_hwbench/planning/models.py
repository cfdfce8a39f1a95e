"""A GPT's parameters, operations and bytes per device, and the models that have a name."""

import math
from dataclasses import dataclass
from typing import Literal

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.layout import Layout, Shape
from pytest_hwbench.precisions import NUMBER_FORMATS

Recompute = Literal["none", "selective", "full"]
RECOMPUTE: tuple[Recompute, ...] = ("none", "selective", "full")

# Bytes per parameter with Adam, in the order that ZeRO shards them: optimizer, gradients, weights.
_MIXED = (12, 2, 2)
_SINGLE = (8, 4, 4)


def _gpt2(layers: int, hidden: int, heads: int) -> Shape:
    return Shape(layers=layers, hidden=hidden, heads=heads, seq_length=1024, vocab=50257)


NAMED = {
    "gpt2-tiny": _gpt2(4, 256, 4),
    "gpt2-mini": _gpt2(8, 512, 8),
    "gpt2-small": _gpt2(12, 768, 12),
    "gpt2": _gpt2(12, 768, 12),
    "gpt2-medium": _gpt2(24, 1024, 16),
    "gpt2-large": _gpt2(36, 1280, 20),
    "gpt2-xl": _gpt2(48, 1600, 25),
    "gpt3-175b": Shape(layers=96, hidden=12288, heads=96),
    "gpt-530b": Shape(layers=105, hidden=20480, heads=128),
    # From Argonne's Megatron-DeepSpeed study. `_5l` is five of a larger model's layers.
    "gpt125m": Shape(layers=12, hidden=768, heads=16),
    "gpt2_7b": Shape(layers=32, hidden=2560, heads=32),
    "gpt6_7b": Shape(layers=32, hidden=4096, heads=32),
    "gpt33b": Shape(layers=80, hidden=6144, heads=64),
    **{f"gpt145b_{n}l": Shape(layers=n, hidden=12288, heads=96) for n in (2, 4, 5, 6, 8)},
    **{f"gpt1t_{n}l": Shape(layers=n, hidden=25600, heads=160) for n in (1, 2, 4)},
}


@dataclass(frozen=True, kw_only=True)
class Model:
    """Without a shape, attention's operations and the activations are unknown."""

    parameters: int
    seq_length: int
    shape: Shape | None = None

    @classmethod
    def of(cls, shape: Shape) -> "Model":
        """With learned positions, and an output layer tied to the embedding."""
        ends = (shape.vocab + shape.seq_length + 2) * shape.hidden
        parameters = shape.layers * layer_parameters(shape) + ends
        return cls(parameters=parameters, seq_length=shape.seq_length, shape=shape)

    def flops_per_token(self, recompute: Recompute = "none") -> int:
        """A forward pass, a backward pass of twice its cost, and what is computed again."""
        forward, attention = 2 * self.parameters, 0
        if shape := self.shape:
            attention = shape.layers * 4 * shape.seq_length * shape.hidden
            products = shape.layers * 24 * shape.hidden**2 + 2 * shape.hidden * shape.vocab
            forward = products + attention
        return 3 * forward + {"none": 0, "selective": attention, "full": forward}[recompute]


def layer_parameters(shape: Shape) -> int:
    return 12 * shape.hidden**2 + 13 * shape.hidden


@dataclass(frozen=True, kw_only=True)
class Job:
    """A model as it is spread over the devices."""

    model: Model
    gpus: int = 1
    layout: Layout = Layout()  # noqa: RUF009
    pipeline_parallel: int = 1
    micro_batch: int = 1
    global_batch: int | None = None
    recompute: Recompute = "none"
    fused_attention: bool = False

    def __post_init__(self) -> None:
        shape, stages, group = self.model.shape, self.pipeline_parallel, self.layout.group_size
        self.layout.check(self.gpus, shape)
        _check_multiple("--gpus", self.gpus, {"in a group": group, "pipeline stages": stages})
        if shape:
            _check_multiple("--layers", shape.layers, {"pipeline stages": stages})
        elif self.recompute == "selective":
            raise HwbenchError("selective recomputation needs a model's shape, not --parameters")
        if self.global_batch:
            factors = {"data-parallel ranks": self.replicas, "a micro-batch": self.micro_batch}
            _check_multiple("--global-batch", self.global_batch, factors)

    @property
    def replicas(self) -> int:
        return self.gpus // (self.layout.group_size * self.pipeline_parallel)


@dataclass(frozen=True, kw_only=True)
class Memory:
    """The bytes that one device needs, by what they hold."""

    states: int
    """Weights, gradients and the optimizer's state."""
    gathered: int | None = None
    """What ZeRO 3 holds whole: the embedding, and the layer at work."""
    activations: int | None = None

    @property
    def total(self) -> int:
        return self.states + (self.gathered or 0) + (self.activations or 0)


def estimate(job: Job) -> Memory:
    """For mixed precision. A pipeline's figure is that of its first stage."""
    layout, shape = job.layout, job.model.shape
    slices = layout.tensor_parallel * job.pipeline_parallel
    states = sum(_states(job.model.parameters / slices, _MIXED, layout.zero, job.gpus // slices))
    if shape is None:
        return Memory(states=round(states))
    gathered = 0
    if layout.zero == 3 and job.gpus > slices:
        whole = shape.vocab * shape.hidden + layer_parameters(shape)
        gathered = 2 * whole // layout.tensor_parallel
    return Memory(
        states=round(states), gathered=gathered, activations=round(_activations(job, shape))
    )


def least_bytes_per_device(
    shape: Shape, layout: Layout, world_size: int, micro_batch: int, precision: str
) -> int:
    """Less than any implementation needs, short of offloading: with less, a case can't run."""
    half = NUMBER_FORMATS[precision].is_half
    matrices = (12 * shape.layers * shape.hidden + shape.vocab) * shape.hidden
    optimizer, gradients, weights = _states(
        matrices / layout.tensor_parallel,
        _MIXED if half else _SINGLE,
        layout.zero,
        world_size // layout.tensor_parallel,
    )
    # Even a compiler keeps queries, keys, values, attention's output and the MLP's wide tensor.
    kept = 1 if layout.checkpointing else 8
    values = kept * shape.layers * micro_batch * shape.seq_length * shape.hidden
    activations = values * (2 if half else 4) / layout.group_size
    # The backward pass frees the one as it makes the other.
    return int(optimizer + weights + max(gradients, activations))


def _states(parameters: float, widths: tuple[int, ...], zero: int, ranks: int) -> list[float]:
    return [parameters * width / (ranks if i < zero else 1) for i, width in enumerate(widths)]


def _activations(job: Job, shape: Shape) -> float:
    """By the formulas of Korthikanti et al. (2022), in units of bytes a hidden value."""
    layout, stages = job.layout, job.pipeline_parallel
    tensor = layout.tensor_parallel
    along_sequence = tensor if layout.sequence_parallel else 1
    scores = 5 * shape.heads * shape.seq_length / shape.hidden / tensor
    if job.fused_attention:  # It never holds the matrix of scores.
        scores = 0
    rest = 10 / along_sequence + 24 / tensor
    kept, recomputed = {
        "none": (rest + scores, 0),
        "selective": (rest, scores),
        "full": (2 / along_sequence, rest + scores),
    }[job.recompute]
    # A one-forward-one-backward schedule keeps a micro-batch in flight for each stage.
    in_flight = stages
    if job.global_batch:
        in_flight = min(stages, job.global_batch // (job.replicas * job.micro_batch))
    layers = shape.layers // stages * in_flight
    logits = 4 * shape.vocab / tensor if stages == 1 else 0
    tokens = job.micro_batch * shape.seq_length / layout.ulysses
    return tokens * (shape.hidden * (layers * kept + recomputed) + logits)


def _check_multiple(name: str, value: int, factors: dict[str, int]) -> None:
    product = math.prod(factors.values())
    if value % product:
        worked = " x ".join(f"{count} {what}" for what, count in factors.items())
        raise HwbenchError(
            f"{name} {value} is not a multiple of {worked} "
            f"({value} = {value // product} x {product} + {value % product})"
        )
