"""Judging two watched jobs: their time, their start-up and the growth of their memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, variance

from pytest_hwbench.records.judgement import Change, MetricJudgement, Policy, Verdict
from pytest_hwbench.records.measurement import Measurement, aligned
from pytest_hwbench.records.watch import Watch
from pytest_hwbench.registry.metrics import FIRST_STEP, JOB_SECONDS, MEMORY_GROWTH, METRICS
from pytest_hwbench.units import quantity
from pytest_hwbench.verdict import speed
from pytest_hwbench.verdict.interval import Estimate
from pytest_hwbench.verdict.training import Review

JOB_METRICS = (JOB_SECONDS, FIRST_STEP, MEMORY_GROWTH)
TIMED_JOB_METRICS = 2
MAX_WATCHES = 4
BASELINE_WATCHES = 2
_CONFIRMING_WATCHES = 2
# One or two runs can't show their own spread, so at least this much is assumed: of a whole run,
_RUN_NOISE = 0.02
# of any stretch that one side runs while the other rests, such as a start-up or an evaluation,
_STRETCH_NOISE = 0.1
# and of a run that took turns with nothing.
_APART_NOISE = 0.07
_ASSUMED_FREEDOM = 30

Stretches = Callable[[Watch], list[float]]
"""From a watch to the stretches of it that a metric adds up, besides importing torch."""


def _start_up(watch: Watch) -> list[float]:
    return [watch.set_up_seconds]


def _whole(watch: Watch) -> list[float]:
    return [watch.set_up_seconds, *watch.step_seconds, watch.ending_seconds or 0]


class JobComparison:
    """The watched jobs of two measurements. Both must have some."""

    def __init__(
        self,
        reference: Measurement,
        candidate: Measurement,
        policy: Policy,
        *,
        stored: bool,
        tests: int,
    ) -> None:
        """`tests` is how many of the case's metrics share its rate of false alarms."""
        self._sides = reference, candidate
        self._old, self._new = aligned(reference, candidate)
        self._policy = policy
        self._stored = stored
        self._tests = tests * MAX_WATCHES

    def judge(self) -> tuple[dict[str, MetricJudgement], Review]:
        judged, review = {}, self._endings()
        for name, stretches in ((JOB_SECONDS, _whole), (FIRST_STEP, _start_up)):
            judged[name], found = self._time(name, stretches)
            review += found
        if growth := self._growth():
            judged[MEMORY_GROWTH] = growth[0]
            review += growth[1]
        return judged, review

    def _time(self, name: str, stretches: Stretches) -> tuple[MetricJudgement, Review]:
        metric = METRICS[name]
        before, after = (
            math.exp(fmean(math.log(_total(watch, stretches)) for watch in side))
            for side in (self._old, self._new)
        )
        threshold = self._policy.threshold_of(metric) or 0
        # A time that grows by 25% is a speed that falls by 20%.
        least = max(threshold, metric.slack / before)
        slowdown = least / (1 + least)
        raw, adjusted = self._speeds(stretches)
        verdict = speed.classify(raw, slowdown)
        if adjusted and verdict in ("regressed", "inconclusive"):
            # A job's waits don't follow the probes. So the probes excuse, and never accuse.
            net = speed.with_probes(raw, adjusted, slowdown)
            verdict = verdict if net == "regressed" else net
            if verdict == "machine-slower" and not speed.is_clearly_slower(raw.change, slowdown):
                verdict = (
                    "unchanged"
                    if speed.classify(adjusted, slowdown) == "unchanged"
                    else "inconclusive"
                )
        elif adjusted and verdict == "improved":
            verdict = "improved" if speed.classify(adjusted, slowdown) == verdict else "unchanged"
        if verdict in ("regressed", "machine-slower") and not self._is_confirmed(stretches, least):
            verdict = "inconclusive"
        change = speed.as_time(raw.change)
        found = MetricJudgement(
            verdict=verdict,
            change=change,
            adjusted_change=speed.as_time(adjusted.change) if adjusted else None,
            reference=before,
        )
        steps = f" for {self._new[0].steps:,} steps" if name == JOB_SECONDS else ""
        text = (
            f"{metric.label or name} {quantity('s', round(before, 2), round(after, 2))}{steps}, "
            f"{change.estimate:+.1%} ({change.low:+.1%} to {change.high:+.1%}), "
            f"threshold {threshold * 100:g}%"
        )
        return found, _reviewed(verdict, text)

    def _speeds(self, stretches: Stretches) -> tuple[Estimate, Estimate | None]:
        """The change in log speed, and the same net of the probes, if they may excuse it."""
        old, new = self._old, self._new
        shares_torch = len({watch.torch_seconds for watch in (old[0], new[0])}) == 1

        def noise(watch: Watch) -> float:
            parts = [*stretches(watch), 0 if shares_torch else watch.torch_seconds]
            alone = _STRETCH_NOISE * math.hypot(*parts) / _total(watch, stretches)
            return _RUN_NOISE**2 + alone**2 + _APART_NOISE**2 * watch.apart

        def estimate(values: list[float], assumed: float) -> Estimate:
            spread = max(assumed, variance(values) if values[1:] else 0)
            return Estimate(fmean(values), spread / len(values), _ASSUMED_FREEDOM)

        def logs(side: Sequence[Watch], probes: Sequence[str] = ()) -> list[float]:
            share = self._sides[0].host_share
            machine = [speed.machine_speed(x.probes, probes, share) for x in side]
            return [-math.log(_total(x, stretches)) - m for x, m in zip(side, machine, strict=True)]

        def difference(probes: Sequence[str] = ()) -> Estimate:
            before, after = (estimate(logs(x, probes), fmean(map(noise, x))) for x in (old, new))
            return after - before

        def shared(found: Estimate, deviation: float) -> Estimate:
            return found.with_noise(deviation, sequential=False, tests=self._tests)

        if not self._stored:
            ratios = [b - a for a, b in zip(logs(old), logs(new), strict=True)]
            assumed = fmean(map(noise, old)) + fmean(map(noise, new))
            return shared(estimate(ratios, assumed), speed.SERVER_NOISE), None
        raw = difference()
        probes = [x for x in speed.PROBE_WEIGHTS if all(x in each.probes for each in [*old, *new])]
        if not probes or speed.what_moves_probes(*self._sides):
            return shared(raw, _APART_NOISE), None
        net = difference(probes)
        missed = math.hypot(speed.DRIFT_NOISE, speed.PROBE_ERROR * (raw.mean - net.mean))
        return shared(raw, speed.DRIFT_NOISE), shared(net, missed)

    def _is_confirmed(self, stretches: Stretches, least: float) -> bool:
        """Whether it was slower every time, so that one stall of the machine can't be the cause."""
        old, new = ([_total(x, stretches) for x in side] for side in (self._old, self._new))
        old = [fmean(old)] * len(new) if self._stored else old
        slower = [b > a * (1 + least / 2) for a, b in zip(old, new, strict=True)]
        return len(slower) >= _CONFIRMING_WATCHES and all(slower)

    def _growth(self) -> tuple[MetricJudgement, Review] | None:
        """Growth is often near zero, so its threshold is a share of the other side's peak."""
        metric = METRICS[MEMORY_GROWTH]
        old, new = (
            [x.memory_growth_bytes for x in side if x.memory_growth_bytes is not None]
            for side in (self._old, self._new)
        )
        if not (old and new):
            return None
        before, after = metric.combine(old), metric.combine(new)
        threshold = self._policy.threshold_of(metric) or 0
        allowed = max(metric.slack, threshold * (self._sides[0].peak_memory_bytes or 0))
        least, most = min(new) - max(old), max(new) - min(old)
        verdict: Verdict = "unchanged"
        if after - before >= allowed:
            sure = least >= allowed / 2 and len(new) >= _CONFIRMING_WATCHES
            verdict = "regressed" if sure else "inconclusive"
        elif before - after >= allowed and most < 0:
            verdict = "improved"
        change = None
        if before:
            change = Change(estimate=after / before - 1, low=least / before, high=most / before)
        text = (
            f"{metric.label} {quantity('B', before, after)} in {self._new[0].steps:,} steps, "
            f"threshold {quantity('B', allowed)} more"
        )
        found = MetricJudgement(verdict=verdict, change=change, reference=before)
        return found, _reviewed(verdict, text)

    def _endings(self) -> Review:
        old, new = (side.watches for side in self._sides)
        reached = min(old, key=lambda watch: watch.steps)
        faults, warnings = [], []
        for watch in [x for x in new if x.error][:1]:
            text = f"the job failed after step {watch.steps:,}"
            repeats = sum(bool(x.error) for x in new) >= _CONFIRMING_WATCHES
            if repeats and _gets_past(reached, watch):
                faults.append(f"{text}, and the other side did not: {_cause(watch)}")
            else:
                warnings.append(f"{text}, so the rest was not watched: {_cause(watch)}")
        for watch in [x for x in old if x.error and not any(y.error for y in new)][:1]:
            warnings.append(f"the other side failed after step {watch.steps:,}: {_cause(watch)}")
        return Review(faults, warnings, list(self._notes()))

    def _notes(self) -> Iterator[str]:
        old, new = (side.watches[0] for side in self._sides)
        ended = [x.steps for x in (old, new) if x.ending_seconds is not None]
        if ended and not (old.error or new.error) and min(ended) < max(old.steps, new.steps):
            which = "this script" if new.steps == min(ended) else "the other side's script"
            yield f"{which} ends first, so only the first {min(ended):,} steps were compared"


