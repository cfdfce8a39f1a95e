"""Whether a change in speed shows again when both sides are started afresh.

A side's launches are forked from one process. Now and then all of them are several percent slow,
and no number of further launches from that process can tell that from slower code.
"""

import math

from pytest_hwbench.records.judgement import Judgement, MetricJudgement
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.metrics import observed
from pytest_hwbench.verdict.job import JOB_METRICS

_MOST_LUCK = math.log(1.25)


def to_confirm(judgement: Judgement, candidate: Measurement) -> dict[str, float]:
    """The log changes that a verdict rests on, if one process's luck could explain them all."""
    if judgement.verdict not in ("regressed", "improved"):
        return {}
    found = observed(candidate)
    changes = {
        name: _log_change(each)
        for name, each in judgement.metrics.items()
        if each.verdict == judgement.verdict
    }
    could_be_luck = all(
        name in found.keys() - JOB_METRICS
        and found[name].metric.kind in ("rate", "time")
        and 0 < abs(change) < _MOST_LUCK
        for name, change in changes.items()
    )
    return changes if could_be_luck else {}


def is_confirmed(changes: dict[str, float], again: Judgement) -> bool:
    """Whether any of the changes showed again, at half its size or more."""
    return any(
        name in again.metrics and _log_change(again.metrics[name]) / change >= 0.5
        for name, change in changes.items()
    )


def _log_change(judged: MetricJudgement) -> float:
    change = judged.adjusted_change or judged.change
    return math.log1p(change.estimate) if change and change.estimate > -1 else 0
