"""The baseline store: `<hardware>/<case>.json`, one file a case."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.records.base import Record
from pytest_hwbench.records.counts import Count
from pytest_hwbench.records.files import (
    FORMAT,
    LfsPointerError,
    known_part,
    read_json,
    unknown_fields,
    validate,
    write_record,
)
from pytest_hwbench.records.measurement import Key, Measurement, Observation
from pytest_hwbench.records.metrics import counted, observed
from pytest_hwbench.records.results import TOP_METRICS, CaseResult, Results
from pytest_hwbench.units import quantity


class Baseline(Record):
    """The measurement that later runs of a case are compared with."""

    format: Literal[1, 2, 3]
    summary: str
    """For the reader of a diff. Comparisons use the raw times."""
    reason: str | None = None
    measurement: Measurement

    @property
    def observation(self) -> Measurement:
        return self.measurement


class CountBaseline(Record):
    """The count that later counts of a case are compared with."""

    format: Literal[2, 3]
    summary: str
    reason: str | None = None
    count: Count

    @property
    def observation(self) -> Count:
        return self.count


def read_baseline(path: Path) -> Baseline | CountBaseline:
    content = read_json(path)
    if isinstance(content, dict) and "count" in content and "measurement" not in content:
        return validate(path, content, CountBaseline)
    return validate(path, content, Baseline)


class BaselineStore:
    """A folder of baselines."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, key: Key) -> Path:
        hardware = key.hardware
        folder = file_name(hardware.device, hardware.memory_gib, hardware.cpu)
        return self.folder / folder / f"{file_name(key.id, *key.conditions)}.json"

    def load(self, key: Key) -> Measurement | None:
        found = self._load(key)
        return found if isinstance(found, Measurement) else None

    def load_count(self, key: Key) -> Count | None:
        found = self._load(key)
        return found if isinstance(found, Count) else None

    def _load(self, key: Key) -> Observation | None:
        """A stored key may have unknown fields: the file's name says that they don't matter."""
        baseline = self._read(key)
        if baseline and key in (baseline.observation.key, known_part(baseline.observation.key)):
            return baseline.observation
        return None

    def check_can_save(self, key: Key) -> None:
        """A damaged or newer file is never overwritten, nor one of other conditions."""
        if not self._load(key) and (names := unknown_fields(key, key.hardware)):
            raise HwbenchError(
                f"the key of {key.id} has {', '.join(names)}, which this release doesn't know, "
                "so it can't tell which baseline to replace: upgrade pytest-hwbench"
            )

    def _read(self, key: Key) -> Baseline | CountBaseline | None:
        path = self.path(key)
        if not path.exists():
            return None
        try:
            baseline = read_baseline(path)
        except LfsPointerError:
            raise
        except HwbenchError as error:
            raise HwbenchError(
                f"{error}\n  It was left as it is: restore it, or delete it and record a new one."
            ) from error
        stored = baseline.observation.key
        if known_part(stored) != known_part(key):
            raise HwbenchError(
                f"{path} is the baseline of something else, by measurement.key: {stored}"
            )
        return baseline

    def save(self, measurement: Measurement, reason: str | None = None) -> Path:
        self.check_can_save(measurement.key)
        clean = [launch for launch in measurement.launches if not launch.disturbances]
        if not clean:
            raise HwbenchError(f"every launch of {measurement.key.id} was disturbed")
        measurement = measurement.model_copy(
            update={"launches": clean, "shared_launches": [], "confirmations": []}
        )
        peak = measurement.peak_memory_bytes
        memory = "" if peak is None else f"{peak / 2**20:,.0f} MiB, "
        summary = f"{measurement.samples_per_second:,.2f} samples/s, {memory}{len(clean)} launches"
        summary += "".join(
            f", {name} {quantity(each.metric.unit, each.value)}"
            for name, each in observed(measurement).items()
            if name not in TOP_METRICS
        )
        return self._write(
            Baseline(format=FORMAT, summary=summary, reason=reason, measurement=measurement)
        )

    def save_case(self, case: CaseResult, reason: str | None = None) -> Path:
        """Save what a case measured, or else what it counted."""
        if case.measurement:
            return self.save(case.measurement, reason)
        if (count := case.count) is None:
            raise HwbenchError(f"{case.id} has nothing to save")
        self.check_can_save(count.key)
        summary = summary_of_count(count)
        return self._write(
            CountBaseline(format=FORMAT, summary=summary, reason=reason, count=count)
        )

    def _write(self, baseline: Baseline | CountBaseline) -> Path:
        key = baseline.observation.key
        write_record(self.path(key), baseline.model_copy(update=unknown_fields(self._read(key))))
        return self.path(key)

    def keys_of(self, case_id: str) -> list[Key]:
        """The keys under which a case has a readable baseline, whatever the hardware."""
        keys = []
        for path in sorted(self.folder.glob(f"*/{_slug(case_id)}*.json")):
            with suppress(HwbenchError):
                keys.append(read_baseline(path).observation.key)
        return [key for key in keys if key.id == case_id]


def summary_of_count(count: Count) -> str:
    figures = (f"{name} {quantity(x.metric.unit, x.value)}" for name, x in counted(count).items())
    return ", ".join(figures)


def read_observations(path: Path) -> list[Measurement | Count]:
    """Those of a file that is a baseline, or a run's results."""
    content = read_json(path)
    if isinstance(content, dict) and content.keys() & {"measurement", "count"}:
        return [read_baseline(path).observation]
    cases = validate(path, content, Results).cases
    found = [(case, each) for case in cases if (each := case.measurement or case.count)]
    if any(case.simulated for case in cases) and not found:
        raise HwbenchError(f"{path} is from a simulated GPU, so it holds no speed")
    return [each for case, each in found if not case.error]


def read_measurements(path: Path) -> list[Measurement]:
    return [each for each in read_observations(path) if isinstance(each, Measurement)]


def file_name(*parts: str | int | None) -> str:
    """A readable name that is safe on any file system, and differs whenever the parts do."""
    digest = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:10]
    return f"{_slug(' '.join(str(part) for part in parts if part))}-{digest}"


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9_]+", "-", text.lower()).strip("-")[:120]
