"""What happened to each case over many nights, and whether the code or the machine did it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import groupby, pairwise
from statistics import median
from typing import Literal, NamedTuple

import numpy as np

from pytest_hwbench.history.archive import Archive
from pytest_hwbench.history.buildup import Contribution, contributions
from pytest_hwbench.history.gaps import SAME_NIGHT, Gap, gaps
from pytest_hwbench.history.outline import NightlyResult
from pytest_hwbench.history.shifts import BLOCK, MIN_RUN, WINDOW, Signal, Values
from pytest_hwbench.records.measurement import Key
from pytest_hwbench.records.results import is_named
from pytest_hwbench.registry.metrics import METRICS
from pytest_hwbench.verdict.speed import PROBE_ERROR, machine_speed, probe_conditions
from pytest_hwbench.verdict.work import work_sizes

MIN_NIGHTS = 2 * MIN_RUN
_LEAST_THRESHOLD = 0.001
_SAME_STEP = 2  # Nights by which two searches may disagree.

Cause = Literal["code", "machine"]


@dataclass(frozen=True)
class ChangePoint:
    """A change of level. Sizes are relative changes in throughput: -0.08 is 8% slower."""

    kind: Literal["step", "creep"]
    cause: Cause
    """`code` is all that the probes don't put down to the machine, packages included."""
    change: float
    adjusted_change: float | None
    """Net of the machine, where the probes can tell."""
    before: NightlyResult
    after: NightlyResult

    @property
    def own_change(self) -> float:
        """What is the cause's doing."""
        if self.cause == "machine" or self.adjusted_change is None:
            return self.change
        return self.adjusted_change


@dataclass(frozen=True)
class Trend:
    """What happened to one case on one machine, over its nights."""

    key: Key
    nights: list[NightlyResult]
    machine: list[float]
    """The machine's log speed each night, around 0."""
    shifts: list[ChangePoint]
    work_changes: list[tuple[NightlyResult, NightlyResult]]
    """Speeds on the two sides of these don't compare."""
    threshold: float
    slowdown: float | None
    """How much slower the code still is than at its best, if by the threshold or more."""
    gap: Gap | None = None
    others: dict[str, "Trend"] = field(default_factory=dict)
    """The trends of the other gated metrics that moved. Their nights' speeds are scores."""
    buildup: list[Contribution] = field(default_factory=list)
    """If the last night regressed against its baseline, the nights that this came from."""

    @property
    def since(self) -> NightlyResult | None:
        """The last night before the losses that `slowdown` adds up."""
        if not self.slowdown:
            return None
        shifts = [shift for shift in self.shifts if shift.cause == "code"]
        if self.work_changes:
            _, first_alike = self.work_changes[-1]
            shifts = [x for x in shifts if x.before.recorded_at >= first_alike.recorded_at]
        level = 1.0
        start = None
        for shift in sorted(shifts, key=lambda shift: shift.before.recorded_at):
            if level == 1:
                start = shift.before
            level = min(1.0, level * (1 + shift.own_change))
        return start

    @property
    def worse_metrics(self) -> list[str]:
        return [name for name, other in self.others.items() if other.slowdown]

    @property
    def is_worse(self) -> bool:
        return bool(self.slowdown or self.worse_metrics or self.buildup)


@dataclass(frozen=True)
class History:
    """The trends of a folder of results, and the cases that have none."""

    archive: Archive
    trends: list[Trend]
    """Worst first."""
    gaps: list[Gap] = field(default_factory=list)
    retired: list[str] = field(default_factory=list)
    """The ids of the cases that were left out on request."""

    @property
    def fails(self) -> bool:
        return any(each.is_worse for each in self.trends) or any(gap.fails for gap in self.gaps)


def history(
    archive: Archive,
    *,
    last: int | None = None,
    threshold: float | None = None,
    retired: Sequence[str] = (),
) -> History:
    """`last` keeps that many of each series' nights. `threshold` replaces each case's own.

    `retired` names cases, files or CPUs that are no longer run. What the newest night ran stays.
    """
    left_out: set[str] = set()

    def stays(case_id: str, key: Key | None, ran_at: datetime | None) -> bool:
        places = case_id.partition("::")[0], key.hardware.cpu if key else None
        named = any(is_named(case_id, name) or name in places for name in retired)
        if not named or (ran_at and archive.newest - ran_at < SAME_NIGHT):
            return True
        left_out.add(case_id)
        return False

    series = archive.series()
    found = gaps(archive, [nights[-1] for nights in series.values()])
    found = [gap for gap in found if stays(gap.id, gap.key, gap.failed_at)]
    gap_of = {gap.key: gap for gap in found}
    trends = []
    for key, nights in series.items():
        if key not in gap_of and not stays(key.id, key, nights[-1].recorded_at):
            continue
        kept = nights[-last:] if last else nights
        others = dict(_metric_trends(kept))
        # With a threshold of its own, a search is not bound by the nights' verdicts.
        buildup = [] if threshold else contributions(kept)
        found_now = trend(kept, threshold)
        trends.append(replace(found_now, gap=gap_of.get(key), others=others, buildup=buildup))
    trends.sort(key=_worst_first)
    return History(archive, trends, found, sorted(left_out))


