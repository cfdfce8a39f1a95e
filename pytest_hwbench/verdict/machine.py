"""Whether a slower machine is only swinging as it always has, or has something wrong with it.

A baseline's launches all ran within a minute, so they can't show that swing. Earlier runs can.
"""

import math
from collections.abc import Iterator, Sequence
from datetime import date
from itertools import pairwise
from statistics import fmean, median

from pytest_hwbench.records.judgement import Judgement, MachineState
from pytest_hwbench.records.machines import MachineRun
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.verdict.speed import machine_speed

LEARNING_RUNS = 5
_PERSISTING_DAYS = 3
_PERSISTING_DEVIATIONS = 4
_LEAST_SWING = 0.005
_MOST_MARGIN = 0.22


def speed_of(measurement: Measurement) -> float:
    return fmean(machine_speed(launch.probes) for launch in measurement.launches)


def state(
    past: Sequence[MachineRun],
    baseline: Measurement,
    candidate: Measurement,
    judgement: Judgement,
    threshold: float,
) -> MachineState:
    """`past` has the runs whose probes ran under the same conditions as the candidate's."""
    if faults := list(_faults(baseline, candidate)):
        return MachineState(standing="fault", evidence=f"its driver reports {' and '.join(faults)}")
    usual = [run for run in past if run.is_usual]
    if len(usual) < LEARNING_RUNS or not judgement.probe_changes:
        known = f"{len(usual)} of the {LEARNING_RUNS} runs that it takes"
        return MachineState(standing="unknown", evidence=f"its range is not known yet ({known})")

    then, now, least = speed_of(baseline), speed_of(candidate), -math.log1p(-threshold)
    low = min(then, *(run.slowest for run in usual))
    high = max(then, *(run.typical for run in usual))
    # The runs so far have not seen the ends of the range, least of all when they are few.
    unseen = (high - low) * (1 / 4 + 3 / len(usual))
    margin = max(least, min(unseen, _MOST_MARGIN))
    span = (
        f"its last {len(usual)} runs were from {math.expm1(low - then):+.0%} to "
        f"{math.expm1(high - then):+.0%} of the baseline's speed"
    )
    # A fault may slow the training and not the probes, as a bad link or a slow disk does.
    measured = judgement.parts.machine if judgement.parts else None
    fall = -math.log1p(measured.high) if measured else 0
    if now < low - margin or fall > high - low + margin:
        return MachineState(standing="outside", evidence=f"that is outside its range: {span}")
    today = MachineRun(at=candidate.recorded_at, slowest=now, typical=now)
    if days := _persisting_days([*past, today], then, least):
        return MachineState(standing="persists", evidence=f"it has been slower for {days} days")
    return MachineState(standing="usual", evidence=f"that is within its range: {span}")


def _faults(baseline: Measurement, candidate: Measurement) -> Iterator[str]:
    old, new = (
        [launch.telemetry for launch in side.launches if launch.telemetry]
        for side in (baseline, candidate)
    )
    before, now = ({why for each in side for why in each.throttle_reasons} for side in (old, new))
    if now - before:
        yield f"new throttling ({', '.join(sorted(now - before))})"
    if any(each.ecc_errors for each in new):
        yield "ECC errors"
    if any(each.lost for each in new):
        yield "a device that stopped answering"


def _persisting_days(runs: Sequence[MachineRun], baseline: float, least: float) -> int:
    """For how many days it has stayed slower than its swing from day to day explains, or 0.

    Days are counted, since the runs of one afternoon share their neighbours.
    """
    by_day: dict[date, list[float]] = {}
    for run in runs:
        by_day.setdefault(run.at.date(), []).append(run.typical)
    earlier = [median(speeds) for speeds in by_day.values()]
    # The largest move is left out, since it may be the very fall that is in question.
    moves = sorted(abs(after - before) for before, after in pairwise(earlier))[:-1]
    slow = []
    while earlier and earlier[-1] <= baseline - least:
        slow.append(earlier.pop())
    if len(slow) < _PERSISTING_DAYS or len(by_day) < LEARNING_RUNS:
        return 0
    reference = [baseline, *earlier]
    swing = max(_LEAST_SWING, math.hypot(*moves) / math.sqrt(len(moves)))
    chance = swing * math.sqrt(1 / len(slow) + 1 / len(reference))
    is_sure = fmean(reference) - fmean(slow) > _PERSISTING_DEVIATIONS * chance
    return len(slow) if is_sure else 0