def is_settled(judged: dict[str, MetricJudgement], watches: Sequence[Watch]) -> bool:
    """Whether the candidate's job has been watched often enough."""
    verdicts = {judged[name].verdict for name in JOB_METRICS if name in judged}
    failures = sum(bool(watch.error) for watch in watches)
    if len(watches) >= MAX_WATCHES or failures >= _CONFIRMING_WATCHES or "regressed" in verdicts:
        return True
    return "inconclusive" not in verdicts and not (failures and watches[-1].error)


def _total(watch: Watch, stretches: Stretches) -> float:
    return max(1e-9, watch.torch_seconds + math.fsum(stretches(watch)))


def _reviewed(verdict: Verdict, text: str) -> Review:
    if verdict == "regressed":
        return Review([text])
    return Review(warnings=[f"{text}: {verdict}"] * (verdict in ("inconclusive", "machine-slower")))


def _gets_past(other: Watch, failed: Watch) -> bool:
    further = other.step_seconds[len(failed.step_seconds) :]
    if other.error or not (further or other.ending_seconds is not None):
        return False
    longest = max([*further, other.ending_seconds or 0])
    return failed.stalled_seconds is None or longest < failed.stalled_seconds / 2


def _cause(watch: Watch) -> str:
    """The last line of an error's traceback, without the worker's output after it."""
    return (watch.error or "").partition("\n--- ")[0].strip().rpartition("\n")[2]
