"""Error rates from trials in which the truth is known: ours, and those of other tools' rules."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import median

from scipy.stats import mannwhitneyu
from tabulate import tabulate

from pytest_hwbench.records.judgement import Method, Policy, Verdict
from pytest_hwbench.records.measurement import Launch, Measurement
from pytest_hwbench.records.results import CaseResult, Rerun
from pytest_hwbench.reports.wording import bracketed, conditions, percent
from pytest_hwbench.values import MAX_LAUNCHES
from pytest_hwbench.verdict import sharing
from pytest_hwbench.verdict.judge import judge

_DETECTION_RATE = 0.9
_STEP = 0.0025
_ASV_SIGNIFICANCE = 0.002


def _steps(launch: Launch) -> list[float]:
    return [*launch.warmup_seconds, *launch.step_seconds]


def _one_second(launches: list[Launch]) -> list[float]:
    steps = _steps(launches[0])[1:]  # Its own first call sizes the rounds, and is not one of them.
    elapsed = list(itertools.accumulate(steps))
    rounds = bisect.bisect(elapsed, 1.0) + 1
    return steps[: max(5, rounds)]


def _five_of_each(launches: list[Launch]) -> list[float]:
    return [step for launch in launches for step in launch.step_seconds[:5]]


def _window(start: int, count: int) -> Callable[[list[Launch]], list[float]]:
    return lambda launches: _steps(launches[0])[: start + count][-count:]


@dataclass(frozen=True)
class Peer:
    """Another tool's rule for calling a benchmark slower."""

    name: str
    threshold: float | None
    """Its default, if it has one."""
    sample: Callable[[list[Launch]], list[float]]
    """The step times that it would have taken, from two launches."""
    two_sided: bool = False
    tested: bool = False

    def fails(self, before: list[Launch], after: list[Launch], threshold: float) -> bool:
        old, new = self.sample(before), self.sample(after)
        change = median(new) / median(old) - 1
        if self.two_sided:
            change = abs(change)
        if change <= threshold:
            return False
        return not self.tested or bool(mannwhitneyu(old, new).pvalue < _ASV_SIGNIFICANCE)


PEERS = (
    Peer("pytest-benchmark", None, _one_second),
    Peer("TorchBench", 0.07, _window(10, 15), two_sided=True),
    Peer("Megatron-LM", 0.05, _window(5, 16), two_sided=True),
    Peer("asv", 0.10, _five_of_each, tested=True),
)


@dataclass(frozen=True)
class Trial:
    """One run in which the truth is known."""

    case: CaseResult
    seconds: float

    @property
    def sides(self) -> tuple[Measurement, Measurement]:
        comparison, measurement = self.case.comparison, self.case.measurement
        if not (comparison and comparison.reference and measurement):
            raise ValueError(f"{self.case.id} was not compared")
        return comparison.reference, measurement

    def fails_by(self, peer: Peer, threshold: float) -> bool:
        """Peers run one side after the other, so they get launches that followed each other."""
        reference, candidate = self.sides
        return peer.fails(reference.launches[-4:][:2], candidate.launches[-2:], threshold)

    @property
    def rerun(self) -> Rerun | None:
        return self.case.comparison.rerun if self.case.comparison else None

    def would_catch(self, slowdown: float, spare: Rerun | None = None) -> bool:
        """Whether longer steps would be `regressed` by the last look, with this trial's noise.

        A stored trial that passed at once has no rerun, and borrows a `spare` one for its noise.
        """
        method = self.case.comparison.method if self.case.comparison else "stored"
        policy = self.case.policy.model_copy(update={"launches": None})
        verdict = _last_look(*self.sides, method, policy, slowdown)
        if verdict not in ("unchanged", "improved") and (rerun := self.rerun or spare):
            verdict = _last_look(rerun.reference, rerun.candidate, rerun.method, policy, slowdown)
        return verdict == "regressed"


