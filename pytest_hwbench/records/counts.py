"""What `--hw-count` stores: a step's work, which holds no time."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt, field_validator

from pytest_hwbench.records.base import Amount, Record
from pytest_hwbench.records.measurement import Observation
from pytest_hwbench.records.profile import Counts
from pytest_hwbench.registry.metrics import ALWAYS_COUNTED

ANY_HOST = "counted on any host"
"""Stands for the CPU in a count's key, so that counts and times never share a baseline."""

Bound = Literal["arithmetic", "memory traffic", "communication", "launches"]


class CardEstimate(Record):
    """What would bound a step on one model of card, and whether it would fit."""

    card: str
    bound: Bound
    shares: dict[Bound, Amount]
    """The time that each would need, over the step's. The host launches beside the card's work."""
    usable_bytes: NonNegativeInt
    fits: bool
    largest_batch: NonNegativeInt | None
    """Per rank. None if the case has no batch."""


class Prediction(Record):
    """The time that a step should take on a card. It decides nothing, and no baseline has it."""

    card: str
    step_seconds: Amount
    low: Amount
    high: Amount
    doubts: list[str] = []
    """What the measurements behind it don't cover. Each has widened the range."""
    cost_per_million_samples: Amount | None = None
    reference_seconds: Amount | None = None
    """The same prediction for the other side."""
    timed_seconds: Amount | None = None
    """What a step really took, if the case has a timed baseline on that card."""


class Count(Observation):
    """One side's counted steps. The figures are rank 0's, per step."""

    task: str = "train"
    simulated: bool
    steps: PositiveInt
    samples: Amount
    tokens: Amount | None = None
    formula_flops: Amount | None = None
    """What the benchmark itself says of a step, for MFU."""
    losses: list[float] = []
    """Only a CPU computes any."""
    notes: list[str] = []
    held_back: list[str] = []
    """The addresses that it tried to upload to."""
    estimates: list[CardEstimate] = []
    """The first is for the key's card."""
    counts: Counts

    @field_validator("counts")
    @classmethod
    def _complete(cls, counts: Counts) -> Counts:
        if lacking := [name for name in ALWAYS_COUNTED if name not in counts.totals]:
            raise ValueError(f"the totals lack {', '.join(lacking)}")
        return counts
