"""One run of a whole job, from a cold start."""

import math

from pydantic import Field, NonNegativeInt, PositiveInt

from pytest_hwbench.records.base import Amount, Record, Seconds
from pytest_hwbench.records.profile import Recompilation

SETTLING_STEPS = 16
"""Memory that is taken within this many steps after the start-up is not growth."""


class Watch(Record):
    """A launch that was followed to its end, or for as long as `--hw-watch` allows."""

    torch_seconds: Amount
    """The CPU time of starting Python and importing torch."""
    set_up_seconds: Amount
    """The rest of the start-up: other imports, building, compiling and the first steps."""
    first_steps: PositiveInt
    """How many steps the start-up includes."""
    step_seconds: list[Amount]
    """Of each later step, with all that lies between it and the step before."""
    ending_seconds: Amount | None = None
    """From the last step to the script's end. None if it had not ended."""
    memory: list[tuple[NonNegativeInt, NonNegativeInt]] = Field(default_factory=list)
    """The bytes in use after some number of the later steps, on the rank that used most."""
    evaluations: NonNegativeInt = 0
    checkpoints: NonNegativeInt = 0
    recompilations: list[Recompilation] = Field(default_factory=list)
    held_back: list[str] = Field(default_factory=list)
    """The addresses that it tried to upload to."""
    error: str | None = None
    """What stopped it early."""
    stalled_seconds: Amount | None = None
    """If that was a step which never ended, how long it was given."""
    probes: dict[str, Seconds] = Field(default_factory=dict)
    apart: bool = False
    """Whether it ran alone, and took turns with neither the other side nor the probes."""

    @property
    def steps(self) -> int:
        return self.first_steps + len(self.step_seconds)

    @property
    def seconds_to_first_step(self) -> float:
        return self.torch_seconds + self.set_up_seconds

    @property
    def seconds(self) -> float:
        return math.fsum([self.seconds_to_first_step, *self.step_seconds, self.ending_seconds or 0])

    @property
    def memory_growth_bytes(self) -> int | None:
        settled = [size for step, size in self.memory if step >= SETTLING_STEPS]
        return max(settled) - settled[0] if settled[1:] else None

    def until(self, count: int) -> "Watch":
        """As if it had been stopped after this many of the later steps."""
        return self.model_copy(
            update={
                "step_seconds": self.step_seconds[:count],
                "ending_seconds": None,
                "memory": [mark for mark in self.memory if mark[0] <= count],
            }
        )
