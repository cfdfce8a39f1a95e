"""Gathering what a launch's ranks gave to `record`."""

from collections import defaultdict
from statistics import fmean

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.recording import Recorded
from pytest_hwbench.records.measurement import RecordedMetric
from pytest_hwbench.registry.metrics import METRICS


class RecordedValues:
    """One launch's own metrics: the mean in its timed steps, or else the last value."""

    def __init__(self) -> None:
        self.metrics: dict[str, RecordedMetric] = {}
        self._last: defaultdict[str, dict[int, float]] = defaultdict(dict)
        self._timed: defaultdict[str, list[Recorded]] = defaultdict(list)

    def add(self, ranks: list[dict[str, Recorded]], *, timed: bool) -> None:
        for rank, found in enumerate(ranks):
            for name, recorded in found.items():
                if name not in self.metrics:
                    self.metrics[name] = _described(name, recorded)
                self._last[name][rank] = recorded.last
                if timed:
                    self._timed[name].append(recorded)

    def values(self) -> dict[str, float]:
        return {name: fmean(by_rank.values()) for name, by_rank in self._last.items()} | {
            name: float(f"{sum(x.total for x in turns) / sum(x.count for x in turns):.14g}")
            for name, turns in self._timed.items()
        }


def _described(name: str, recorded: Recorded) -> RecordedMetric:
    """A registered metric's declaration is stored too, for readers that lack its package."""
    declared = METRICS.all.get(name)
    if declared is None:
        return RecordedMetric(unit=recorded.unit or "", better=recorded.better)
    if declared.read:
        raise HwbenchError(f"record: {name} is measured by the harness; choose another name")
    if {recorded.unit} - {None, declared.unit} or {recorded.better} - {None, declared.better}:
        raise HwbenchError(
            f"record: {name} is declared with unit={declared.unit!r}, better={declared.better!r}"
        )
    return RecordedMetric(unit=declared.unit, better=declared.better)
