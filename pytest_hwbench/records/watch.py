"""The timeline of a launch that was followed as a whole job."""

import math

from pydantic import Field, NonNegativeInt, PositiveInt

from pytest_hwbench.records.base import Amount, Record

SETTLING_STEPS = 16
"""Memory that is taken within this many steps after the start-up is not growth."""


class Watch(Record):
    """A job from its start to its end, or for as long as `--hw-watch` allows."""

    start_up_seconds: Amount
    """Starting, importing, building, compiling and the first steps."""
    first_steps: PositiveInt
    """How many steps the start-up includes."""
    step_seconds: list[Amount]
    """Of each later step, with all that lies between it and the step before."""
    step_samples: list[NonNegativeInt] = Field(default_factory=list)
    step_tokens: list[NonNegativeInt] = Field(default_factory=list)
    """Of each later step, where they are known."""
    skipped_steps: list[NonNegativeInt] = Field(default_factory=list)
    """The places of those that the gradient scaler skipped."""
    timed_steps: PositiveInt | None = None
    """How many steps throughput is limited to, by `--hw-steps`."""
    ending_seconds: Amount | None = None
    """From the last step to the exit of the last process. None if steps were still to come."""
    has_exited: bool = False
    """If not, the ending took at least that long."""
    compared_steps: NonNegativeInt | None = None
    """How many of the later steps the job's time covers, if the other side has no more."""
    compares_ending: bool = True
    memory: list[tuple[NonNegativeInt, NonNegativeInt]] = Field(default_factory=list)
    """The bytes in use after some number of the later steps."""
    evaluations: NonNegativeInt = 0
    checkpoints: NonNegativeInt = 0
    follows_clock: bool = False
    """Whether some of its work came at set times, and so more often per step for being paused."""
    error: str | None = None
    """What stopped it early."""
    stalled_seconds: Amount | None = None
    """If that was a step which never ended, how long it was given."""

    @property
    def steps(self) -> int:
        """All that it took."""
        return self.first_steps + len(self.step_seconds)

    @property
    def compared_step_seconds(self) -> list[float]:
        return self.step_seconds[: self.compared_steps]

    @property
    def compared_ending_seconds(self) -> float:
        return (self.ending_seconds or 0) if self.compares_ending else 0

    @property
    def seconds(self) -> float:
        """The job's time, over the part that both sides have."""
        steps = math.fsum(self.compared_step_seconds)
        return self.start_up_seconds + steps + self.compared_ending_seconds

    @property
    def memory_growth_bytes(self) -> int | None:
        last = len(self.compared_step_seconds)
        settled = [size for step, size in self.memory if SETTLING_STEPS <= step <= last]
        return max(settled) - settled[0] if settled[1:] else None


class Stretches(Record):
    """How coarsely a launch took turns, in each part of its job.

    The machine's drift cancels only between turns. Each figure is the root of the sum of the
    squared seconds that the launch computed for with nothing else in between.
    """

    start_up: Amount
    steps: Amount
    ending: Amount
