"""What the Markdown, the page and the exports all say about a run."""

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence

from pytest_hwbench.records.counts import ANY_HOST
from pytest_hwbench.records.judgement import Change
from pytest_hwbench.records.measurement import Hardware, Key
from pytest_hwbench.records.results import CaseResult, MetricResult, Results
from pytest_hwbench.reports.explanation import explain
from pytest_hwbench.reports.wording import brief_change, plural, signed, signed_change
from pytest_hwbench.units import quantity
from pytest_hwbench.verdict.runs import commits

EDIT_KINDS = {
    "baseline": "Edited baseline",
    "threshold": "Loosened threshold",
    "removed": "Removed case",
}
_STANDINGS = ("failed", "inconclusive", "warned", "not-run", "simulated", "passed")


def standing(case: CaseResult) -> str:
    """Its outcome, with the cases that say nothing about speed kept out of the passed ones."""
    if case.outcome in ("failed", "not-run"):
        return case.outcome
    if case.simulated and not case.count:
        return "simulated"
    return "inconclusive" if case.verdict == "inconclusive" else case.outcome


def key_of(case: CaseResult) -> Key | None:
    """What a case ran on, for real or in a simulation."""
    return case.observation.key if case.observation else None


def worst_first(cases: Iterable[CaseResult]) -> list[CaseResult]:
    def rank(case: CaseResult) -> tuple[int, bool, float]:
        return _STANDINGS.index(standing(case)), case.verdict != "regressed", -_harm(case)

    return sorted(cases, key=rank)


def _harm(case: CaseResult) -> float:
    """The largest relative change for the worse, in throughput or in a metric that regressed."""
    others = [
        abs(metric.change.estimate) if metric.change else 1.0
        for metric in case.metrics.values()
        if metric.verdict == "regressed" and metric.kind != "rate"
    ]
    return max([-case.change.estimate if case.change else 0.0, *others])


def failing_change(case: CaseResult) -> tuple[str, Change] | None:
    """The metric that regressed most, and its change, if throughput did not regress."""
    worse = {name: x for name, x in case.metrics.items() if x.verdict == "regressed"}
    if any(metric.kind == "rate" for metric in worse.values()):
        return None
    changes = [(name, metric.change) for name, metric in worse.items() if metric.change]
    return max(changes, key=lambda each: abs(each[1].estimate), default=None)


def change_cell(case: CaseResult) -> str | None:
    """What a table's column of changes says of a case."""
    if failing := failing_change(case):
        return f"{failing[0]} {signed(failing[1].estimate)}"
    return signed_change(case.change) if case.change else None


def status(results: Results) -> str:
    """`failed`, `warned` or `passed`. A run that left something unchecked is never `passed`."""
    if results.exit_status:
        return "failed"
    return "passed" if set(map(standing, results.cases)) == {"passed"} else "warned"


def headline(results: Results) -> str:
    counts = Counter(map(standing, results.cases))
    parts = [f"{counts[name]} {name.replace('-', ' ')}" for name in _STANDINGS if counts[name]]
    alarms = {
        "the run failed": results.errors,
        "edits need approval": results.edits and not results.edits_approved,
    }
    return "; ".join([*(text for text in alarms if alarms[text]), ", ".join(parts) or "no cases"])


def tally(cases: Sequence[CaseResult]) -> str:
    """How many cases were shown to be no slower. It is empty if none was compared."""
    if not any(case.comparison for case in cases):
        return ""
    others = Counter(map(verdict_label, cases))
    shown = others.pop("unchanged", 0) + others.pop("improved", 0)
    rest = "; ".join(f"{count} {label}" for label, count in sorted(others.items()))
    claim = "do no more work" if any(case.count for case in cases) else "be no slower"
    return f"Shown to {claim}: {shown} of {plural(len(cases), 'case')}" + (
        f" ({rest})." if rest else "."
    )


def mixed_commits(cases: Sequence[CaseResult]) -> str:
    """A warning, if the cases were not all measured at one commit."""
    found = commits(cases)
    return f"These results are of {len(found)} commits: {', '.join(found)}." if found[1:] else ""


def verdict_label(case: CaseResult) -> str:
    if case.outcome == "not-run":
        return "not run"
    if case.simulated and not case.count:
        return "simulated, error" if case.error else "simulated"
    if case.error:
        return f"{case.verdict}, error" if case.verdict else "error"
    waived = " (waived)" if case.policy.waived and case.outcome == "warned" else ""
    if case.broken_limits:
        return f"{case.verdict}, beyond a limit" if case.verdict else "beyond a limit"
    return f"{case.verdict or ('counted' if case.count else 'measured')}{waived}"


def shown_metrics(case: CaseResult) -> dict[str, MetricResult]:
    """The metrics for a table of their own. Other tables have the usual figures, and quality."""
    return {
        name: metric
        for name, metric in case.metrics.items()
        if name in case.policy.thresholds
        or case.count
        or (metric.kind != "rate" and metric.verdict not in (None, "unchanged"))
        or (metric.kind != "quality" and name in case.further_metrics)
    }


def metric_rows(cases: Iterable[CaseResult]) -> list[dict[str, str | None]]:
    return [
        {
            "case": case.id,
            "metric": name,
            "value": quantity(metric.unit, metric.value),
            "before": None if metric.reference is None else quantity(metric.unit, metric.reference),
            "change": brief_change(metric.change) if metric.change else None,
            "verdict": _metric_verdict(metric),
        }
        for case in cases
        for name, metric in shown_metrics(case).items()
    ]


def _metric_verdict(metric: MetricResult) -> str | None:
    verdict = metric.verdict or ("not gated" if metric.reference is not None else None)
    return f"{verdict}: {metric.remark}" if metric.remark else verdict


def accept_command(case: CaseResult) -> str:
    return shlex.join(["hwbench", "accept", "RESULTS.json", "-k", case.id, "--reason", "TEXT"])


def explanation(
    case: CaseResult, record_command: str | None = None, *, verbose: bool = True
) -> str:
    text = explain(case, record_command or accept_command(case), verbose=verbose)
    # A test can fail an assertion of its own after it got a verdict.
    return f"{text}\n  error:   {case.error}" if case.error and case.error not in text else text


def machine_name(hardware: Hardware) -> str:
    if hardware.cpu == ANY_HOST:
        return f"{'a CPU' if hardware.is_cpu else f'a simulated {hardware.device}'} (counted)"
    if hardware.is_cpu:
        return hardware.cpu
    memory = f" {hardware.memory_gib} GiB" if hardware.memory_gib else ""
    return f"{hardware.device}{memory} on {hardware.cpu}"
