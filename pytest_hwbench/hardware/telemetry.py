"""Watching the devices while steps are timed. Nothing is ever set."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from pytest_hwbench.hardware.readings import Reading
from pytest_hwbench.records.measurement import Telemetry
from pytest_hwbench.registry.devices import Driver

_PATIENCE_SECONDS = 10

Window = tuple[float, float]


class Monitor:
    """A driver's process, which reads the devices until this is closed."""

    def __init__(
        self, driver: Driver, devices: Sequence[str], environ: Mapping[str, str] | None = None
    ) -> None:
        self._readings: dict[str, list[Reading]] = defaultdict(list)
        self._devices = devices
        self._read_bytes = 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", driver.module, *devices],
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=self._file,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def readings(self, after: float) -> dict[str, list[Reading]]:
        """Each device's readings so far, once it has one from after a moment."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            self._read()
            latest = [self._readings[device][-1:] for device in self._devices]
            if all(last and last[0].at >= after for last in latest):
                break
            if time.monotonic() > deadline or self._process.poll() is not None:
                break
            time.sleep(0.02)
        return {device: found for device, found in self._readings.items() if found}

    def summarize(self, windows: Sequence[Window], ours: set[int], ranks: int) -> Telemetry | None:
        """`ours` are all the processes of the launches that were resident, which had `ranks`."""
        end = windows[-1][1]
        devices = [each for each in self.readings(end).values() if each[-1].at >= end]
        if len(devices) < len(self._devices):
            return Telemetry(lost=True)
        # A rank may open a context on another rank's card too, so they are counted over all cards.
        during = [
            [x for x in each if windows[0][0] <= x.at <= end] or each[-1:] for each in devices
        ]
        seen = [{pid for reading in each for pid in reading.pids or ()} for each in during]
        elsewhere = [len(set().union(*seen) - here) for here in seen]
        return combine(
            [
                summarize(x, windows, ours, ranks - n)
                for x, n in zip(devices, elsewhere, strict=True)
            ]
        )

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._file.close()

    def _read(self) -> None:
        descriptor = self._file.fileno()
        size = os.fstat(descriptor).st_size - self._read_bytes
        for line in os.pread(descriptor, size, self._read_bytes).split(b"\n")[:-1]:
            self._read_bytes += len(line) + 1
            reading = Reading(**json.loads(line))
            self._readings[reading.device].append(reading)


def summarize(
    readings: list[Reading], windows: Sequence[Window], ours: set[int], ranks: int
) -> Telemetry:
    """One device, during the timed turns. Other turns, such as the probes', lie between them."""
    times = [reading.at for reading in readings]
    starts, ends = np.searchsorted(times, windows).T
    inside = [each for a, b in zip(starts, ends, strict=True) for each in readings[a:b]]
    around = readings[max(starts[0] - 1, 0) : ends[-1] + 1]
    during = inside or around
    power = _over(fmean, during, "power_watts")
    errors = _values(around, "ecc_errors")
    # In a container the driver gives the host's process ids, so only the count tells ours apart.
    others = [
        max(0, min(len(each.pids) - ranks, len(set(each.pids) - ours)))
        for each in readings[starts[0] : ends[-1]] or around[-1:]
        if each.pids is not None
    ]
    energy = None if power is None else power * sum(end - start for start, end in windows)
    if len(totals := _values(readings, "energy_joules")) == len(readings) > 1:
        energy = max(0.0, float(np.diff(np.interp(windows, times, totals)).sum()))
    return Telemetry(
        clock_mhz=_over(fmean, during, "clock_mhz"),
        lowest_clock_mhz=_over(min, during, "clock_mhz"),
        power_watts=power,
        energy_joules=energy,
        highest_celsius=_over(max, during, "celsius"),
        throttle_reasons=_reasons(during),
        ecc_errors=sum(max(0, b - a) for a, b in itertools.pairwise(errors)) if errors else None,
        other_processes=max(others, default=None),
    )


def combine(parts: Sequence[Telemetry | None]) -> Telemetry | None:
    """Several devices', or several nodes'."""
    known = [part for part in parts if part]
    if not known:
        return None
    whole = len(_values(known, "energy_joules")) == len(parts)
    return Telemetry(
        clock_mhz=_over(fmean, known, "clock_mhz"),
        lowest_clock_mhz=_over(min, known, "lowest_clock_mhz"),
        power_watts=_over(fmean, known, "power_watts"),
        energy_joules=_over(sum, known, "energy_joules") if whole else None,
        highest_celsius=_over(max, known, "highest_celsius"),
        throttle_reasons=_reasons(known),
        ecc_errors=_over(sum, known, "ecc_errors"),
        other_processes=_over(max, known, "other_processes"),
        lost=any(part.lost for part in known),
    )


def _values(sources: Iterable[object], name: str) -> list[Any]:
    return [value for source in sources if (value := getattr(source, name)) is not None]


def _over(reduce: Callable[[list[Any]], Any], sources: Iterable[object], name: str) -> Any:
    values = _values(sources, name)
    return round(reduce(values), 3) if values else None


def _reasons(sources: Iterable[Reading | Telemetry]) -> list[str]:
    return sorted({reason for source in sources for reason in source.throttle_reasons})
