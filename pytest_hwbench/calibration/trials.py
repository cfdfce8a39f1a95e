"""The trials of `hwbench calibrate`. Each has new servers and workers, as a user's run would."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pytest_hwbench.calibration.rates import Series, Trial
from pytest_hwbench.engine import gate
from pytest_hwbench.engine.hosts import Hosts, HostSettings
from pytest_hwbench.engine.machine_log import MachineLog
from pytest_hwbench.engine.request import Against, NewBaseline, OtherSide, Request, StoredBaseline
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.records.baselines import BaselineStore, read_baseline
from pytest_hwbench.records.files import FORMAT, write_record
from pytest_hwbench.records.results import Results, Source
from pytest_hwbench.reports.wording import signed_change
from pytest_hwbench.verdict.machine import LEARNING_RUNS

_TRIALS_A_BASELINE = 6
_PILOT_PRODUCTS = 500
_PILOT_LAUNCHES = (5, 16)


@dataclass(frozen=True)
class Experiment:
    """One mode's threshold, and the slowdown to plant."""

    mode: str
    threshold: float
    slowdown: float


class Trials:
    """Runs one request again and again, with and without added work."""

    def __init__(self, request: Request, settings: HostSettings, folder: Path) -> None:
        self._request = request
        self._settings = settings
        self._folder = folder.absolute()
        self._paired = OtherSide.like(request, "an unchanged copy", Source())
        self._machines = MachineLog(self._folder / "machines")

    def run(self, experiments: list[Experiment], count: int, age: float) -> Iterator[Series]:
        baselines = []
        if any(experiment.mode == "stored" for experiment in experiments):
            # First, so that they age meanwhile.
            baselines = self.record_baselines(math.ceil(count / _TRIALS_A_BASELINE))
        cost = self.cost_of_a_product(max(experiment.slowdown for experiment in experiments))
        for experiment in experiments:
            mode, threshold = experiment.mode, experiment.threshold
            if mode == "stored":
                self._learn_the_range(baselines, age)
            added = max(1, round(experiment.slowdown / cost))
            unchanged, slowed = [], []
            for index in range(count):
                baseline = baselines[index % len(baselines)] if mode == "stored" else None
                unchanged.append(self.compare(f"{mode}-unchanged-{index}", baseline, 0, threshold))
                slowed.append(self.compare(f"{mode}-slowed-{index}", baseline, added, threshold))
            yield Series(mode, experiment.slowdown, unchanged, slowed)

    def compare(self, name: str, baseline: Path | None, added_work: int, threshold: float) -> Trial:
        """Against a baseline, it is a night's run, and the unchanged copy stands for its commit."""
        if baseline is None:
            return self._trial(name, self._paired, added_work, threshold=threshold)
        against = StoredBaseline(baseline, lambda commit: self._paired, self._machines)
        trial = self._trial(name, against, added_work, threshold=threshold, profile="nightly")
        self._machines.learn([trial.case])
        return trial

    def record_baselines(self, count: int) -> list[Path]:
        """Several, so that the rates are not one baseline's luck. Those that were kept are used."""
        folders = []
        for index in range(count):
            folder = self._folder / f"baselines-{index}"
            if not BaselineStore(folder).keys_of(self._request.id):
                case = self._trial(f"baseline-{index}", NewBaseline(folder)).case
                BaselineStore(folder).save_case(case)
                self._machines.learn([case])
            folders.append(folder)
        return folders

    def _learn_the_range(self, baselines: list[Path], age: float) -> None:
        """Take the machine's first runs, spread over the time in which the baselines age."""
        files = [path for folder in baselines for path in folder.glob("*/*.json")]
        newest = max(read_baseline(path).observation.recorded_at for path in files)
        for left in range(LEARNING_RUNS, 0, -1):
            wait = (newest.timestamp() + age - time.time()) / left
            if wait > 0:
                print(f"waiting {wait:.0f} s for the baselines to age", flush=True)
                time.sleep(wait)
            self.learn_from_a_run(f"range-{LEARNING_RUNS - left}")

    def learn_from_a_run(self, name: str) -> None:
        self._machines.learn([self._trial(name, None).case])

    def cost_of_a_product(self, slowdown: float) -> float:
        """The share of a step that one unit of added work takes, from two paired pilot runs."""
        products = _PILOT_PRODUCTS
        for pilot, launches in enumerate(_PILOT_LAUNCHES):
            trial = self._trial(f"pilot-{pilot}", self._paired, products, launches=launches)
            change = trial.case.change
            added = 1 / (1 + change.estimate) - 1 if change else 0
            cost = max(added, 0.01) / products
            products = max(1, round(max(slowdown, 0.15) / cost))
        return cost

    def _trial(self, name: str, against: Against, added_work: int = 0, **rules: Any) -> Trial:
        request, start = self._request, time.monotonic()
        side = replace(request.side, job=replace(request.side.job, added_work=added_work))
        request = replace(request, side=side, policy=request.policy.model_copy(update=rules))
        with Hosts(self._settings) as hosts:
            case = gate.run(request, hosts, against).redacted()
        seconds = time.monotonic() - start
        results = Results(format=FORMAT, created_at=datetime.now(UTC), cases=[case])
        write_record(self._folder / f"{name}.json", results)
        if case.error or not case.measurement or case.measurement.oversubscribed:
            raise HwbenchError(f"the run {name} failed:\n{case.error or 'it can not be compared'}")
        found = f"{case.verdict}, {signed_change(case.change)}" if case.change else "done"
        if case.comparison and (parts := case.comparison.judgement.parts):
            found += f", of which the code {signed_change(parts.code)}"
        print(f"{name}: {found}, {seconds:.0f} s", flush=True)
        return Trial(case, seconds)
