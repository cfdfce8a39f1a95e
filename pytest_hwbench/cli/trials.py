"""The runs of `hwbench calibrate`. Each is a whole pytest run, as a user would start it."""

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_hwbench.cli.runs import output_of
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.records.files import read_record
from pytest_hwbench.records.results import Results
from pytest_hwbench.reports.wording import signed_change
from pytest_hwbench.verdict.calibration import Series, Trial

_TRIALS_A_BASELINE = 6
_PILOT_PRODUCTS = 500


@dataclass(frozen=True)
class Experiment:
    mode: str
    threshold: float
    slowdown: float


class Trials:
    def __init__(self, pytest_arguments: list[str], folder: Path) -> None:
        self._pytest = [sys.executable, "-m", "pytest", "-q", *pytest_arguments]
        self._folder = folder.absolute()
        self._paired = f"--compare-python={sys.executable}"

    def run(self, experiments: list[Experiment], count: int, age: float) -> Iterator[Series]:
        self._check_selection()
        # Several baselines, so that the rates are not one baseline's luck. They age meanwhile.
        stored = any(experiment.mode == "stored" for experiment in experiments)
        baselines = [
            f"--baseline-dir={self._folder / f'baselines-{index}'}"
            for index in range(-(-count // _TRIALS_A_BASELINE) if stored else 0)
        ]
        for index, baseline in enumerate(baselines):
            self._trial(f"baseline-{index}", "--save-baseline", baseline)
        ripe = time.monotonic() + age
        cost = self._cost_of_a_product(max(experiment.slowdown for experiment in experiments))
        for experiment in experiments:
            if experiment.mode == "stored" and (wait := ripe - time.monotonic()) > 0:
                print(f"waiting {wait:.0f} s for the baselines to age", flush=True)
                time.sleep(wait)
            added = f"--hw-added-work={max(1, round(experiment.slowdown / cost))}"
            unchanged, slowed = [], []
            for index in range(count):
                flags = [f"--hw-threshold={experiment.threshold * 100:g}%"]
                if experiment.mode == "stored":
                    flags += ["--compare-baseline", baselines[index % len(baselines)]]
                else:
                    flags += [self._paired]
                unchanged.append(self._trial(f"{experiment.mode}-unchanged-{index}", *flags))
                slowed.append(self._trial(f"{experiment.mode}-slowed-{index}", *flags, added))
            yield Series(experiment.mode, experiment.slowdown, unchanged, slowed)

    def _check_selection(self) -> None:
        output = self._call("--collect-only", "--verbosity=-1")
        found = [line for line in output.splitlines() if "::" in line and " " not in line[:1]]
        if len(found) != 1:
            raise HwbenchError(
                "name exactly one case, as in 'test_mlp.py::test_mlp[cpu-fp32-ws1]':\n"
                + output[-2000:]
            )

    def _cost_of_a_product(self, slowdown: float) -> float:
        """The share of a step that one unit of added work takes, from two paired pilot runs."""
        products = _PILOT_PRODUCTS
        for pilot, launches in enumerate((5, 16)):
            flags = [self._paired, f"--hw-launches={launches}", f"--hw-added-work={products}"]
            change = self._trial(f"pilot-{pilot}", *flags).case.change
            added = 1 / (1 + change.estimate) - 1 if change else 0
            cost = max(added, 0.01) / products
            products = max(1, round(max(slowdown, 0.15) / cost))
        return cost

    def _trial(self, name: str, *flags: str) -> Trial:
        path = self._folder / f"{name}.json"
        path.unlink(missing_ok=True)
        start = time.monotonic()
        output = self._call(f"--hw-json={path}", *flags)
        seconds = time.monotonic() - start
        cases = read_record(path, Results).cases if path.exists() else []
        if len(cases) != 1 or cases[0].error:
            raise HwbenchError(f"the run {name} failed:\n{output[-4000:]}")
        case = cases[0]
        found = f"{case.verdict}, {signed_change(case.change)}" if case.change else "done"
        print(f"{name}: {found}, {seconds:.0f} s", flush=True)
        return Trial(case, seconds)

    def _call(self, *flags: str) -> str:
        return output_of([*self._pytest, *flags])
