"""The trials of `hwbench calibrate`. Each has new servers and workers, as a user's run would."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from pytest_hwbench.calibration.rates import Series, Trial
from pytest_hwbench.engine import gate
from pytest_hwbench.engine.hosts import Hosts, HostSettings
from pytest_hwbench.engine.request import Against, NewBaseline, OtherSide, Request, StoredBaseline
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.files import FORMAT, write_record
from pytest_hwbench.records.results import Results
from pytest_hwbench.reports.wording import signed_change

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
        self._paired = OtherSide.on_interpreter(request, request.side.interpreter.python)

    def run(self, experiments: list[Experiment], count: int, age: float) -> Iterator[Series]:
        baselines = []
        if any(experiment.mode == "stored" for experiment in experiments):
            baselines = self._record_baselines(count)  # First, so that they age meanwhile.
        ripe = time.monotonic() + age
        cost = self._cost_of_a_product(max(experiment.slowdown for experiment in experiments))
        for experiment in experiments:
            wait = ripe - time.monotonic()
            if experiment.mode == "stored" and wait > 0:
                print(f"waiting {wait:.0f} s for the baselines to age", flush=True)
                time.sleep(wait)
            added = max(1, round(experiment.slowdown / cost))
            mode, rules = experiment.mode, {"threshold": experiment.threshold}
            unchanged, slowed = [], []
            for index in range(count):
                against: Against = self._paired
                if mode == "stored":
                    against = StoredBaseline(baselines[index % len(baselines)])
                unchanged.append(self._trial(f"{mode}-unchanged-{index}", against, 0, **rules))
                slowed.append(self._trial(f"{mode}-slowed-{index}", against, added, **rules))
            yield Series(mode, experiment.slowdown, unchanged, slowed)

    def _record_baselines(self, trials: int) -> list[Path]:
        """Several, so that the rates are not one baseline's luck."""
        folders = []
        for index in range(math.ceil(trials / _TRIALS_A_BASELINE)):
            folder = self._folder / f"baselines-{index}"
            case = self._trial(f"baseline-{index}", NewBaseline(folder)).case
            if case.measurement:
                BaselineStore(folder).save(case.measurement)
            folders.append(folder)
        return folders

    def _cost_of_a_product(self, slowdown: float) -> float:
        """The share of a step that one unit of added work takes, from two paired pilot runs."""
        products = _PILOT_PRODUCTS
        for pilot, launches in enumerate(_PILOT_LAUNCHES):
            trial = self._trial(f"pilot-{pilot}", self._paired, products, launches=launches)
            change = trial.case.change
            added = 1 / (1 + change.estimate) - 1 if change else 0
            cost = max(added, 0.01) / products
            products = max(1, round(max(slowdown, 0.15) / cost))
        return cost

    def _trial(self, name: str, against: Against, added_work: int = 0, **rules: float) -> Trial:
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
        print(f"{name}: {found}, {seconds:.0f} s", flush=True)
        return Trial(case, seconds)
