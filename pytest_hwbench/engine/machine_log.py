"""The files in which each machine's probes are kept from run to run."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from statistics import median

from filelock import FileLock

from pytest_hwbench.cache import cache_folder
from pytest_hwbench.diagnosis.lines import grouped
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.records.baselines import file_name
from pytest_hwbench.records.files import FORMAT, read_record, write_record
from pytest_hwbench.records.machines import MachinePast, MachineRun
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.verdict.machine import speed_of
from pytest_hwbench.verdict.speed import probe_conditions

VARIABLE = "HWBENCH_MACHINE_DIR"
_KEPT_RUNS = 60


class MachineLog:
    """A folder with a file for each host, kind of device and way of probing it."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder or Path(os.environ.get(VARIABLE) or cache_folder() / "machines")

    def past_of(self, measurement: Measurement) -> list[MachineRun]:
        """With no file, or a damaged one, the range is learnt again. That is the strict side."""
        with suppress(HwbenchError):
            return read_record(self._path(measurement), MachinePast).runs
        return []

    def learn(self, cases: Iterable[CaseResult]) -> None:
        """Add one run, from its cases that were compared with a baseline or became one."""
        probed = [
            (case.measurement, _is_usual(case))
            for case in cases
            if case.measurement and case.measurement.launches[0].probes
        ]
        for group in grouped(probed, lambda pair: self._path(pair[0])).values():
            first, speeds = group[0][0], [speed_of(measurement) for measurement, _ in group]
            run = MachineRun(
                at=first.recorded_at,
                slowest=min(speeds),
                typical=median(speeds),
                is_usual=all(is_usual for _, is_usual in group),
            )
            with suppress(HwbenchError, OSError):  # A read-only home must not fail the run.
                self._add(first, run)

    def _add(self, measurement: Measurement, run: MachineRun) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / "lock"):
            runs = [*self.past_of(measurement), run]
            # A long fault must not push out the runs that show it to be one.
            kept = [
                each
                for is_usual in (True, False)
                for each in [x for x in runs if x.is_usual == is_usual][-_KEPT_RUNS:]
            ]
            past = MachinePast(format=FORMAT, runs=sorted(kept, key=lambda each: each.at))
            write_record(self._path(measurement), past)

    def _path(self, measurement: Measurement) -> Path:
        environment, settings = measurement.environment, measurement.settings
        conditions = [
            probe_conditions(environment, measurement.launches[-1].probed_apart),
            measurement.key.hardware.model_dump(),
            environment.variables,
            settings.precision,
            settings.world_size,
        ]
        name = file_name(environment.host, file_name(json.dumps(conditions, sort_keys=True))[-10:])
        return self._folder / f"{name}.json"


def _is_usual(case: CaseResult) -> bool:
    machine = case.comparison.judgement.machine if case.comparison else None
    return machine is None or machine.standing in ("usual", "unknown")