def _worst_first(each: Trend) -> tuple[float, bool, bool, bool, str]:
    return each.slowdown or 0, not each.is_worse, not each.gap, not each.shifts, each.key.id


def trend(nights: list[NightlyResult], threshold: float | None = None) -> Trend:
    threshold = threshold or nights[-1].threshold
    stretches = [list(group) for _, group in groupby(nights, lambda x: work_sizes(x.work))]
    machine: list[float] = []
    shifts: list[list[ChangePoint]] = []
    for stretch in stretches:
        speeds, blind = _machine_speeds(stretch)
        machine.extend(speeds.tolist())
        shifts.append(list(_shifts(stretch, speeds, blind, threshold)))
    slowdown = _standing(shifts[-1], threshold)
    if slowdown <= -threshold:  # A recovery, too, can be gradual, and then it is no shift.
        seen = _below_best(stretches[-1], speeds, shifts[-1], threshold)
        if seen > slowdown + threshold / 2:
            slowdown = seen
    return Trend(
        key=nights[-1].key,
        nights=nights,
        machine=machine,
        shifts=[shift for found in shifts for shift in found],
        work_changes=[(old[-1], new[0]) for old, new in pairwise(stretches)],
        threshold=threshold,
        slowdown=slowdown if slowdown <= -threshold and not nights[-1].oversubscribed else None,
    )


def _metric_trends(nights: list[NightlyResult]) -> Iterator[tuple[str, Trend]]:
    """Search each metric as throughput is searched, as a positive score in which more is better."""
    for name, latest in nights[-1].metrics.items():
        like = []
        for night in nights:
            metric = night.metrics.get(name)
            if metric and (metric.unit, metric.better) == (latest.unit, latest.better):
                like.append(night)
        values = np.array([night.metrics[name].value for night in like])
        threshold = latest.threshold or 0
        slack = METRICS.all[name].slack if name in METRICS.all else 0
        if np.ptp(values) <= max(slack, threshold / 2 * abs(values).min()):
            continue
        if latest.better == "higher":
            scores = np.exp(_logarithm(values))
            threshold = min(threshold, 0.99)
        else:
            scores = np.exp(-_logarithm(values))
            # A value that grows by 25% is a score that falls by 20%.
            threshold = threshold / (1 + threshold)
        threshold = max(threshold, _LEAST_THRESHOLD)
        scored = [replace(x, samples_per_second=s) for x, s in zip(like, scores, strict=True)]
        found = trend([replace(night, probes={}) for night in scored], threshold)
        # As in a verdict, the probes can excuse a time, and never accuse it.
        if found.slowdown and latest.kind == "time":
            net = trend(scored, threshold)
            if not net.slowdown:
                found = net
        shifts = [
            shift
            for shift in found.shifts
            if abs(shift.after.metrics[name].value - shift.before.metrics[name].value) > slack
        ]
        if shifts:
            worse = any(shift.own_change < 0 for shift in shifts)
            yield name, replace(found, shifts=shifts, slowdown=found.slowdown if worse else None)


def _logarithm(values: Values) -> Values:
    if values.min() > 0:
        return np.log(values)
    # arcsinh is a logarithm that goes through zero.
    least = abs(values[values != 0]).min()
    scaled: Values = 10 * values / least
    return np.arcsinh(scaled)


def _machine_speeds(nights: list[NightlyResult]) -> tuple[Values, list[int]]:
    """The probes' log speed, and the nights across whose start it says nothing.

    A new torch or driver moves the probes along with the training, so there the machine is taken
    to have stayed as it was.
    """

    def conditions(night: NightlyResult) -> object:
        facts = probe_conditions(night.environment, night.probed_apart)
        return facts, night.environment.variables, night.probes.keys()

    # One share for all the nights, since the machine's slowness moves each night's own.
    shares = [night.host_share for night in nights if night.host_share is not None]
    share = median(shares) if shares else None
    speeds: list[float] = []
    starts = [0]
    for _, group in groupby(nights, conditions):
        part = np.array([machine_speed(night.probes, host_share=share) for night in group])
        if speeds:
            part += np.median(speeds[starts[-1] :][-WINDOW:]) - np.median(part[:WINDOW])
            starts.append(len(speeds))
        speeds.extend(part)
    return np.array(speeds) - np.median(speeds), starts[1:]


