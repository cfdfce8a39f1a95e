"""What the Markdown, the page and the exports all say about a run."""

import shlex
from collections import Counter
from collections.abc import Iterable

from pytest_hwbench.records.measurement import Hardware
from pytest_hwbench.records.results import CaseResult, Results
from pytest_hwbench.reports.explanation import explain

EDIT_KINDS = {
    "baseline": "Edited baseline",
    "threshold": "Loosened threshold",
    "removed": "Removed case",
}
_OUTCOMES = ("failed", "warned", "not-run", "passed")


def worst_first(cases: Iterable[CaseResult]) -> list[CaseResult]:
    def rank(case: CaseResult) -> tuple[int, bool, float]:
        change = case.change.estimate if case.change else 0.0
        return _OUTCOMES.index(case.outcome), case.verdict != "regressed", change

    return sorted(cases, key=rank)


def status(results: Results) -> str:
    """`failed`, `warned` or `passed`. A run that left something unchecked is never `passed`."""
    if results.exit_status:
        return "failed"
    return "passed" if {case.outcome for case in results.cases} == {"passed"} else "warned"


def headline(results: Results) -> str:
    counts = Counter[str](case.outcome for case in results.cases)
    parts = [f"{counts[name]} {name.replace('-', ' ')}" for name in _OUTCOMES if counts[name]]
    alarms = {
        "the run failed": results.errors,
        "edits need approval": results.edits and not results.edits_approved,
    }
    return "; ".join([*(text for text in alarms if alarms[text]), ", ".join(parts) or "no cases"])


def verdict_label(case: CaseResult) -> str:
    if case.outcome == "not-run":
        return "not run"
    if case.error:
        return f"{case.verdict}, error" if case.verdict else "error"
    waived = " (waived)" if case.policy.waived and case.outcome == "warned" else ""
    return f"{case.verdict or 'measured'}{waived}"


def accept_command(case: CaseResult) -> str:
    return shlex.join(["hwbench", "accept", "RESULTS.json", "-k", case.id, "--reason", "TEXT"])


def explanation(case: CaseResult, record_command: str | None = None) -> str:
    text = explain(case, record_command or accept_command(case))
    # A test can fail an assertion of its own after it got a verdict.
    return f"{text}\n  error:   {case.error}" if case.error and case.error not in text else text


def machine_name(hardware: Hardware) -> str:
    if hardware.device == "cpu":
        return hardware.cpu
    memory = f" {hardware.memory_gib} GiB" if hardware.memory_gib else ""
    return f"{hardware.device}{memory} on {hardware.cpu}"
