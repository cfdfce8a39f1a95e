"""Intervals for a change in log throughput that stay valid when looked at after every launch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from scipy.special import ndtri, stdtrit

from pytest_hwbench.records.judgement import Change
from pytest_hwbench.records.measurement import trim_count

MIN_LAUNCHES = 3
MAX_LAUNCHES = 40

# The chance that each bound is wrong at any look up to MAX_LAUNCHES. A wrong upper bound fails
# innocent code, so it is held to 1% in a run of 50 cases. A wrong lower bound misses a slowdown
# that is just at the threshold.
FALSE_ALARM_RATE = 0.01 / 50
MISS_RATE = 0.05
# Successive looks share most of their data. By simulation, all of them together err no more
# often than this many independent looks would.
_LOOKS_AT_HIGH = 20
_LOOKS_AT_LOW = 8


@dataclass(frozen=True)
class Estimate:
    """A mean of log values, with its sampling error."""

    mean: float
    variance: float
    degrees_of_freedom: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        """Yuen's trimmed mean, which one disturbed launch in eight can't move."""
        count, trim = len(values), trim_count(len(values))
        kept = sorted(values)[trim : count - trim]
        winsorized = [kept[0]] * trim + kept + [kept[-1]] * trim
        spread = variance(winsorized) * (count - 1) / (len(kept) * (len(kept) - 1))
        return cls(fmean(kept), spread, len(kept) - 1)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Welch's difference of independent estimates."""
        total = self.variance + other.variance
        weight = sum(side.variance**2 / side.degrees_of_freedom for side in (self, other))
        freedom = total**2 / weight if weight else self.degrees_of_freedom
        return Estimate(self.mean - other.mean, total, freedom)

    def change(self, shared_noise: float) -> Change:
        """The relative change. `shared_noise` is a deviation that launches do not average out."""

        def margin(rate: float, looks: int) -> float:
            sampling = stdtrit(self.degrees_of_freedom, rate / looks) * math.sqrt(self.variance)
            return min(math.hypot(sampling, ndtri(rate) * shared_noise), 20.0)

        return Change(
            estimate=math.expm1(self.mean),
            low=math.expm1(self.mean - margin(MISS_RATE, _LOOKS_AT_LOW)),
            high=math.expm1(self.mean + margin(FALSE_ALARM_RATE, _LOOKS_AT_HIGH)),
        )
