"""What a trend needs of a results file.

A year of results is gigabytes. msgspec skips what is not named here without parsing it, which
pydantic can't, so these few fields are described a second time. Any fault goes to the full schema.
"""

import math
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from statistics import median
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from pytest_hwbench.records.base import Record
from pytest_hwbench.records.files import known_part
from pytest_hwbench.records.judgement import Outcome, Policy
from pytest_hwbench.records.measurement import Environment, Key, Settings, Work, trim_count
from pytest_hwbench.records.migrations import was_too_large
from pytest_hwbench.registry.metrics import PEAK_MEMORY, THROUGHPUT, Direction, Kind

R = TypeVar("R", bound=Record)
MissingKind = Literal["failed", "not-run", "too-large", "simulated"]
_Positive = Annotated[float, Meta(gt=0, le=1e30)]
_Moment = Annotated[datetime, Meta(tz=True)]


class NightlyMetric(Struct, frozen=True):
    """One named metric of one result."""

    value: float
    unit: str
    better: Direction | None
    kind: Kind = "amount"
    threshold: float | None = None
    verdict: str | None = None


@dataclass(frozen=True, slots=True)
class Gated:
    """What a night's comparison with a baseline found of throughput, net of the machine."""

    baseline_at: datetime
    baseline_commit: str | None
    change: float
    margin: float
    has_regressed: bool


@dataclass(frozen=True, slots=True)
class NightlyResult:
    """What a trend needs of one measurement."""

    key: Key
    recorded_at: datetime
    commit: str | None
    samples_per_second: float
    probes: dict[str, float]
    """Each probe's time, averaged over the launches as throughput is."""
    probed_apart: bool
    oversubscribed: bool
    threshold: float
    settings: Settings
    environment: Environment
    work: Work
    host_share: float | None = None
    metrics: dict[str, NightlyMetric] = field(default_factory=dict)
    """The gated ones that don't simply follow throughput."""
    gated: Gated | None = None
    has_regressed: bool = False
    """In any metric, and against anything."""
    command: tuple[str, ...] = ()
    """That of `hwbench run`, for a case that is in no test file."""


@dataclass(frozen=True, slots=True)
class MissingResult:
    """A case's result that adds nothing to its trend."""

    id: str
    at: datetime
    kind: MissingKind
    reason: str
    key: Key | None
    """Known only if it failed after it was measured."""
    cpu: str | None
    """The machine's, if the run's other cases show it."""
    conditions: frozenset[tuple[str, ...]]
    """Those of the run's other cases."""


@dataclass(frozen=True)
class Run:
    """A results file in outline."""

    path: Path
    created_at: datetime
    cases: list[tuple[str, Key | None]]
    """Each case's id, and its key if it was measured."""
    nights: list[NightlyResult]
    misses: list[MissingResult] = field(default_factory=list)


class _Launch(Struct):
    """The fields of a `Launch` that a trend reads."""

    probes: dict[str, _Positive] = {}
    probed_apart: bool = False
    host_share: Annotated[float, Meta(ge=0, le=1)] | None = None


class _Measurement(Struct):
    """The fields of a `Measurement` that a trend reads."""

    key: Raw
    settings: Raw
    environment: Raw
    work: Raw
    recorded_at: _Moment
    launches: Annotated[list[_Launch], Meta(min_length=1)]
    commit: str | None = None
    oversubscribed: bool = False


class _Policy(Struct, frozen=True):
    """The fields of a `Policy` that a trend reads."""

    threshold: Annotated[float, Meta(gt=0, lt=1)] = Policy().threshold
    memory_threshold: float = Policy().memory_threshold


class _Count(Struct):
    """A trend reads nothing of a `Count`."""


class _Change(Struct):
    """A `Change`."""

    estimate: Annotated[float, Meta(gt=-1)]
    high: float


class _Baseline(Struct):
    """The fields of a comparison's reference that a trend reads."""

    recorded_at: _Moment
    commit: str | None = None


class _Comparison(Struct):
    """The fields of a `Comparison` that a trend reads."""

    method: str
    reference: _Baseline | None = None


class _Case(Struct):
    """The fields of a `CaseResult` that a trend reads."""

    id: str
    outcome: Outcome
    verdict: str | None = None
    command: tuple[str, ...] | None = None
    simulated: bool = False
    samples_per_second: _Positive | None = None
    peak_memory_bytes: int | None = None
    metrics: dict[str, NightlyMetric] = {}
    error: str | None = None
    too_large: bool = False
    policy: _Policy = _Policy()
    measurement: _Measurement | None = None
    count: _Count | None = None
    adjusted_change: _Change | None = None
    comparison: _Comparison | None = None


