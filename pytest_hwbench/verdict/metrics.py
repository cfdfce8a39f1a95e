"""Judging each of a case's metrics, by what its declaration says of it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_hwbench import values
from pytest_hwbench.records.judgement import (
    Change,
    Judgement,
    Method,
    MetricJudgement,
    Policy,
    Verdict,
)
from pytest_hwbench.records.measurement import Launch, Measurement
from pytest_hwbench.records.metrics import Observed, observed
from pytest_hwbench.registry.metrics import FIRST_STEP, Metric
from pytest_hwbench.units import quantity
from pytest_hwbench.values import MIN_LAUNCHES
from pytest_hwbench.verdict import speed
from pytest_hwbench.verdict.interval import BOUND_ERROR_RATE, FALSE_ALARM_RATE, Estimate
from pytest_hwbench.verdict.job import JOB_METRICS, TIMED_JOB_METRICS, JobComparison
from pytest_hwbench.verdict.sampling import is_sequential
from pytest_hwbench.verdict.training import Review, quality_change

_WORST_FIRST: tuple[Verdict, ...] = ("regressed", "inconclusive", "machine-slower")


@dataclass(frozen=True)
class Pair:
    """One metric on both sides."""

    old: Observed
    new: Observed
    threshold: float | None

    @property
    def metric(self) -> Metric:
        return self.new.metric

    @property
    def is_comparable(self) -> bool:
        return min(len(self.old.launches), len(self.new.launches)) >= MIN_LAUNCHES

    @property
    def is_exact(self) -> bool:
        return len(set(self.old.launches)) == len(set(self.new.launches)) == 1

    @property
    def is_positive(self) -> bool:
        return min(*self.old.launches, *self.new.launches) > 0

    @property
    def can_fail_by_chance(self) -> bool:
        tested = self.metric.kind in ("time", "amount") and self.threshold is not None
        return tested and self.is_comparable and not self.is_exact


class MetricComparison:
    """All the metrics of two measurements. Those that can fail by chance share one error rate."""

    def __init__(
        self,
        reference: Measurement,
        candidate: Measurement,
        method: Method,
        policy: Policy,
        *,
        shared: bool = False,
    ) -> None:
        """`shared` is whether the launches ran at once, on one core."""
        self._launch_noise = speed.SHARED_LAUNCH_NOISE if shared else speed.LAUNCH_NOISE
        self._server_noise = speed.SHARED_SERVER_NOISE if shared else speed.SERVER_NOISE
        self._sides = reference, candidate
        self._watched = bool(reference.watches and candidate.watches)
        self._judge_speed = speed.judge_stored if method == "stored" else speed.judge_paired
        self._stored = method == "stored"
        unwatched = (side.model_copy(update={"watches": []}) for side in self._sides)
        self._old, new = map(observed, unwatched)
        self.policy = policy.resolved(each.metric for each in new.values())
        self._pairs = {
            name: Pair(self._old[name], each, self.policy.threshold_of(each.metric))
            for name, each in new.items()
            if name in self._old and not (self._watched and name in JOB_METRICS)
        }
        self._added = [
            name
            for name, each in new.items()
            if name not in self._old
            and each.metric.kind in ("time", "amount")
            and self.policy.threshold_of(each.metric) is not None
        ]
        self._tests = 1 + sum(pair.can_fail_by_chance for pair in self._pairs.values())
        self._tests += TIMED_JOB_METRICS * self._watched

    def redefinitions(self) -> list[str]:
        """Describe each metric whose two sides have different units or directions."""
        return [
            f"{name}'s {field} {old!r} -> {new!r}"
            for name, pair in self._pairs.items()
            for field in ("unit", "better")
            for old, new in [(getattr(pair.old.metric, field), getattr(pair.metric, field))]
            if old not in (None, new)
        ]

    def throughput(self) -> Judgement:
        timing = speed.Timing(
            noise=self._launch_noise, tests=self._tests, server_noise=self._server_noise
        )
        return self._judge_speed(*self._sides, self.policy.threshold, self.policy.launches, timing)

    def judge(self, throughput: Judgement) -> tuple[dict[str, MetricJudgement], Review]:
        judged, review = {}, Review(list(self._lost()))
        for name, pair in self._pairs.items():
            if pair.metric.kind == "rate":
                found = self._rate(pair, throughput)
            elif pair.metric.kind == "quality":
                found, more = self._quality(pair)
                review += more
            else:
                found = self._value(pair)
                review += _described(pair, found)
            judged[name] = found.model_copy(update={"reference": pair.old.value})
        for name in self._added:
            judged[name] = MetricJudgement(verdict="no-baseline" if self._stored else "new")
            text = [f"{name} was not compared, since the other side lacks it"]
            review += Review(warnings=text) if self._stored else Review(notes=text)
        if self._watched:
            job = JobComparison(*self._sides, self.policy, stored=self._stored, tests=self._tests)
            found_of_job, more = job.judge()
            return judged | found_of_job, more + review
        if self._sides[1].watches:
            if judged[FIRST_STEP].verdict is None:  # A warm start says nothing of a cold one.
                del judged[FIRST_STEP]
            text = ["the job was not compared, since the other side did not watch it"]
            review += Review(notes=text)
        return judged, review

    def _lost(self) -> Iterator[str]:
        for name in self._sides[0].recorded.keys() - self._pairs.keys():
            if name in self._old and self.policy.threshold_of(self._old[name].metric) is not None:
                yield f"{name} is no longer recorded"

    def _rate(self, pair: Pair, throughput: Judgement) -> MetricJudgement:
        reference, candidate = self._sides
        factor = (pair.new.value / candidate.samples_per_second) / (
            pair.old.value / reference.samples_per_second
        )

        def scaled(change: Change | None) -> Change | None:
            if change is None or math.isclose(factor, 1):
                return change
            return Change(**{name: (1 + x) * factor - 1 for name, x in change})

        return MetricJudgement(
            verdict=throughput.verdict,
            change=scaled(throughput.change),
            adjusted_change=scaled(throughput.adjusted_change),
        )

    def _quality(self, pair: Pair) -> tuple[MetricJudgement, Review]:
        reference, candidate = self._sides
        found = self._amount(pair)
        if reference.recipe != candidate.recipe:
            return MetricJudgement(change=found.change), Review()
        if pair.threshold is not None:
            return found, _described(pair, found)
        review = quality_change(pair.old, pair.new, candidate)
        verdict: Verdict = "regressed" if review.faults else "unchanged"
        return MetricJudgement(verdict=verdict, change=found.change), review

    def _value(self, pair: Pair) -> MetricJudgement:
        if pair.metric.kind == "peak":
            return _peak(pair)
        if not pair.is_comparable:
            return MetricJudgement()
        sides = zip((pair.old, pair.new), self._sides, strict=True)
        complete = all(len(each.launches) == len(side.launches) for each, side in sides)
        if not (
            pair.metric.kind == "time" and pair.metric.better and complete and pair.is_positive
        ):
            return self._amount(pair)
        found = self._time(pair)
        # A time that is equal in every launch is exact, but the machine can still excuse it.
        return self._amount(pair) if pair.is_exact and found.verdict != "machine-slower" else found

    def _time(self, pair: Pair) -> MetricJudgement:
        metric, sign = pair.metric, 1 if pair.metric.better == "higher" else -1

        def log_speed(launch: Launch) -> float:
            return sign * math.log((metric.read and metric.read(launch)) or 1)

        def of_value(change: Change | None) -> Change | None:
            return change if change is None or sign > 0 else speed.as_time(change)

        # A time that grows by 25% is a speed that falls by 20%.
        threshold = pair.threshold or 0
        threshold = threshold if sign > 0 else threshold / (1 + threshold)
        timing = speed.Timing(log_speed, metric.noise, self._tests, self._server_noise)
        found = self._judge_speed(*self._sides, threshold, self.policy.launches, timing)
        verdict = found.verdict
        # It may not follow the probes, as a wait does not. So they excuse, and never accuse.
        if found.change and verdict in _WORST_FIRST and found.change.estimate > -threshold:
            verdict = "unchanged" if found.change.low > -threshold else "inconclusive"
        fails = verdict == "machine-slower" and self.policy.profile == "nightly"
        if fails and found.change and not speed.is_clearly_slower(found.change, threshold):
            verdict = "inconclusive"
        return MetricJudgement(
            verdict=None if pair.threshold is None else verdict,
            change=of_value(found.change),
            adjusted_change=of_value(found.adjusted_change),
        )

    def _amount(self, pair: Pair) -> MetricJudgement:
        """Compare on a linear scale, since an amount may be zero or negative."""
        old, new, scale = pair.old, pair.new, abs(pair.old.value) or 1
        sequential = is_sequential(len(new.launches), self.policy.launches)
        spread = Estimate.of([x / scale for x in new.launches]) - Estimate.of(
            [x / scale for x in old.launches]
        )
        spread = replace(spread, sequential=sequential, tests=self._tests)
        mean = round((new.value - old.value) / scale if pair.is_exact else spread.mean, 12)
        margin = spread.margin(BOUND_ERROR_RATE)
        change = Change(estimate=mean, low=mean - margin, high=mean + margin) if old.value else None
        if pair.threshold is None:
            return MetricJudgement(change=change)
        loss = {"higher": -mean, "lower": mean, None: abs(mean)}[pair.metric.better]
        threshold = pair.threshold if old.value else 0  # Any growth from zero is without bound.
        verdict: Verdict = "unchanged" if loss + margin <= threshold else "inconclusive"
        if loss >= threshold and loss - margin > threshold / 2:
            verdict = "regressed" if loss > spread.margin(FALSE_ALARM_RATE) else "inconclusive"
        elif -loss >= threshold and -loss - margin > threshold / 2:
            verdict = "improved"
        return MetricJudgement(verdict=verdict, change=change)


def _peak(pair: Pair) -> MetricJudgement:
    """The interval spans the launches' extremes."""
    old, new = pair.old, pair.new
    gaps = (
        new.value - old.value,
        min(new.launches) - max(old.launches),
        max(new.launches) - min(old.launches),
    )
    estimate, low, high = (gap / (abs(old.value) or 1) for gap in gaps)
    change = Change(estimate=estimate, low=low, high=high) if old.value else None
    if pair.threshold is None:
        return MetricJudgement(change=change)
    verdict: Verdict = "unchanged"
    if abs(gaps[0]) >= max(pair.threshold * abs(old.value), pair.metric.slack) and low * high > 0:
        verdict = "improved" if (estimate > 0) == (pair.metric.better == "higher") else "regressed"
    return MetricJudgement(verdict=verdict, change=change)