class _Step(NamedTuple):
    """A step in log speed, as measured and net of the machine."""

    night: int
    size: float
    net_size: float


def _shifts(
    nights: list[NightlyResult], machine: Values, blind: list[int], threshold: float
) -> Iterator[ChangePoint]:
    if len(nights) < MIN_NIGHTS:
        return
    speeds = np.log([night.samples_per_second for night in nights])
    raw, net = Signal.of(speeds), Signal.of(speeds - machine)
    least = -math.log1p(-threshold)

    def shift(
        kind: Literal["step", "creep"], old: int, new: int, size: float, net_size: float
    ) -> ChangePoint | None:
        probed = nights[old].probes and nights[new].probes
        if not probed or (kind == "step" and _near(new, blind)):
            return ChangePoint(kind, "code", math.expm1(size), None, nights[old], nights[new])
        cause = _cause(size, net_size, least)
        if not cause:
            return None
        return ChangePoint(
            kind, cause, math.expm1(size), math.expm1(net_size), nights[old], nights[new]
        )

    # The net series is the quieter on a restless machine, so it dates a step better.
    found = [night for night in net.steps(least / 2) if not _near(night, blind)]
    found += [night for night in raw.steps(least / 2) if not _near(night, found)]
    bounds = [0, *sorted(found), len(nights)]
    steps = [
        _Step(night, raw.size(start, night, end), net.size(start, night, end))
        for start, night, end in zip(bounds, bounds[1:], bounds[2:], strict=False)
    ]
    for step in steps:
        point = shift("step", step.night - 1, step.night, step.size, step.net_size)
        if point:
            yield point

    # Creep is what remains without the steps that a single night would have flagged.
    large = [step for step in steps if max(abs(step.size), abs(step.net_size)) >= least]
    raw = raw.without([(step.night, step.size) for step in large])
    net = net.without([(step.night, step.net_size) for step in large])
    decline = net.decline(least) or raw.decline(least)
    if not decline:
        return
    size, net_size = decline.size_in(raw), decline.size_in(net)
    small = [step for step in steps if step not in large and step.night > decline.start]
    steepest = min((min(step.size, step.net_size) for step in small), default=0)
    if steepest < min(size, net_size) * 2 / 3:
        return  # It is mostly one step, which is already reported.
    creep = shift("creep", decline.start, -1, size, net_size)
    if creep:
        yield creep


def _near(night: int, others: Sequence[int]) -> bool:
    return any(abs(night - other) <= _SAME_STEP for other in others)


def _cause(size: float, net_size: float, least: float) -> Cause | None:
    """As in a verdict, slower code counts even if the machine hides it; faster code doesn't."""
    drift = size - net_size
    beyond_probes = abs(net_size) >= max(least / 2, 2 * PROBE_ERROR * abs(drift))
    matters = abs(net_size) >= min(least, abs(size) / 2)
    if beyond_probes and matters and (net_size < 0 or size >= least / 2):
        return "code"
    if abs(size) < least / 2:
        return None
    return "machine" if abs(drift) >= abs(size) / 2 else "code"


def _standing(shifts: list[ChangePoint], threshold: float) -> float:
    """How far the code is below its best, by the shifts that later ones have not made good."""

    def level_after(changes: Iterable[float]) -> float:
        level = 1.0
        for change in changes:
            level = min(1.0, level * (1 + change))  # A gain sets a new best.
        return level

    own = [shift for shift in shifts if shift.cause == "code"]
    steps = [shift.own_change for shift in own if shift.kind == "step"]
    creep = [shift.own_change for shift in own if shift.kind == "creep"]
    large = [change for change in steps if abs(change) >= threshold]  # Creep includes the others.
    return min(level_after(steps), level_after([*large, *creep])) - 1


def _below_best(
    nights: list[NightlyResult], machine: Values, shifts: list[ChangePoint], threshold: float
) -> float:
    """The latest level against the best one, net of the machine."""
    net = np.log([night.samples_per_second for night in nights]) - machine
    steps = {nights.index(shift.after): shift for shift in shifts if shift.kind == "step"}
    for night, shift in steps.items():
        if shift.cause == "machine":  # What is left of it is the probes' error.
            net[night:] -= math.log1p(shift.adjusted_change or 0)
    levels = [
        np.median(block)
        for run in np.split(net, list(steps))
        for block in np.array_split(run, math.ceil(len(run) / BLOCK))
    ]
    below = math.expm1(levels[-1] - max(levels))
    still_falling = levels[-1] == min(levels[int(np.argmax(levels)) :]) and below <= -threshold
    if still_falling and any(shift.kind == "creep" for shift in shifts):
        return -1.0  # Blocks would only miss the two ends of the slope.
    return below
