"""What was measured: raw step times, and all that says whether two measurements compare."""

import math
from collections.abc import Sequence
from statistics import fmean, median
from typing import Annotated, Literal, Self

from pydantic import (
    AwareDatetime,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_serializer,
    model_validator,
)

from pytest_hwbench.layout import Layout, Shape
from pytest_hwbench.names import Scale, Weights
from pytest_hwbench.precisions import Precision
from pytest_hwbench.records.base import Amount, Record, Seconds, Value
from pytest_hwbench.records.profile import JobProfile, Profile, Recompilation
from pytest_hwbench.records.watch import Stretches, Watch
from pytest_hwbench.registry.metrics import Direction

POWER_CAP = "power cap"


class Hardware(Record):
    """The kind of machine that a case ran on."""

    device: str
    """The accelerator's model, or `cpu`."""
    memory_gib: PositiveInt | None = None
    cpu: str

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"


class Key(Record):
    """Measurements compare only if their keys are equal."""

    id: str
    scale: Scale
    data: str
    """`synthetic`, `hub`, or `local:` and a folder's name."""
    weights: Weights = "seeded"
    hardware: Hardware
    ignores: tuple[Literal["scale", "data"], ...] = ()
    """What the benchmark never read, and reports leave out. Keys are equal whatever this is."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash((self.id, self.conditions, self.hardware))

    def _identity(self) -> dict[str, object]:
        return dict(self) | {"ignores": ()}

    @property
    def conditions(self) -> tuple[str, ...]:
        """What sets apart the measurements of one case on one kind of hardware."""
        return self.scale, self.data, *([] if self.weights == "seeded" else [self.weights])


class Settings(Record):
    """The parameters of a case."""

    device: str
    precision: Precision
    world_size: PositiveInt
    batch_size: PositiveInt
    compile: bool
    variant: str | None = None
    layout: Layout = Layout()
    shape: Shape | None = None
    nodes: PositiveInt = 1

    @field_serializer("layout", "shape")
    def _whole(self, value: Layout | Shape | None) -> dict[str, object] | None:
        """Pydantic reads a dataclass's unknown fields, but would not write them."""
        return dict(vars(value)) if value else None


class Work(Record):
    """The size of a step. Speeds compare only if this is equal."""

    parameters: NonNegativeInt
    trainable_parameters: NonNegativeInt
    input_shapes: dict[str, list[NonNegativeInt]]
    """Of rank 0's first batch."""
    samples_per_step: NonNegativeInt
    declared_flops: Amount | None = None
    declared_bytes: Amount | None = None
    """What an operation says of one rank's call."""


class Difference(Record):
    """Something that differs between two sides. A side that lacks it has None."""

    name: str
    before: str | None = None
    after: str | None = None
    kind: Literal["package", "switch", "variable", "arguments", "setting", "file", "machine"]
    diff: str | None = None
    """Of a file, which has no values."""

    def __str__(self) -> str:
        if self.kind == "file":
            return self.name
        return f"{self.name} {self.before or 'none'} -> {self.after or 'none'}"


class Environment(Record):
    """Recorded and shown when it differs, but not part of the key."""

    host: str
    kernel: str
    driver: str | None = None
    devices: list[str]
    threads: PositiveInt
    stack: dict[str, str]
    variables: dict[str, str] | None = None
    """Environment variables from an allow-list."""
    switches: dict[str, str] = {}
    """torch's global settings."""
    distributions: dict[str, str] = {}
    """The names that pip knows the stack's packages by, where those are others."""

    def differences_since(self, old: "Environment", *, on_cpu: bool) -> list[Difference]:
        before, now = (each._facts(on_cpu) for each in (old, self))
        # A library that only one side happened to load says nothing.
        names = [name for name in now if name in before]
        if old.variables is not None and self.variables is not None:
            names += sorted(old.variables.keys() ^ self.variables.keys())
        return [
            Difference(
                name=name, before=before.get(name), after=now.get(name), kind=self._kind(name)
            )
            for name in names
            if before.get(name) != now.get(name)
        ]

    def _facts(self, on_cpu: bool) -> dict[str, str | None]:
        machine = {"host": self.host, "kernel": self.kernel, "driver": self.driver}
        devices = {} if on_cpu else {"devices": ",".join(self.devices)}
        chosen = {"threads": str(self.threads), **(self.variables or {}), **self.switches}
        return {**self.stack, **machine, **chosen, **devices}

    def _kind(self, name: str) -> Literal["package", "switch", "variable", "machine"]:
        if name in self.switches:
            return "switch"
        if name in ("host", "kernel", "driver", "devices"):
            return "machine"
        is_variable = name not in self.stack or (name.isupper() and "_" in name)
        return "variable" if is_variable else "package"


