"""Intervals for a change in log throughput that stay valid when looked at after every launch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, variance
from typing import Any

from scipy.special import ndtri, stdtrit

from pytest_hwbench.records.judgement import Change
from pytest_hwbench.records.measurement import trim_count

# Each rate is the chance of being wrong at any look up to values.MAX_LAUNCHES.
BOUND_ERROR_RATE = 0.05
FALSE_ALARM_RATE = 0.01 / 50
# Successive looks share most of their data. By simulation, all of them together err no more
# often than this many independent looks would.
_EFFECTIVE_LOOKS = {BOUND_ERROR_RATE: 10, FALSE_ALARM_RATE: 24}
# A few launches say little of their own spread. A prior brings them to this many degrees.
_MODERATED_FREEDOM = 6
# An assumed noise counts for this many degrees of freedom against a smaller spread that is seen.
_ASSUMED_WEIGHT = 2
_ASSUMED_FREEDOM = 30
# Whole jobs are launched a few times at most, and most cases end at the first look.
_WHOLE_JOB_LOOKS = 2


@dataclass(frozen=True)
class Estimate:
    """A mean of log values, with its sampling error."""

    mean: float
    variance: float
    degrees_of_freedom: float
    shared_noise: float = 0.0
    """A deviation that all the launches share, and so do not average out."""
    sequential: bool = True
    """Whether the launches' results decided how many were taken. If not, there is one look."""
    tests: int = 1
    """How many of a case's metrics share its rate of false alarms."""
    is_assumed: bool = False
    """Whether the variance rests on a noise that was assumed."""
    moderated: "Estimate | None" = None
    """The same mean, with the launches' spread pooled with a prior, as in a moderated t-test."""

    @classmethod
    def of(cls, values: Sequence[float], prior_deviation: float | None = None) -> "Estimate":
        """Yuen's trimmed mean, which one disturbed launch in eight can't move."""
        count, trim = len(values), trim_count(len(values))
        kept = sorted(values)[trim : count - trim]
        winsorized = [kept[0]] * trim + kept + [kept[-1]] * trim
        freedom = len(kept) - 1
        plain = cls(
            fmean(kept), variance(winsorized) * (count - 1) / (len(kept) * freedom), freedom
        )
        if prior_deviation is None or freedom >= _MODERATED_FREEDOM:
            return plain
        prior = prior_deviation**2 / len(kept)
        pooled = fmean([plain.variance, prior], [freedom, _MODERATED_FREEDOM - freedom])
        return replace(plain, moderated=cls(plain.mean, pooled, _MODERATED_FREEDOM))

    @classmethod
    def assuming(cls, values: Sequence[float], noise: float) -> "Estimate":
        """The mean of a few launches, or of one, each with about this deviation or more."""
        count, trim = len(values), trim_count(len(values))
        seen = variance(values) if count > 1 else 0
        spread = max(seen, fmean([noise**2, seen], [_ASSUMED_WEIGHT, count - 1]))
        mean = fmean(sorted(values)[trim : count - trim])
        return cls(mean, spread / count, _ASSUMED_FREEDOM, is_assumed=True)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Welch's difference of independent estimates."""
        total = self.variance + other.variance
        weight = sum(side.variance**2 / side.degrees_of_freedom for side in (self, other))
        freedom = total**2 / weight if weight else self.degrees_of_freedom
        moderated = None
        if self.moderated or other.moderated:
            moderated = (self.moderated or self) - (other.moderated or other)
        mean = self.mean - other.mean
        return Estimate(mean, total, freedom, is_assumed=self.is_assumed, moderated=moderated)

    def with_noise(
        self, deviation: float, *, sequential: bool = True, tests: int = 1
    ) -> "Estimate":
        shared: dict[str, Any] = {
            "shared_noise": deviation,
            "sequential": sequential,
            "tests": tests,
        }
        return replace(
            self, **shared, moderated=self.moderated and replace(self.moderated, **shared)
        )

    def margin(self, rate: float) -> float:
        looks = _EFFECTIVE_LOOKS[rate] if self.sequential else 1
        looks = _WHOLE_JOB_LOOKS if self.is_assumed else looks
        rate /= self.tests if rate == FALSE_ALARM_RATE else 1
        sampling = stdtrit(self.degrees_of_freedom, rate / looks)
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
        margin = min(each.margin(FALSE_ALARM_RATE) for each in (self, self.moderated or self))
        return self.mean + margin < 0


def step_noise(launches: Sequence[Sequence[float]]) -> float:
    """The deviation of a launch's total that the scatter of its steps accounts for.

    Every launch times the same batches, so what they all do at one step is not noise.
    """
    steps = list(zip(*launches, strict=False))
    means = map(fmean, steps)
    squares = sum((x - mean) ** 2 for step, mean in zip(steps, means, strict=True) for x in step)
    return math.sqrt(squares / (len(launches) - 1))
