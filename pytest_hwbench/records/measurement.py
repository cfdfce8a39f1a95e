"""What was measured: raw step times, and all that says whether two measurements compare."""

import math
from statistics import fmean, median
from typing import Annotated, Self

from pydantic import (
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from pytest_hwbench.case import Precision, Scale

Seconds = Annotated[float, Field(ge=1e-9, le=1e9)]
Amount = Annotated[float, Field(ge=0, le=1e30)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Hardware(Record):
    device: str
    """The accelerator's model, or `cpu`."""
    memory_gib: PositiveInt | None = None
    cpu: str


class Key(Record):
    """Measurements compare only if their keys are equal."""

    id: str
    scale: Scale
    data: str
    """`synthetic`, `hub`, or `local:` and a folder's name."""
    hardware: Hardware


class Settings(Record):
    device: str
    precision: Precision
    world_size: PositiveInt
    batch_size: PositiveInt
    compile: bool


class Work(Record):
    """The size of a step. Speeds compare only if this is equal."""

    parameters: NonNegativeInt
    trainable_parameters: NonNegativeInt
    input_shapes: dict[str, list[NonNegativeInt]]
    """Of rank 0's first batch."""
    samples_per_step: NonNegativeInt


class Environment(Record):
    """Recorded and shown when it differs, but not part of the key."""

    host: str
    kernel: str
    driver: str | None = None
    devices: list[str]
    threads: PositiveInt
    stack: dict[str, str]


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
    samples: Annotated[int, Field(gt=0, le=10**18)]
    tokens: Annotated[int, Field(ge=0, le=10**18)] | None = None
    flops: Amount | None = None
    peak_memory_bytes: Annotated[int, Field(ge=0, le=10**18)]
    losses: list[float] = Field(min_length=1)
    """The mean over the ranks, from the first step of the warm-up."""
    probes: dict[str, Seconds] = {}
    """Each probe's mean time."""
    probed_apart: bool = False
    """Whether the probes ran after the launch, and not between its turns."""

    @property
    def seconds(self) -> float:
        return math.fsum(self.step_seconds)

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds


def trim_count(launches: int) -> int:
    """How many launches at each extreme are left out of a mean: one in eight."""
    return launches // 8


class Measurement(Record):
    key: Key
    settings: Settings
    recorded_at: AwareDatetime
    commit: str | None = None
    environment: Environment
    work: Work
    peak_flops: Annotated[float, Field(gt=0)] | None = None
    """Of all the devices together, at this precision."""
    launches: list[Launch] = Field(min_length=1)

    @model_validator(mode="after")
    def _probes_agree(self) -> Self:
        if len({frozenset(launch.probes) for launch in self.launches}) > 1:
            raise ValueError("every launch must have the same probes")
        return self

    @property
    def samples_per_second(self) -> float:
        """Total work over total time within a launch; a trimmed geometric mean across them."""
        logs = sorted(math.log(launch.samples_per_second) for launch in self.launches)
        trim = trim_count(len(logs))
        return math.exp(fmean(logs[trim : len(logs) - trim]))

    @property
    def tokens_per_second(self) -> float | None:
        return self._rate([launch.tokens for launch in self.launches])

    @property
    def flops_per_second(self) -> float | None:
        return self._rate([launch.flops for launch in self.launches])

    @property
    def mfu(self) -> float | None:
        achieved = self.flops_per_second
        return achieved / self.peak_flops if achieved and self.peak_flops else None

    @property
    def peak_memory_bytes(self) -> int:
        return round(median(launch.peak_memory_bytes for launch in self.launches))

    @property
    def seconds_to_first_step(self) -> float:
        return median(launch.seconds_to_first_step for launch in self.launches)

    def _rate(self, totals: list[float | None]) -> float | None:
        if None in totals:
            return None
        samples = sum(launch.samples for launch in self.launches)
        return self.samples_per_second * sum(filter(None, totals)) / samples