def _last_look(
    reference: Measurement, candidate: Measurement, method: Method, policy: Policy, slowdown: float
) -> Verdict:
    """The verdict on longer steps, with the launches repeated up to the limit.

    That keeps the error of their estimate, which a longer run would shrink.
    """
    reference, candidate = sharing.sides(reference, candidate) or (reference, candidate)
    slower = _repeated(candidate, [_slowed(launch, slowdown) for launch in candidate.launches])
    if method != "stored":
        reference = _repeated(reference, reference.launches)
    return judge(reference, slower, method, policy).verdict


@dataclass(frozen=True)
class Series:
    """The trials of one mode, with and without a planted slowdown."""

    mode: str
    slowdown: float
    unchanged: list[Trial]
    slowed: list[Trial]

    @property
    def threshold(self) -> float:
        return self.unchanged[0].case.policy.threshold

    def smallest_detectable(self) -> float | None:
        """The least added step time, up to 100%, that nine trials in ten would have caught."""
        needed = math.ceil(_DETECTION_RATE * len(self.unchanged))
        spares = itertools.cycle([each.rerun for each in self.unchanged if each.rerun] or [None])
        trials = list(zip(self.unchanged, spares, strict=False))
        for multiple in range(round(self.threshold / _STEP), round(1 / _STEP) + 1):
            if sum(each.would_catch(multiple * _STEP, spare) for each, spare in trials) >= needed:
                return multiple * _STEP
        return None


def _repeated(measurement: Measurement, launches: list[Launch]) -> Measurement:
    many = launches * (MAX_LAUNCHES // len(launches))
    shared = many if measurement.launches == measurement.shared_launches else []
    return measurement.model_copy(update={"launches": many, "shared_launches": shared})


def _slowed(launch: Launch, slowdown: float) -> Launch:
    seconds = [step * (1 + slowdown) for step in launch.step_seconds]
    return launch.model_copy(update={"step_seconds": seconds})


def calibration_report(series: Series) -> str:
    key = series.unchanged[0].sides[1].key
    groups = (series.unchanged, series.slowed)
    ours = [_share(trial.case.verdict == "regressed" for trial in group) for group in groups]
    rows = [["pytest-hwbench", percent(series.threshold), *ours]]
    for peer in PEERS:
        # At its own default, and at our threshold if that is another.
        for threshold in dict.fromkeys([peer.threshold or series.threshold, series.threshold]):
            row = [peer.name, percent(threshold)]
            for group in groups:
                row.append(_share(trial.fails_by(peer, threshold) for trial in group))
            rows.append(row)
    headers = ["rule", "threshold", "false alarms", f"caught {percent(series.slowdown)} slower"]
    smallest = series.smallest_detectable()
    caught = f"{smallest:.2%}" if smallest else "none up to 100%"
    lines = [
        f"{series.mode}: {key.id}{bracketed(conditions(key))}",
        tabulate(rows, headers, disable_numparse=True),
        f"unchanged: {_summary(series.unchanged)}",
        f"slowed:    {_summary(series.slowed)}",
        f"smallest slowdown caught 9 times in 10, estimated from the unchanged trials: {caught}",
    ]
    if series.mode == "stored":
        red = _share(trial.case.outcome == "failed" for trial in series.unchanged)
        lines.append(f"unchanged runs that were red under the nightly profile: {red}")
    return "\n".join(lines)


def _share(outcomes: Iterable[bool]) -> str:
    found = list(outcomes)
    return f"{sum(found)} of {len(found)}"


def _summary(trials: list[Trial]) -> str:
    verdicts = Counter(trial.case.verdict for trial in trials).most_common()
    changes = [trial.case.adjusted_change or trial.case.change for trial in trials]
    added_times = [1 / (1 + change.estimate) - 1 for change in changes if change]
    added = median(added_times or [0])
    return (
        f"{', '.join(f'{count} {verdict}' for verdict, count in verdicts)}; "
        f"median step time {added:+.1%}; median run {median(t.seconds for t in trials):.0f} s"
    )