class Telemetry(Record):
    """What the devices reported during a launch's timed steps. None is "not supported"."""

    clock_mhz: Amount | None = None
    lowest_clock_mhz: Amount | None = None
    power_watts: Amount | None = None
    """The mean of a device."""
    energy_joules: Amount | None = None
    """Of all the devices together."""
    highest_celsius: float | None = None
    throttle_reasons: list[str] = []
    ecc_errors: NonNegativeInt | None = None
    other_processes: NonNegativeInt | None = None
    lost: bool = False
    """Whether the driver stopped answering."""


class Launch(Record):
    """One set of fresh worker processes. Totals cover all ranks and the timed steps."""

    seconds_to_first_step: Seconds
    warmup_seconds: list[Seconds] = Field(min_length=1)
    settled: bool
    """Whether step times had stopped falling when the warm-up ended."""
    step_seconds: list[Seconds] = Field(min_length=1)
    skipped_seconds: list[Seconds] = []
    """Steps after the warm-up that the gradient scaler skipped. They are in no total."""
    compilations: NonNegativeInt = 0
    """Those that began after the warm-up."""
    recompilations: list[Recompilation] = []
    """The first few of those that compiled a function again."""
    samples: Annotated[int, Field(gt=0, le=10**18)]
    tokens: Annotated[int, Field(ge=0, le=10**18)] | None = None
    deviations: dict[str, Amount] = {}
    """The standard deviation of `samples` and of `tokens` between the timed steps."""
    model_inputs: list[NonNegativeInt] = []
    """The elements in the main input of rank 0's model, in each watched step of the warm-up."""
    model_input_shape: list[NonNegativeInt] = []
    """The shape of that input in the first of those steps."""
    flops: Amount | None = None
    bytes: Amount | None = None
    first_token_seconds: list[Amount] = []
    token_seconds: list[Amount] = []
    """A generation's time to each step's first token, and that of every later token."""
    recorded: dict[str, Value] = {}
    """The benchmark's own metrics."""
    turn_steps: PositiveInt | None = None
    """How many timed steps were taken between two pauses."""
    peak_memory_bytes: Annotated[int, Field(ge=0, le=10**18)] | None
    """None if the device does not report it."""
    losses: list[float]
    """The mean over the ranks, from the first step of the warm-up. A script may show none."""
    probes: dict[str, Seconds] = {}
    """Each probe's mean time."""
    probed_apart: bool = False
    """Whether the probes ran after the launch, and not between its turns."""
    input_seconds: Amount | None = None
    """The part of the timed steps spent waiting for batches, on the rank that waited longest."""
    last_loss: float | None = None
    fallbacks: list[str] = []
    """Operators that ran on the host in the timed steps, for want of a kernel."""
    varying_fallbacks: list[str] = []
    """Those of them that did so in some turns, and not in others."""
    telemetry: Telemetry | None = None
    host_share: Annotated[float, Field(ge=0, le=1)] | None = None
    """On a GPU, the share of the warm-up's time in which the card had no queue of work.

    It is near 1 where the host's speed bounds the case, and near 0 where the card's does.
    """
    computing_share: Annotated[float, Field(ge=0, le=1)] | None = None
    """On a CPU, the share of the timed steps in which the busiest rank computed."""
    watch: Watch | None = None
    """Its whole job. The fields above are then of the steps that both sides have."""
    stretches: Stretches | None = None
    """None for a factory's short launch, whose noise shows in the spread of several."""
    stacks: JobProfile | None = None

    @property
    def disturbances(self) -> list[str]:
        """What makes this launch unfit for a baseline."""
        telemetry = self.telemetry or Telemetry()
        # A busy card runs at its power cap by design.
        throttles = [reason for reason in telemetry.throttle_reasons if reason != POWER_CAP]
        # A whole job may well compile again, for an evaluation or for its last batch.
        expected_compilations = len(self.step_seconds) // 10 if self.watch else 0
        varying = [] if self.watch else self.varying_fallbacks  # An evaluation has its own.
        found = {
            "a compilation among the timed steps": self.compilations > expected_compilations,
            f"a fall-back to the CPU in only some steps ({', '.join(varying)})": varying,
            f"throttling ({', '.join(throttles)})": throttles,
            "ECC errors": telemetry.ecc_errors,
            "another process on the device": telemetry.other_processes,
            "a driver that stopped answering": telemetry.lost,
        }
        return [text for text, present in found.items() if present]

    @property
    def seconds(self) -> float:
        return math.fsum(self.step_seconds)

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds


def trim_count(launches: int) -> int:
    """How many launches at each extreme are left out of a mean: one in eight."""
    return launches // 8


def typical(values: Sequence[float]) -> float:
    """The trimmed geometric mean, by which launches' speeds and times are combined."""
    logs = sorted(math.log(max(value, 1e-9)) for value in values)
    trim = trim_count(len(logs))
    return math.exp(fmean(logs[trim : len(logs) - trim]))


class RecordedMetric(Record):
    """What a benchmark said of a metric of its own."""

    unit: str
    better: Direction | None


