"""Speed-up and efficiency by world size."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_hwbench.records.measurement import Key, Measurement
from pytest_hwbench.records.results import CaseResult


@dataclass(frozen=True)
class Point:
    """A case's throughput at one world size."""

    world_size: int
    samples_per_second: float
    speedup: float
    """Over the smallest world size that was measured."""
    efficiency: float


@dataclass(frozen=True)
class Series:
    """A case's throughput at each world size."""

    name: str
    key: Key
    points: list[Point]
    measurements: list[Measurement]


def scaling_series(cases: Sequence[CaseResult]) -> list[Series]:
    """One for each case that ran at several world sizes, with the same batch a rank."""
    groups: dict[tuple[Key, int], dict[int, Measurement]] = defaultdict(dict)
    measurements = [case.measurement for case in cases if case.measurement]
    # A world size that ran on several numbers of nodes is shown on the fewest.
    for each in sorted(measurements, key=lambda each: -each.settings.nodes):
        if not each.oversubscribed:
            size = each.settings.world_size
            name = re.sub(rf"-ws{size}\b|-nodes\d+\b", "", each.key.id)
            groups[each.key.model_copy(update={"id": name}), each.settings.batch_size][size] = each
    return [
        Series(key.id, key, _points(group), list(group.values()))
        for (key, _), group in sorted(groups.items(), key=lambda item: item[0][0].id)
        if len(group) > 1
    ]


def _points(group: dict[int, Measurement]) -> list[Point]:
    rates = {size: group[size].samples_per_second for size in sorted(group)}
    least = min(rates)
    return [
        Point(size, rate, rate / rates[least], rate / rates[least] * least / size)
        for size, rate in rates.items()
    ]
