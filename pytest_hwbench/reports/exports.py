"""A run for other tools: spreadsheets, Bencher and github-action-benchmark."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from pytest_hwbench.records.files import unknown_fields
from pytest_hwbench.records.measurement import Key, Measurement
from pytest_hwbench.records.results import CaseResult, Results
from pytest_hwbench.registry.metrics import Direction
from pytest_hwbench.reports import overview
from pytest_hwbench.reports.evidence import cautions
from pytest_hwbench.reports.explanation import causes
from pytest_hwbench.reports.wording import clipped, number, printable, series_conditions

_FIGURES = (
    "samples_per_second",
    "tokens_per_second",
    "mfu",
    "peak_memory_bytes",
    "seconds_to_first_step",
    "seconds_per_epoch",
    "cost_per_epoch",
    "joules_per_sample",
    "input_share",
)
_COLUMNS = (
    *("id", "outcome", "verdict", "waived", "change", "change_low", "change_high"),
    *("adjusted_change", "threshold", *_FIGURES, "scale", "data", "machine", "host", "device"),
    *("precision", "world_size", "nodes", "global_batch", "zero", "layout", "launches", "commit"),
    *("recorded_at", "cause", "warnings", "error", "weights", "simulated"),
)
_CELL_LIMIT = 30_000  # A spreadsheet's cell holds 32,767 characters.
_PARAMETER_BYTES = 64  # Bencher refuses a whole report for one longer parameter.


def csv_table(results: Results) -> str:
    """One row a case. The BOM is how Excel knows UTF-8."""
    rows = [_row(case) for case in results.cases]
    metrics = sorted({name for row in rows for name in row}.difference(_COLUMNS))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, [*_COLUMNS, *metrics]))
    writer.writerows([_cell(row.get(name)) for name in (*_COLUMNS, *metrics)] for row in rows)
    return "\ufeff" + text.getvalue()


def bencher(results: Results, version: int = 0) -> str:
    """Bencher Metric Format. Throughput's bounds are the slowest and the fastest launch."""
    benchmarks: dict[str, Any] = {}
    for name, case, measurement in _measured(results):
        measures = {
            "throughput": measurement.samples_per_second,
            **{figure.replace("_", "-"): getattr(measurement, figure) for figure in _FIGURES[1:]},
        }
        for figure, metric in case.further_metrics.items():
            slug = _slug(figure)
            while slug in measures:
                slug = f"metric-{slug}"
            measures[slug] = metric.value
        metrics = {slug: {"value": value} for slug, value in measures.items() if value is not None}
        low, high = _extremes(measurement)
        metrics["throughput"] |= {"lower_value": low, "upper_value": high}
        if version == 0:
            benchmarks[name] = metrics
        else:
            variant = {"parameters": _parameters(measurement.key), "measures": metrics}
            benchmarks.setdefault(measurement.key.id, []).append(variant)
    return json.dumps(benchmarks, indent=2) + "\n"


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")


def _parameters(key: Key) -> dict[str, str | int]:
    """All of a key but its id, within the eight parameters that Bencher allows."""
    hardware, others = key.hardware, unknown_fields(key, key.hardware)
    found: dict[str, str | int | None] = {
        "scale": key.scale,
        "data": key.data,
        "weights": key.weights,
        "device": hardware.device,
        "memory_gib": hardware.memory_gib,
        "cpu": hardware.cpu,
        "other": json.dumps(others, sort_keys=True) if others else None,
    }
    return {name: _fitted(x) if isinstance(x, str) else x for name, x in found.items() if x}


def _fitted(text: str) -> str:
    """Text that Bencher takes as a parameter. A hash keeps apart what had to be shortened."""
    data = text.encode(errors="backslashreplace")
    if len(data) <= _PARAMETER_BYTES and text == text.strip():
        return text
    digest = hashlib.sha256(data).hexdigest()[:10]
    start = data[: _PARAMETER_BYTES - len(digest) - 1].decode(errors="ignore").strip()
    return f"{start}~{digest}"


def github_benchmark(results: Results, better: Direction = "higher") -> str:
    """For github-action-benchmark's `customBiggerIsBetter` tool, or its `customSmallerIsBetter`."""
    entries = []
    for name, case, measurement in _measured(results):
        if better == "higher":
            entries.append(
                {
                    "name": name,
                    "unit": "samples/s",
                    "value": measurement.samples_per_second,
                    "range": " to ".join(map(number, _extremes(measurement))),
                    "extra": "\n".join([overview.verdict_label(case), *cautions(measurement)]),
                }
            )
        entries += [
            {
                "name": f"{name} {x}",
                "unit": metric.unit,
                "value": metric.value,
                "extra": f"{better} is better",
            }
            for x, metric in (case.further_metrics if better == "higher" else case.metrics).items()
            if metric.better == better
        ]
    return json.dumps(entries, indent=2) + "\n"


def _measured(results: Results) -> Iterator[tuple[str, CaseResult, Measurement]]:
    """Each name holds the whole key, since these tools compare whatever shares a name."""
    for case in results.cases:
        if case.measurement and not case.error:
            key = case.measurement.key
            name = f"{case.id} ({series_conditions(key)}, {overview.machine_name(key.hardware)})"
            yield name, case, case.measurement


def _extremes(measurement: Measurement) -> tuple[float, float]:
    rates = [launch.samples_per_second for launch in measurement.launches]
    rates.append(measurement.samples_per_second)  # It can be outside them by a rounding error.
    return min(rates), max(rates)


def _row(case: CaseResult) -> dict[str, object]:
    row: dict[str, object] = {
        "id": case.id,
        "outcome": case.outcome,
        "verdict": case.verdict,
        "waived": case.policy.waived,
        "adjusted_change": case.adjusted_change and case.adjusted_change.estimate,
        "threshold": case.policy.threshold,
        "cause": next(iter(causes(case)), None),
        "error": case.error or "; ".join(case.broken_limits) or None,
        "simulated": case.simulated,
        "peak_memory_bytes": case.peak_memory_bytes,
    }
    if key := overview.key_of(case):
        row |= key.model_dump(include={"scale", "data", "weights"})
        row["machine"] = overview.machine_name(key.hardware)
    if change := case.change:
        row |= {"change": change.estimate, "change_low": change.low, "change_high": change.high}
    if measurement := case.measurement:
        settings = measurement.settings
        row |= {
            **{figure: getattr(measurement, figure) for figure in _FIGURES},
            **settings.model_dump(include={"device", "precision", "world_size", "nodes"}),
            "host": measurement.environment.host,
            "global_batch": measurement.work.samples_per_step,
            "zero": settings.layout.zero,
            "layout": settings.layout.id,
            "launches": len(measurement.launches),
            "commit": measurement.commit,
            "recorded_at": measurement.recorded_at.isoformat(),
            "warnings": "; ".join(cautions(measurement)),
        }
    for name, metric in case.metrics.items():
        if name in case.further_metrics:
            row[f"metric_{name}"] = metric.value
        if metric.kind != "rate" and metric.reference is not None:
            row[f"verdict_{name}"] = metric.verdict
            row[f"change_{name}"] = metric.change and metric.change.estimate
    return row


def _cell(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    text = clipped(printable(value), _CELL_LIMIT)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