class _Results(Struct):
    """The fields of a `Results` that a trend reads."""

    format: Literal[1, 2, 3]
    created_at: _Moment
    cases: list[_Case]


def outline(path: Path, data: bytes) -> Run:
    results = msgspec.json.decode(data, type=_Results)
    run = Run(path, results.created_at, [], [])
    for case in results.cases:
        night = _night(case, case.measurement) if case.measurement else None
        run.cases.append((case.id, night.key if night else None))
        if night and not case.error:
            run.nights.append(night)
    # A case that was not measured recorded no machine, but its neighbours did.
    cpus = {key.hardware.cpu for _, key in run.cases if key}
    cpu = cpus.pop() if len(cpus) == 1 else None
    conditions = frozenset(key.conditions for _, key in run.cases if key)
    for case, (_, key) in zip(results.cases, run.cases, strict=True):
        if case.simulated or case.count:
            kind: MissingKind = "simulated"
            reason = "its work was only counted" if case.count else "it ran on a simulated GPU"
        elif case.error or not key:
            kind = "failed" if case.outcome == "failed" else "not-run"
            is_too_large = case.too_large if results.format >= 3 else was_too_large(case.error)
            kind = "too-large" if kind == "not-run" and is_too_large else kind
            reason = (case.error or "nothing was measured").strip().partition("\n")[0]
        else:
            continue
        run.misses.append(
            MissingResult(case.id, run.created_at, kind, reason, key, cpu, conditions)
        )
    return run


def _night(case: _Case, measurement: _Measurement) -> NightlyResult:
    launches = measurement.launches
    if case.samples_per_second is None:
        raise ValueError(f"{case.id} has a measurement and no samples_per_second")
    if any(launch.probes.keys() != launches[0].probes.keys() for launch in launches):
        raise ValueError("every launch must have the same probes")
    shares = [launch.host_share for launch in launches if launch.host_share is not None]
    probes = {}
    for name in launches[0].probes:
        probes[name] = _typical([launch.probes[name] for launch in launches])
    return NightlyResult(
        key=_shared(Key, measurement.key),
        recorded_at=measurement.recorded_at,
        commit=measurement.commit,
        samples_per_second=case.samples_per_second,
        probes=probes,
        probed_apart=launches[-1].probed_apart,
        oversubscribed=measurement.oversubscribed,
        threshold=case.policy.threshold,
        settings=_shared(Settings, measurement.settings),
        environment=_shared(Environment, measurement.environment),
        work=_shared(Work, measurement.work),
        host_share=median(shares) if shares else None,
        metrics=_gated(case),
        gated=_against_baseline(case),
        has_regressed=case.verdict == "regressed",
        command=case.command if case.command and case.command[0] == "hwbench" else (),
    )


def _against_baseline(case: _Case) -> Gated | None:
    comparison, change = case.comparison, case.adjusted_change
    if not (comparison and comparison.method == "stored" and comparison.reference and change):
        return None
    throughput = case.metrics.get(THROUGHPUT)
    return Gated(
        baseline_at=comparison.reference.recorded_at,
        baseline_commit=comparison.reference.commit,
        change=change.estimate,
        margin=change.high - change.estimate,
        has_regressed=bool(throughput and throughput.verdict == "regressed"),
    )


def _gated(case: _Case) -> dict[str, NightlyMetric]:
    peak = case.peak_memory_bytes
    if peak and not case.metrics:  # Format 1 has no named metrics.
        return {
            PEAK_MEMORY: NightlyMetric(peak, "B", "lower", "peak", case.policy.memory_threshold)
        }
    return {
        name: metric
        for name, metric in case.metrics.items()
        if metric.kind != "rate" and metric.better and metric.threshold is not None
    }


def _typical(values: list[float]) -> float:
    trim = trim_count(len(values))
    kept = sorted(values)[trim : len(values) - trim]
    return math.exp(sum(map(math.log, kept)) / len(kept))


def _shared(schema: type[R], text: Raw) -> R:
    """One object for all the nights that recorded the same thing."""
    return _parse(schema, bytes(text))  # type: ignore[return-value]


@lru_cache(maxsize=2**14)
def _parse(schema: type[Record], text: bytes) -> Record:
    record = schema.model_validate_json(text)
    return record if schema is Key else known_part(record)
