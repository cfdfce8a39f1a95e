"""Watching a case's whole job, as often as its verdict needs."""

from collections.abc import Callable

from pytest_hwbench.engine.watching import Extent, WatchedLaunch, Watcher
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.results import Comparison
from pytest_hwbench.records.watch import Watch
from pytest_hwbench.verdict import job


class WatchedJobs:
    """Each side's watches so far."""

    def __init__(self, watcher: Watcher, seconds: float, baseline: Measurement | None) -> None:
        self._watcher = watcher
        self._extent = Extent(seconds)
        self._model = baseline.watches[0] if baseline and baseline.watches else None
        self._rounds: list[list[Watch]] = []

    def added_to(self, measured: list[Measurement]) -> list[Measurement]:
        return [
            side.model_copy(update={"watches": [watches[index] for watches in self._rounds]})
            for index, side in enumerate(measured)
        ]

    def watch(
        self, least: int, compare: Callable[[], Comparison | None], has_time: Callable[[], bool]
    ) -> None:
        """Watch `least` times, and then until the comparison is settled."""
        while has_time() or not self._rounds:
            extent = self._extent.like(self._model) if self._model else self._extent
            self._rounds.append([watch for watch, _ in self._watcher.watch(extent)])
            self._model = max(self._rounds[0], key=lambda watch: watch.steps)
            comparison = compare()
            ours = [watches[0] for watches in self._rounds]
            settled = not comparison or job.is_settled(comparison.judgement.metrics, ours)
            if settled and len(self._rounds) >= least:
                return

    def sample(self, *, start_up_only: bool) -> list[WatchedLaunch]:
        """Run each side's job once more, over the steps that all took, with its stacks sampled."""
        shortest = min((x for watches in self._rounds for x in watches), key=lambda x: x.steps)
        extent = Extent(0, 0) if start_up_only else self._extent.like(shortest)
        return [launch for _, launch in self._watcher.watch(extent, sampled=True)]
