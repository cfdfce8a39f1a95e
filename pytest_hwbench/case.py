"""The frozen values that pass between a benchmark, the plugin and the workers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_hwbench.layout import Layout, Shape
from pytest_hwbench.names import Scale, Weights
from pytest_hwbench.precisions import Precision
from pytest_hwbench.registry.devices import DEVICES, Device


@dataclass(frozen=True, kw_only=True)
class Case:
    """One combination of a benchmark's parameters, as its factory sees it."""

    device: str = "cpu"
    """The marker's name for the device, such as `a100`."""
    precision: Precision = "fp32"
    """`fp32`, `tf32`, `fp16` or `bf16`."""
    world_size: int = 1
    """The number of ranks over all nodes."""
    batch_size: int = 32
    """Samples in each batch of each data-parallel rank."""
    compile: bool = False
    """Whether the harness uses `torch.compile`."""
    scale: Scale = "small"
    """`small` or `full`: how large a model the factory should build."""
    data: str = "synthetic"
    """`synthetic`, `hub`, or the absolute path of a folder."""
    rank: int = 0
    """The rank of the worker that runs the factory."""
    seed: int = 0
    """The same on every rank. The global generators get `seed + data_parallel_rank`."""
    variant: str | None = None
    """The marker's name for a row of a table of benchmarks."""
    layout: Layout = field(default_factory=Layout)
    """How the model is spread over the ranks."""
    shape: Shape | None = None
    """The GPT that the marker asks for, if any."""
    nodes: int = 1
    """The number of hosts."""
    weights: Weights = "seeded"
    """Whether a model starts from seeded random weights, or from its public checkpoint."""

    @property
    def traits(self) -> Device:
        """What the device declares of itself."""
        return DEVICES[self.device]

    @property
    def backend(self) -> str:
        """`cpu`, `cuda`, `neuron` and so on, whatever the model of the device."""
        return self.traits.backend

    @property
    def static_shapes(self) -> bool:
        """Whether each new input shape costs a compilation."""
        return self.traits.static_shapes

    @property
    def local_world_size(self) -> int:
        """The number of ranks on each node."""
        return self.world_size // self.nodes

    @property
    def local_rank(self) -> int:
        """This rank's place on its node."""
        return self.rank % self.local_world_size

    @property
    def data_parallel_size(self) -> int:
        """The number of groups of ranks that get different batches."""
        return self.world_size // self.layout.group_size

    @property
    def data_parallel_rank(self) -> int:
        """Ranks for which this is equal must be given the same batches."""
        return self.rank // self.layout.group_size

    @property
    def global_micro_batch_size(self) -> int:
        """Samples in one forward pass of all the ranks."""
        return self.batch_size * self.data_parallel_size

    @property
    def global_batch_size(self) -> int:
        """Samples in one optimizer step."""
        return self.global_micro_batch_size * self.layout.accumulation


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
    epoch_samples: int | None = None
    """Samples in an epoch of all the ranks. The default reads the length of `batches`."""
    recipe: str | None = None
    """A name for how the model is trained. Losses are compared only within one recipe."""
    notes: Sequence[str] = ()
    """Sentences for the run's summary, such as which data was found."""


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """What a factory returns to have forward passes timed, with the model's quality beside them."""

    training: Training
    """The model, and how it is trained beforehand, untimed."""
    training_steps: int = 0
    """`--hw-epochs` replaces this."""
    batches: Iterable[Any]
    """This rank's share of the split: finite, iterable again and again, as long on every rank."""
    score: Callable[[Any, Any], Mapping[str, Any]]
    """From the model and a batch to scalar tensors: the mean `loss`, and any sums."""
    metrics: Callable[[Mapping[str, float]], Mapping[str, float]]
    """From the scores, summed over one pass of all the ranks, to figures such as accuracy."""
    samples: Callable[[Any], int] | None = None
    """This and the next three are as in `Training`."""
    tokens: Callable[[Any], int] | None = None
    flops: Callable[[Any], float] | None = None
    epoch_samples: int | None = None
    notes: Sequence[str] = ()
    """Shown in place of the notes of `training`."""


@dataclass(frozen=True, kw_only=True)
class Operation:
    """What a factory returns to have any callable timed. Each call is a step of one sample."""

    run: Callable[..., Any]
    """The callable. Under `compile=True` it is compiled."""
    inputs: Any = ()
    """Its arguments, or a mapping of its keyword arguments. The harness moves and casts them."""
    flops: float | None = None
    """Floating-point operations in one rank's call."""
    bytes: float | None = None
    """Bytes that one rank's call moves."""


@dataclass(frozen=True, kw_only=True)
class Generation:
    """What a factory returns to have generation timed. A step answers one batch of prompts."""

    model: Any
    """A `torch.nn.Module`. The harness moves it, and casts its weights to the case's precision."""
    prompts: Iterable[Any]
    """This rank's batches: token ids of shape (batch, length), alone or under `input_ids`."""
    new_tokens: int = 32
    """How many tokens to generate for each prompt. None ends early."""
    next_token: Callable[[Any, Any, Any], tuple[Any, Any]] | None = None
    """From the model, the latest token ids and a state to the next ids and the next state.

    The first call gets the whole prompts, and None for the state. The default decodes greedily
    with a transformers model and its cache.
    """
    notes: Sequence[str] = ()
    """Sentences for the run's summary."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `hwbench(...)` returns. Rates count all ranks; memory is the largest rank's."""

    id: str
    case: Case
    samples_per_second: float
    tokens_per_second: float | None
    mfu: float | None
    """The share of the devices' peak FLOP/s, if the FLOPs and the peak are known."""
    peak_memory_bytes: int | None
    """None if the device does not report it."""
    seconds_to_first_step: float
    """From a cold start if the job was watched, and otherwise with the libraries imported."""
    step_seconds: tuple[tuple[float, ...], ...]
    """The timed steps of each launch."""
    losses: tuple[float, ...]
    """The first launch's loss at each step, from the first step of the warm-up."""
    verdict: str | None
    """None if nothing was compared."""
    seconds_per_epoch: float | None = None
    """At the measured rate, if an epoch's size is known."""
    cost_per_epoch: float | None = None
    """In dollars, with `--hw-price`."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The value of each named metric that has no field above."""
    simulated: bool = False
    """Whether it ran on a simulated GPU. Its speeds, times and losses are NaN, None or empty.

    A counted case has no speeds or times either, and its counts are in `metrics`.
    """
