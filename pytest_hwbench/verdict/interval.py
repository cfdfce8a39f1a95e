"""Intervals for a change in log throughput that stay valid when looked at after every launch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, variance

from scipy.special import ndtri, stdtrit

from pytest_hwbench.records.judgement import Change
from pytest_hwbench.records.measurement import trim_count

# Each rate is the chance of being wrong at any look up to values.MAX_LAUNCHES.
BOUND_ERROR_RATE = 0.05
FALSE_ALARM_RATE = 0.01 / 50
# Successive looks share most of their data. By simulation, all of them together err no more
# often than this many independent looks would.
_EFFECTIVE_LOOKS = {BOUND_ERROR_RATE: 10, FALSE_ALARM_RATE: 24}


@dataclass(frozen=True)
class Estimate:
    """A mean of log values, with its sampling error."""

    mean: float
    variance: float
    degrees_of_freedom: float
    shared_noise: float = 0.0
    """A deviation that all the launches share, and so do not average out."""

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

    def with_noise(self, deviation: float) -> "Estimate":
        return replace(self, shared_noise=deviation)

    def margin(self, rate: float) -> float:
        sampling = stdtrit(self.degrees_of_freedom, rate / _EFFECTIVE_LOOKS[rate])
        # Shared noise is drawn once, but each look is another chance for it to tip the sum.
        shared = ndtri(rate / 2)
        return math.hypot(sampling * math.sqrt(self.variance), shared * self.shared_noise)

    @property
    def change(self) -> Change:
        margin = min(self.margin(BOUND_ERROR_RATE), 20.0)
        return Change(
            estimate=math.expm1(self.mean),
            low=math.expm1(self.mean - margin),
            high=math.expm1(self.mean + margin),
        )

    @property
    def is_surely_slower(self) -> bool:
        """Sure enough that a run of 50 unchanged cases says so less than once in a hundred."""
        return self.mean + self.margin(FALSE_ALARM_RATE) < 0
