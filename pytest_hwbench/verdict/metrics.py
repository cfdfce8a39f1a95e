"""Judging each of a case's metrics, by what its declaration says of it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from pytest_hwbench import values
from pytest_hwbench.records import methods
from pytest_hwbench.records.judgement import (
    Change,
    Judgement,
    Method,
    MetricJudgement,
    Policy,
    Verdict,
)
from pytest_hwbench.records.measurement import Launch, Measurement
from pytest_hwbench.records.metrics import Observed, launches_with, observed
from pytest_hwbench.registry.metrics import FIRST_STEP, JOB_SECONDS, METRICS, THROUGHPUT, Metric
from pytest_hwbench.units import quantity
from pytest_hwbench.values import MIN_LAUNCHES
from pytest_hwbench.verdict import noise, speed
from pytest_hwbench.verdict.interval import BOUND_ERROR_RATE, FALSE_ALARM_RATE, Estimate
from pytest_hwbench.verdict.rerun import WORST_FIRST, Settling
from pytest_hwbench.verdict.sampling import is_sequential
from pytest_hwbench.verdict.training import Review, quality_change
from pytest_hwbench.verdict.whole_jobs import CONFIRMING_LAUNCHES, is_confirmed
from pytest_hwbench.verdict.work import work_changes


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
        is_steady = len(set(self.old.launches)) == len(set(self.new.launches)) == 1
        return is_steady and len(self.new.launches) > 1

    @property
    def is_positive(self) -> bool:
        return min(*self.old.launches, *self.new.launches) > 0

    @property
    def can_fail_by_chance(self) -> bool:
        tested = self.metric.kind in ("time", "amount") and self.threshold is not None
        return tested and (self.metric.of_job or (self.is_comparable and not self.is_exact))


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
        settling: Settling | None = None,
    ) -> None:
        """`shared` is whether the launches ran at once, on one core."""
        self._settling = settling
        self._is_other_work = policy.expects_other_work and bool(work_changes(reference, candidate))
        # Samples of another length are other work, and tokens are not.
        self._in_tokens = policy.expects_other_work and all(
            side.tokens_per_second for side in (reference, candidate)
        )
        self._launch_noise = speed.SHARED_LAUNCH_NOISE if shared else speed.LAUNCH_NOISE
        self._server_noise = speed.SHARED_SERVER_NOISE if shared else speed.SERVER_NOISE
        self._sides = reference, candidate
        self._on_cpu = candidate.key.hardware.is_cpu
        self._judge_speed = speed.judge_stored if method == "stored" else speed.judge_paired
        self._stored = method == "stored"
        self._old, new = map(observed, self._sides)
        self.policy = policy.resolved(each.metric for each in new.values())
        self._one_is_unwatched = bool(reference.watches) != bool(candidate.watches)
        if self._one_is_unwatched:  # A warm start says nothing of a cold one.
            new = {name: each for name, each in new.items() if not each.metric.of_job}
        unlike = methods.unlike(reference.methods, candidate.methods)
        self.ungated = [x for x in new if x in self._old and _is_unlike(new[x].metric, unlike)]
        """The metrics that the two sides measured in different ways."""
        self._pairs = {
            name: Pair(self._old[name], each, self._threshold_of(each.metric))
            for name, each in new.items()
            if name in self._old and name not in self.ungated
        }
        self._added = [
            name
            for name, each in new.items()
            if name not in self._old
            and each.metric.kind in ("time", "amount")
            and self.policy.threshold_of(each.metric) is not None
        ]
        self._tests = 1 + sum(pair.can_fail_by_chance for pair in self._pairs.values())

    def _threshold_of(self, metric: Metric) -> float | None:
        """Two commands may trade memory or start-up for speed, or take other steps."""
        policy = self.policy
        is_speed = metric.kind == "rate" or (metric.name == JOB_SECONDS and not self._is_other_work)
        is_gated = is_speed or metric.name in policy.thresholds or not policy.expects_other_work
        return policy.threshold_of(metric) if is_gated else None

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
        if THROUGHPUT in self.ungated:
            return Judgement(verdict="inconclusive")
        timing = speed.Timing(
            noise=self._launch_noise,
            tests=self._tests,
            server_noise=self._server_noise,
            assumed_noise=partial(noise.of_throughput, on_cpu=self._on_cpu),
        )
        if self._in_tokens:
            timing = replace(timing, speed=lambda x: math.log((x.tokens or 1) / x.seconds))
        found = self._judge_speed(*self._sides, self.policy.threshold, self.policy.launches, timing)
        if self._settling and (paired := self._paired(THROUGHPUT)):
            return self._settling.settled(found, *paired, self.policy.threshold)
        return found

    def _paired(self, name: str) -> tuple[Change, Verdict] | None:
        """What a rerun of the baseline's commit found of a metric."""
        found = self._settling.paired.metrics.get(name) if self._settling else None
        return (found.change, found.verdict) if found and found.change and found.verdict else None

    def judge(self, throughput: Judgement) -> tuple[dict[str, MetricJudgement], Review]:
        judged, review = {}, Review(list(self._lost()))
        for name, pair in self._pairs.items():
            if pair.metric.kind == "quality":
                found, more = self._quality(pair)
            else:
                is_rate = pair.metric.kind == "rate"
                found = self._rate(pair, throughput) if is_rate else self._value(pair)
                found, more = self._held_to_a_second_launch(pair, found)
                paired = self._paired(name)
                if paired and found.verdict == "inconclusive" and pair.metric.kind == "amount":
                    found = found.model_copy(update={"verdict": paired[1]})
                more += Review() if is_rate else _described(pair, found, is_settled=bool(paired))
            judged[name] = found.model_copy(update={"reference": pair.old.value})
            review += more
        for name in self.ungated:
            remark = "the baseline's release measured it in another way"
            judged[name] = MetricJudgement(reference=self._old[name].value, remark=remark)
        for name in self._added:
            judged[name] = MetricJudgement(verdict="no-baseline" if self._stored else "new")
            text = [f"{name} was not compared, since the other side lacks it"]
            review += Review(warnings=text) if self._stored else Review(notes=text)
        if self._one_is_unwatched and self._sides[1].watches:
            text = ["the job was not compared, since the other side did not watch it"]
            review += Review(notes=text)
        return judged, review

    def _held_to_a_second_launch(
        self, pair: Pair, found: MetricJudgement
    ) -> tuple[MetricJudgement, Review]:
        """One launch may pass a metric. Any other verdict needs a second that shows the same."""
        name, change = pair.metric.name, found.change
        is_seen_again = len(pair.new.launches) >= CONFIRMING_LAUNCHES or self._settling
        if is_seen_again or pair.threshold is None:
            return found, Review()
        is_sure = found.verdict == "regressed"
        if is_sure and pair.metric.kind != "peak" and is_confirmed(name, *self._sides):
            return found, Review()
        if found.verdict == "improved" and pair.metric.kind != "rate":
            return found, Review()  # Only throughput makes a case `improved`.
        worse_by = change.estimate * (-1 if pair.metric.better == "higher" else 1) if change else 0
        is_suspect = found.verdict == "inconclusive" and worse_by >= pair.threshold
        if not (is_suspect or found.verdict in ("regressed", "improved", "machine-slower")):
            return found, Review()
        held = found.model_copy(update={"verdict": "inconclusive", "is_sure": is_sure})
        return held, Review(unconfirmed=[name])

    def _lost(self) -> Iterator[str]:
        for name in self._sides[0].recorded.keys() - self._pairs.keys() - set(self.ungated):
            if name in self._old and self.policy.threshold_of(self._old[name].metric) is not None:
                yield f"{name} is no longer recorded"

    def _rate(self, pair: Pair, throughput: Judgement) -> MetricJudgement:
        reference, candidate = self._sides
        judged = "tokens_per_second" if self._in_tokens else THROUGHPUT
        factor = (pair.new.value / getattr(candidate, judged)) / (
            pair.old.value / getattr(reference, judged)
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
        metric = pair.metric
        if metric.kind == "peak":
            return _peak(pair, self._old.get(metric.share_of or metric.name, pair.old).value)
        sides = zip((pair.old, pair.new), self._sides, strict=True)
        complete = all(len(x.launches) == len(launches_with(metric, side)) for x, side in sides)
        if metric.of_job and complete and pair.is_positive and self._has_assumed_noise(metric):
            return self._time(pair)
        if not pair.is_comparable:  # If every launch has it, more of them will settle it.
            is_open = complete and pair.threshold is not None
            return MetricJudgement(verdict="inconclusive" if is_open else None)
        if not (
            pair.metric.kind == "time" and pair.metric.better and complete and pair.is_positive
        ):
            return self._amount(pair)
        found = self._time(pair)
        # A time that is equal in every launch is exact, but the machine can still excuse it.
        is_excused = found.verdict == "machine-slower" or self._paired(metric.name)
        return self._amount(pair) if pair.is_exact and not is_excused else found

    def _assumed_noise(self, metric: Metric) -> Callable[[Launch], float | None]:
        if metric.name == JOB_SECONDS:
            return partial(noise.of_job, on_cpu=self._on_cpu)
        return noise.of_start_up if metric.name == FIRST_STEP else lambda launch: None

    def _has_assumed_noise(self, metric: Metric) -> bool:
        return all(self._assumed_noise(metric)(launches_with(metric, x)[0]) for x in self._sides)

    def _time(self, pair: Pair) -> MetricJudgement:
        metric, sign = pair.metric, 1 if pair.metric.better == "higher" else -1

        def log_speed(launch: Launch) -> float:
            return sign * math.log((metric.read and metric.read(launch)) or 1)

        def of_value(change: Change | None) -> Change | None:
            return change if change is None or sign > 0 else speed.as_time(change)

        # A time that grows by 25% is a speed that falls by 20%.
        threshold = max(pair.threshold or 0, metric.slack / pair.old.value)
        threshold = threshold if sign > 0 else threshold / (1 + threshold)
        timing = speed.Timing(
            log_speed, metric.noise, self._tests, self._server_noise, self._assumed_noise(metric)
        )
        old, new = (
            x.model_copy(update={"launches": launches_with(metric, x)}) for x in self._sides
        )
        found = self._judge_speed(old, new, threshold, self.policy.launches, timing)
        verdict = found.verdict
        # It may not follow the probes, as a wait does not. So they excuse, and never accuse.
        if found.change and verdict in WORST_FIRST and found.change.estimate > -threshold:
            verdict = "unchanged" if found.change.low > -threshold else "inconclusive"
        fails = verdict == "machine-slower" and self.policy.profile == "nightly"
        if fails and found.change and not speed.is_clearly_slower(found.change, threshold):
            verdict = "inconclusive"
        if self._settling and (paired := self._paired(metric.name)):
            code = paired[0] if sign > 0 else speed.as_time(paired[0])
            stored = found.model_copy(update={"verdict": verdict})
            found = self._settling.settled(stored, code, paired[1], threshold)
            verdict = found.verdict
        return MetricJudgement(
            verdict=None if pair.threshold is None else verdict,
            change=of_value(found.change),
            adjusted_change=of_value(found.adjusted_change),
            remark=_why_it_passes(pair, metric.slack) if verdict == "unchanged" else None,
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


def _is_unlike(metric: Metric, unlike: set[str]) -> bool:
    if methods.STEPS in unlike:  # Each side then went another distance through the job.
        return True
    return metric.name in unlike or (metric.kind in ("rate", "time") and methods.PAUSES in unlike)


def _why_it_passes(pair: Pair, floor: float) -> str | None:
    """Of a metric that grew by more than its threshold, and by less than its floor."""
    growth = pair.new.value - pair.old.value
    if pair.threshold is None or not pair.threshold * abs(pair.old.value) < growth < floor:
        return None
    return f"it grew by less than {quantity(pair.metric.unit, floor)}"


def _peak(pair: Pair, whole: float) -> MetricJudgement:
    """The interval spans the launches' extremes. The threshold is a share of the `whole`."""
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
    floor = max(pair.threshold * abs(whole), pair.metric.slack)
    if abs(gaps[0]) >= floor and low * high > 0:
        verdict = "improved" if (estimate > 0) == (pair.metric.better == "higher") else "regressed"
    return MetricJudgement(verdict=verdict, change=change, remark=_why_it_passes(pair, floor))


def _described(pair: Pair, found: MetricJudgement, *, is_settled: bool = False) -> Review:
    metric = pair.metric
    if pair.threshold is not None and found.verdict is None:
        return Review(warnings=[f"{metric.name} was not compared: too few launches record it"])
    if pair.threshold is None or found.verdict not in WORST_FIRST:
        return Review()
    before = before_of(metric, pair.new.value, found) or pair.old.value
    parts = [f"{metric.label or metric.name} {quantity(metric.unit, before, pair.new.value)}"]
    if (change := found.change) and metric.kind != "peak":
        interval = "" if pair.is_exact else f" ({change.low:+.1%} to {change.high:+.1%})"
        parts.append(f"{change.estimate:+.1%}{interval}")
    if is_settled and (own := found.adjusted_change) and found.verdict != "machine-slower":
        parts.append(f"{own.estimate:+.1%} ({own.low:+.1%} to {own.high:+.1%}) net of the machine")
    whole = f" of the {METRICS[metric.share_of].label}" if metric.share_of else ""
    text = ", ".join([*parts, f"threshold {pair.threshold * 100:g}%{whole}"])
    if found.verdict == "regressed":
        return Review([text])
    return Review(warnings=[f"{text}: {found.verdict}"])


def before_of(metric: Metric, value: float, found: MetricJudgement) -> float | None:
    """The other side's speed or time, such that the two values show the stated change."""
    change = found.change
    is_estimate = change and change.low != change.high and change.estimate > -1
    if metric.kind in ("rate", "time") and change and is_estimate and value > 0:
        return float(f"{value / (1 + change.estimate):.12g}")
    return found.reference


def worst(throughput: Verdict, metrics: dict[str, MetricJudgement]) -> Verdict:
    """A case's verdict. If no metric is worse or in doubt, it is throughput's."""
    verdicts = {each.verdict for each in metrics.values()}
    return next((verdict for verdict in WORST_FIRST if verdict in verdicts), throughput)


def broken_limits(found: dict[str, Observed], limits: list[str]) -> list[str]:
    """Describe each limit that a metric is beyond. One that the case lacks is passed over."""
    return [
        f"{limit.name} is {each.value:,.7g} {each.metric.unit}".rstrip()
        + f", and the limit is {limit}"
        for limit in map(values.limit, limits)
        if (each := found.get(limit.name)) and not limit.allows(each.value)
    ]
