"""How many launches are enough."""

from dataclasses import dataclass

from pytest_hwbench.records.judgement import Verdict
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.values import MAX_LAUNCHES, MIN_LAUNCHES

PLAIN_LAUNCHES = 3
BASELINE_LAUNCHES = 16
FEWEST_COMPARED = 5  # so that a comparing run's results can become a usable baseline


def is_sequential(launches: int, exactly: int | None) -> bool:
    """Whether an earlier verdict could have ended a run that has this many launches."""
    return not exactly and launches >= FEWEST_COMPARED


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The rule for when a case has had enough launches."""

    budget_seconds: float
    wanted: int | None = None
    """Launches to take if the budget allows. With None, the verdict decides."""
    exactly: int | None = None
    """Launches to take whatever the budget and the verdict."""

    def seconds_left(self, launches: int, seconds: float) -> float:
        """The most that further launches will take, going by those so far."""
        needed = ((self.exactly or self.wanted or MAX_LAUNCHES) - launches) * seconds / launches
        return max(0, needed if self.exactly else min(needed, self.budget_seconds - seconds))

    def is_over(
        self,
        launches: int,
        seconds: float,
        verdict: Verdict | None,
        unfit: int = 0,
        *,
        earlier: int = 0,
    ) -> bool:
        """Return whether to stop launching. `unfit` launches don't count toward the target.

        `seconds` also covers some `earlier` launches of another kind.
        """
        if self.exactly:
            return launches >= self.exactly
        if launches < MIN_LAUNCHES:
            return False
        with_next = seconds + seconds / (launches + earlier)
        if launches >= MAX_LAUNCHES or with_next > self.budget_seconds:
            return True
        if self.wanted:
            return launches - unfit >= self.wanted or unfit == launches >= FEWEST_COMPARED
        return launches >= FEWEST_COMPARED and verdict != "inconclusive"


def fewest_launches(measurement: Measurement) -> int:
    """For a verdict. Short launches must show their own spread, and a whole job's is assumed."""
    return 1 if measurement.launches[0].stretches else MIN_LAUNCHES


def unfit_for_baseline(measurement: Measurement) -> str | None:
    """Why a measurement can't become a baseline, even without its disturbed launches."""
    if measurement.oversubscribed:
        return "it had more ranks than CPU cores"
    clean = sum(not launch.disturbances for launch in measurement.launches)
    fewest = fewest_launches(measurement)
    if clean >= fewest:
        return None
    found = {text for launch in measurement.launches for text in launch.disturbances}
    cause = f" undisturbed, and there are {clean}: the rest had {' and '.join(sorted(found))}"
    return f"a baseline needs at least {fewest} launch{'es' * (fewest > 1)}{cause if found else ''}"