def _described(pair: Pair, found: MetricJudgement) -> Review:
    metric = pair.metric
    if pair.threshold is not None and found.verdict is None:
        return Review(warnings=[f"{metric.name} was not compared: too few launches record it"])
    if pair.threshold is None or found.verdict not in _WORST_FIRST:
        return Review()
    parts = [
        f"{metric.label or metric.name} {quantity(metric.unit, pair.old.value, pair.new.value)}"
    ]
    if (change := found.change) and metric.kind != "peak":
        interval = "" if pair.is_exact else f" ({change.low:+.1%} to {change.high:+.1%})"
        parts.append(f"{change.estimate:+.1%}{interval}")
    text = ", ".join([*parts, f"threshold {pair.threshold * 100:g}%"])
    if found.verdict == "regressed":
        return Review([text])
    return Review(warnings=[f"{text}: {found.verdict}"])


def worst(throughput: Verdict, metrics: dict[str, MetricJudgement]) -> Verdict:
    """A case's verdict. If no metric is worse or in doubt, it is throughput's."""
    verdicts = {each.verdict for each in metrics.values()}
    return next((verdict for verdict in _WORST_FIRST if verdict in verdicts), throughput)


def broken_limits(found: dict[str, Observed], limits: list[str]) -> list[str]:
    """Describe each limit that a metric is beyond. One that the case lacks is passed over."""
    return [
        f"{limit.name} is {each.value:,.7g} {each.metric.unit}".rstrip()
        + f", and the limit is {limit}"
        for limit in map(values.limit, limits)
        if (each := found.get(limit.name)) and not limit.allows(each.value)
    ]