class Observation(Record):
    """One side of one case, with the conditions that it ran in."""

    key: Key
    settings: Settings
    recorded_at: AwareDatetime
    commit: str | None = None
    """It ends in `+` if there were uncommitted changes."""
    environment: Environment
    work: Work
    script_arguments: list[str] | None = None
    """Without secrets, and with names for local folders. None for a factory, or if not recorded."""
    precision_seen: str | None = None
    """What a script's matrix products ran in, whatever its case is labelled."""
    methods: dict[str, list[str]] = {}
    """How its figures were measured. A baseline gates only those that are still measured alike."""


class Measurement(Observation):
    """One side's timed launches."""

    peak_flops: Annotated[float, Field(gt=0)] | None = None
    """Of all the devices together, at this precision."""
    task: str = "train"
    epoch_samples: Annotated[int, Field(gt=0, le=10**18)] | None = None
    epochs: Amount | None = None
    """How long it really trained, under `--hw-epochs`."""
    price_per_hour: Amount | None = None
    """Of all the devices together."""
    metrics: dict[str, float] = {}
    """An evaluation's figures."""
    recorded: dict[str, RecordedMetric] = {}
    recipe: str | None = None
    """The factory's name for how it trains. Losses are compared only within one recipe."""
    notes: list[str] = []
    """The factory's sentences on what data it found."""
    samples_declared: bool = False
    """Whether a script's samples were taken from the marker, for want of a DataLoader."""
    samples_from_model: bool = False
    """Whether they were counted at the model's input instead."""
    watch_error: str | None = None
    """Why a watch could not start, in a result from a release that went on without one."""
    held_back: list[str] = []
    """The addresses that its timed launches tried to upload to."""
    profile: Profile | None = None
    profile_error: str | None = None
    oversubscribed: bool = False
    """Whether there were more ranks than CPU cores. Such a measurement is never gated."""
    launches: list[Launch] = Field(min_length=1)
    shared_launches: list[Launch] = []
    """Launches that ran at once with the other side's, on one core. Only their ratio is used."""
    confirmations: list[Launch] = []
    """Whole jobs that were stopped once past the part in which the first launch was slower."""

    @model_validator(mode="after")
    def _probes_agree(self) -> Self:
        if len({frozenset(launch.probes) for launch in self.launches}) > 1:
            raise ValueError("every launch must have the same probes")
        return self

    @property
    def watches(self) -> list[Watch]:
        return [launch.watch for launch in self.launches if launch.watch]

    @property
    def samples_per_second(self) -> float:
        """Total work over total time within a launch; a trimmed geometric mean across them."""
        return typical([launch.samples_per_second for launch in self.launches])

    @property
    def tokens_per_second(self) -> float | None:
        return self.rate([launch.tokens for launch in self.launches])

    @property
    def flops_per_second(self) -> float | None:
        return self.rate([launch.flops for launch in self.launches])

    @property
    def mfu(self) -> float | None:
        achieved = self.flops_per_second
        return achieved / self.peak_flops if achieved and self.peak_flops else None

    @property
    def peak_memory_bytes(self) -> int | None:
        peaks = [x.peak_memory_bytes for x in self.launches if x.peak_memory_bytes is not None]
        return round(median(peaks)) if peaks else None

    @property
    def fallbacks(self) -> set[str]:
        return {operator for launch in self.launches for operator in launch.fallbacks}

    @property
    def host_share(self) -> float | None:
        shares = [x.host_share for x in self.launches if x.host_share is not None]
        return median(shares) if shares else None

    @property
    def seconds_to_first_step(self) -> float:
        """From a cold start if the job was watched, and otherwise with the libraries preloaded."""
        from_cold = [watch.start_up_seconds for watch in self.watches]
        return typical(from_cold or [launch.seconds_to_first_step for launch in self.launches])

    @property
    def step_seconds(self) -> float:
        steps = sum(len(launch.step_seconds) for launch in self.launches)
        return sum(launch.samples for launch in self.launches) / steps / self.samples_per_second

    @property
    def seconds_per_epoch(self) -> float | None:
        return self.epoch_samples and self.epoch_samples / self.samples_per_second

    @property
    def cost_per_epoch(self) -> float | None:
        seconds, price = self.seconds_per_epoch, self.price_per_hour
        return seconds * price / 3600 if seconds and price else None

    @property
    def joules_per_sample(self) -> float | None:
        rate = self.rate([(x.telemetry or Telemetry()).energy_joules for x in self.launches])
        return rate and rate / self.samples_per_second

    @property
    def input_share(self) -> float | None:
        """The share of the timed steps that was spent waiting for batches."""
        waits = [x.input_seconds / x.seconds for x in self.launches if x.input_seconds is not None]
        return min(1.0, fmean(waits)) if waits else None

    def rate(self, totals: list[float | None]) -> float | None:
        """The rate of some work, from each launch's total of it."""
        if None in totals:
            return None
        samples = sum(launch.samples for launch in self.launches)
        return self.samples_per_second * sum(filter(None, totals)) / samples
