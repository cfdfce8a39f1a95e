"""The metrics that a measurement holds, whoever declared them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from pytest_hwbench.records.counts import Count
from pytest_hwbench.records.measurement import Launch, Measurement, RecordedMetric
from pytest_hwbench.registry.metrics import COUNTED, METRICS, THROUGHPUT, Direction, Metric

_TIME_UNITS = re.compile(
    r"\b([nuµm]?s|\w*sec(ond)?s?|min(ute)?s?|h|hours?|[kmg]?hz|[fq]ps)\b", re.I
)
_LOWER_IS_BETTER = re.compile(r"loss|perplexity|ppl|error|wer|cer|mse|rmse|mae|nll|bpb|fid")
_HIGHER_IS_BETTER = re.compile(
    r"accuracy|acc\d*|top\d*|f1|precision|recall|auc|auroc|bleu|rouge\w*|m?iou|map|dice|match"
)


@dataclass(frozen=True)
class Observed:
    """One metric of one measurement."""

    metric: Metric
    value: float
    launches: list[float]
    """Its value in each launch that has one."""


def observed(measurement: Measurement) -> dict[str, Observed]:
    found: dict[str, Observed] = {}
    for metric in _candidates(measurement):
        if metric.name not in found and (each := _observe(metric, measurement)):
            found[metric.name] = each
    return found


def counted(count: Count) -> dict[str, Observed]:
    totals = count.counts.totals
    return {x: Observed(METRICS[x], totals[x], [totals[x]]) for x in COUNTED if x in totals}


def launches_with(metric: Metric, measurement: Measurement) -> list[Launch]:
    """In an older file, only some of the launches have a whole job."""
    watched = [launch for launch in measurement.launches if launch.watch]
    return watched if metric.of_job and watched else measurement.launches


def _candidates(measurement: Measurement) -> Iterator[Metric]:
    for metric in METRICS.all.values():
        if metric.read and measurement.task in (metric.tasks or [measurement.task]):
            unwatched = metric.of_job and not measurement.watches
            yield replace(metric, threshold=None) if unwatched else metric
    for name, said in measurement.recorded.items():
        declared = METRICS.all.get(name)
        own = declared is None or declared.kind == "count"
        yield replace(_own(name, said) if own else METRICS[name], read=_recorded(name))
    for name, value in measurement.metrics.items():
        better, read = _direction(name), _constant(value)
        yield Metric(name=name, unit="", better=better, threshold=None, kind="quality", read=read)


def _observe(metric: Metric, measurement: Measurement) -> Observed | None:
    launches = launches_with(metric, measurement)
    values = [metric.read(launch) if metric.read else None for launch in launches]
    if metric.kind != "rate":
        known = [value for value in values if value is not None]
        return Observed(metric, metric.combine(known), known) if known else None
    rate = measurement.samples_per_second if metric.name == THROUGHPUT else measurement.rate(values)
    rates = [(total or 0) / x.seconds for total, x in zip(values, launches, strict=True)]
    return Observed(metric, rate, rates) if rate else None


def _own(name: str, said: RecordedMetric) -> Metric:
    return Metric(
        name=name,
        unit=said.unit,
        better=said.better,
        threshold="throughput" if said.better else None,
        kind="time" if _TIME_UNITS.search(said.unit) else "amount",
        noise=0.3,  # Nothing is known of it, so a few launches must show their own spread.
    )


def _recorded(name: str) -> Callable[[Launch], float | None]:
    return lambda launch: launch.recorded.get(name)


def _constant(value: float) -> Callable[[Launch], float]:
    return lambda launch: value


def _direction(name: str) -> Direction | None:
    """Which way is better for an evaluation's figure, if its name says."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    if any(map(_LOWER_IS_BETTER.fullmatch, words)):
        return "lower"
    return "higher" if any(map(_HIGHER_IS_BETTER.fullmatch, words)) else None
