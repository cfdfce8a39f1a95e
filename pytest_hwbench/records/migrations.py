"""Bringing what an earlier release stored up to the current format."""

import re
from contextlib import suppress
from typing import Any

from pytest_hwbench.records.methods import FORMAT_2

# Format 1 had these figures, and gated the first three. They never change, whatever is declared.
_FORMAT_1_METRICS = {
    "samples_per_second": ("samples/s", "higher", "rate", "threshold"),
    "tokens_per_second": ("tokens/s", "higher", "rate", "threshold"),
    "peak_memory_bytes": ("B", "lower", "peak", "memory_threshold"),
    "seconds_to_first_step": ("s", "lower", "time", None),
}


_OBSERVATIONS = (
    *(["measurement"], ["count"]),
    *(["comparison", "reference"], ["comparison", "reference_count"]),
    *(["simulation", "candidate"], ["simulation", "reference"]),
)
"""The ways from a baseline, or from a case, to each observation that it may hold."""


def migrated(content: Any) -> Any:
    """Add what an older file lacks, and keep all that it has. Damage is left for the schema."""
    if not isinstance(content, dict) or content.get("format") not in (1, 2):
        return content
    if not isinstance(cases := content.get("cases"), list):
        return _with_observations(content)
    if content["format"] == 1:
        cases = [_with_metrics(x) if isinstance(x, dict) else x for x in cases]
    cases = [_with_source(_with_observations(case)) for case in cases]
    fits = [not was_too_large(_table(case).get("error")) for case in cases]
    marked = [x if fit else x | {"too_large": True} for x, fit in zip(cases, fits, strict=True)]
    return content | {"cases": marked}


def was_too_large(error: object) -> bool:
    """Before format 3, only its error said so."""
    return isinstance(error, str) and "can't fit" in error


def _with_observations(holder: Any) -> Any:
    for way in _OBSERVATIONS:
        holder = _updated(holder, way)
    return holder


def _updated(holder: Any, way: list[str]) -> Any:
    if not isinstance(holder, dict):
        return holder
    if not way:
        return {"methods": FORMAT_2} | _with_watches_in_launches(holder)
    return holder | {way[0]: _updated(holder[way[0]], way[1:])} if way[0] in holder else holder


def _with_watches_in_launches(measurement: dict[str, Any]) -> dict[str, Any]:
    """Format 2 watched and sampled a job in launches of their own, which had no other figures."""
    launches, watches = measurement.get("launches"), measurement.get("watches")
    if not (isinstance(launches, list) and isinstance(watches, list)):
        return measurement
    launches = list(launches)
    with suppress(KeyError, TypeError):
        for index, old in enumerate(watches[: len(launches)]):
            watch = old | {
                "start_up_seconds": old["torch_seconds"] + old["set_up_seconds"],
                "has_exited": old.get("ending_seconds") is not None,
            }
            stacks = None if index else measurement.get("job_profile")
            launches[index] = {"watch": watch, "stacks": stacks} | launches[index]
            if recompilations := old.get("recompilations"):
                launches[index] |= {"recompilations": recompilations}
    return measurement | {"launches": launches}


def _with_source(case: Any) -> Any:
    """Only words said what the other side was: `main (3f2a9c1)`, or an interpreter's path."""
    comparison = _table(_table(case).get("comparison"))
    against = comparison.get("against")
    if comparison.get("method") == "stored" or not isinstance(against, str):
        return case
    ref = re.fullmatch(r"(.+) \([0-9a-f]{7}\)", against)
    source = {"python": against} if against.startswith("/") else {"ref": ref[1] if ref else against}
    return case | {"comparison": {"source": source} | comparison}


def _with_metrics(case: dict[str, Any]) -> dict[str, Any]:
    policy = _table(case.get("policy"))
    metrics = {
        name: {
            "value": case[name],
            "unit": unit,
            "better": better,
            "kind": kind,
            "threshold": policy.get(threshold),
        }
        for name, (unit, better, kind, threshold) in _FORMAT_1_METRICS.items()
        if isinstance(case.get(name), int | float)
    }
    findings = _table(_table(case.get("comparison")).get("judgement")).get("findings")
    for metric in metrics.values():
        if metric["kind"] == "rate" and case.get("change"):
            metric |= {name: case.get(name) for name in ("change", "adjusted_change")}
            # A finding decided the verdict by something other than speed.
            metric["verdict"] = None if findings else case.get("verdict")
        elif metric["kind"] == "peak" and "peak memory " in str(findings):
            metric["verdict"] = "regressed"
    return {"metrics": metrics} | case


def _table(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}
