"""One case's verdict in full: what happened, how sure that is, and what to do next."""

import shlex
from collections.abc import Iterator

from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.results import CaseResult, Comparison
from pytest_hwbench.reports.wording import (
    conditions,
    number,
    percent,
    plural,
    signed,
    worded_change,
)

_METHODS = {
    "stored": "against",
    "paired-steps": "taking turns with",
    "paired-launches": "alternating whole launches with",
}


def explain(case: CaseResult, record_command: str) -> str:
    """`record_command` is the command that would make this measurement the baseline."""
    comparison, measurement = case.comparison, case.measurement
    if comparison is None or measurement is None:
        return f"{case.id}{f' {case.verdict}' if case.verdict else ''}: {case.error}"
    judgement = comparison.judgement
    speed = []
    if judgement.change:
        speed = [f"{worded_change(judgement.change)}, threshold {percent(case.policy.threshold)}"]
    waived = " (waived by --hw-accept)" if case.policy.waived and case.outcome == "warned" else ""
    headline = "; ".join([*judgement.findings, *speed]) or "see below"
    details = [
        *_evidence(measurement, comparison),
        *(("note", note) for note in [*judgement.notes, *cautions(measurement)]),
        *_next_steps(case, comparison, record_command),
    ]
    return "\n".join(
        [
            f"{case.id} {judgement.verdict}{waived}: {headline}",
            f"  {_rates(measurement, comparison)} ({conditions(measurement.key)})",
            *(f"  {label + ':':<8} {text}" for label, text in details),
        ]
    )


def cautions(measurement: Measurement) -> list[str]:
    """What a reader should know before trusting a measurement."""
    launches = measurement.launches
    counts = {
        "step times were still falling when the warm-up ended, in {}": (
            sum(not launch.settled for launch in launches),
            "launch",
        ),
        "{} began among the timed steps": (
            sum(launch.compilations for launch in launches),
            "compilation",
        ),
        "{} that the gradient scaler skipped did not count": (
            sum(len(launch.skipped_seconds) for launch in launches),
            "step",
        ),
    }
    return [text.format(plural(count, noun)) for text, (count, noun) in counts.items() if count]


def deserves_explaining(case: CaseResult) -> bool:
    return case.outcome != "passed" or case.verdict in ("improved", "new")


def _rates(measurement: Measurement, comparison: Comparison) -> str:
    sides = [side for side in (comparison.reference, measurement) if side]
    in_tokens = all(side.tokens_per_second for side in sides)
    rates = " -> ".join(
        number((in_tokens and side.tokens_per_second) or side.samples_per_second) for side in sides
    )
    other = f" {_METHODS[comparison.method]} {comparison.against}" if comparison.reference else ""
    launches = plural(len(measurement.launches), "launch")
    return f"{rates} {'tokens' if in_tokens else 'samples'}/s, {launches}{other}"


def _evidence(measurement: Measurement, comparison: Comparison) -> Iterator[tuple[str, str]]:
    judgement = comparison.judgement
    if judgement.adjusted_change:
        probes = ", ".join(f"{k} {signed(v)}" for k, v in judgement.probe_changes.items())
        yield "machine", f"{probes}; net of that, {worded_change(judgement.adjusted_change)}"
    if comparison.reference:
        old, new = _environment(comparison.reference), _environment(measurement)
        changed = [
            f"{name} {old.get(name) or 'none'} -> {new.get(name) or 'none'}"
            for name in old | new
            if old.get(name) != new.get(name)
        ]
        if changed:
            yield "changed", "; ".join(changed)


def _environment(measurement: Measurement) -> dict[str, object]:
    environment = measurement.environment
    facts = environment.stack | environment.model_dump(exclude={"stack", "devices"})
    if measurement.settings.device != "cpu":
        facts["devices"] = ",".join(environment.devices)
    return facts


def _next_steps(
    case: CaseResult, comparison: Comparison, record_command: str
) -> Iterator[tuple[str, str]]:
    stored = comparison.method == "stored"
    accept = record_command if stored else f"add --hw-accept {shlex.quote(case.id)}"
    if case.outcome == "failed" and case.verdict in ("machine-slower", "inconclusive"):
        yield "fails", _why_it_fails(case, case.policy)
    match case.verdict:
        case "regressed" | "work-changed" if not case.policy.waived:
            yield "if intended", accept
        case "improved" if stored:
            yield "to refresh the baseline", record_command
        case "no-baseline":
            yield "to record one", record_command
        case "machine-slower":
            yield "to judge the code alone", "use --compare-ref"
        case "inconclusive" if stored:
            yield "to settle it", "use --compare-ref, which cancels the machine's drift"
        case "inconclusive":
            yield "to settle it", "raise --hw-budget or --hw-steps, or use a quieter machine"


def _why_it_fails(case: CaseResult, policy: Policy) -> str:
    if case.change and case.change.estimate < -policy.max_slowdown:
        return f"nothing excuses more than {percent(policy.max_slowdown)} (--hw-max-slowdown)"
    if case.verdict == "inconclusive" and policy.fail_inconclusive:
        return "by --hw-fail-inconclusive"
    return "the nightly profile fails a slower run, whatever the cause"
