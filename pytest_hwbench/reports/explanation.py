"""One case's verdict in full: what happened, how sure that is, and what to do next."""

import shlex
from collections.abc import Iterator

from pytest_hwbench.records.judgement import Culprit, Policy
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.results import CaseResult, Comparison
from pytest_hwbench.registry.metrics import THROUGHPUT
from pytest_hwbench.reports import commands
from pytest_hwbench.reports.evidence import cautions_of, disturbances, observations_of
from pytest_hwbench.reports.wording import (
    bracketed,
    conditions,
    number,
    percent,
    plural,
    printable,
    signed,
    signed_change,
    worded_change,
)
from pytest_hwbench.values import MIN_LAUNCHES
from pytest_hwbench.verdict import sharing
from pytest_hwbench.verdict.judge import could_not_be_measured, fails, is_too_slow

_METHODS = {
    "stored": "against",
    "paired-steps": "taking turns with",
    "paired-launches": "alternating whole launches with",
}
_DETAIL = ("quality", "data", "trained", "devices", "trace", "estimate")


def explain(case: CaseResult, record_command: str, *, verbose: bool = True) -> str:
    """What happened, by how much, where, and what to run next, in that order.

    `record_command` is the command that would make this result the baseline.
    """
    comparison, side = case.comparison, case.measurement or case.count
    if comparison is None or side is None:
        cause = case.error or "; ".join(case.broken_limits)
        return f"{case.id}{f' {case.verdict}' if case.verdict else ''}: {cause}"
    judgement = comparison.judgement
    waived = " (waived by --hw-accept)" if case.policy.waived and case.outcome == "warned" else ""
    beyond = ", and beyond a limit" if case.broken_limits else ""
    details = [
        *(line for culprit in judgement.culprits for line in _culprit(culprit)),
        *(("where", cause) for cause in judgement.causes),
        *_evidence(case, comparison),
        *observations_of(case),
        *(_unwatched(case.measurement) if case.measurement else ()),
        *(("trace", path) for path in case.traces),
        *(("note", note) for note in [*judgement.notes, *cautions_of(case)]),
    ]
    headline = "; ".join(headlines(case)) or "see below"
    hidden = () if verbose else _DETAIL
    shown = [(label, text) for label, text in details if label not in hidden]
    if len(shown) < len(details):
        labels = dict.fromkeys(label for label, _ in details if label in hidden)
        shown.append(("more", f"-v adds {', '.join(labels)}"))
    shown += next_steps(case, comparison, record_command)
    return "\n".join(
        [
            f"{case.id} {judgement.verdict}{waived}{beyond}: {headline}",
            f"  {how_compared(case, comparison)}{bracketed(conditions(side.key))}",
            *(f"  {label and label + ':':<8} {text}" for label, text in shown),
        ]
    )


def headlines(case: CaseResult) -> list[str]:
    """What decided the verdict, with its size."""
    if case.comparison is None:
        return case.broken_limits
    judgement = case.comparison.judgement
    found = [*case.broken_limits, *judgement.findings, *judgement.warnings]
    if change := judgement.change:
        figure = worded_change(change)
        if could_not_be_measured(judgement, case.policy):
            figure = f"it could not be measured in this noise: {signed_change(change)}"
        threshold = percent(case.policy.threshold)
        found.append(f"{'throughput ' if found else ''}{figure}, threshold {threshold}")
    return found


def causes(case: CaseResult) -> list[str]:
    """The diagnosis, the likeliest cause first."""
    judgement = case.comparison.judgement if case.comparison else None
    return [*map(str, judgement.culprits), *judgement.causes] if judgement else []


def _culprit(culprit: Culprit) -> Iterator[tuple[str, str]]:
    """Source starts with a bar, so that none of it is read as a command to a CI runner."""
    yield "where", printable(str(culprit))
    if culprit.source.text not in (culprit.diff or ""):
        yield "", f"| {printable(culprit.source.text)}"
    if culprit.callers:
        yield "", printable(f"called from {', from '.join(map(str, culprit.callers))}")
    for index, line in enumerate((culprit.diff or "").split("\n") if culprit.diff else ()):
        yield "" if index else "diff", f"| {printable(line)}"


def _unwatched(measurement: Measurement) -> Iterator[tuple[str, str]]:
    if not (measurement.watches or measurement.epochs):
        launch = measurement.launches[0]
        steps = (
            f"{plural(len(launch.step_seconds), 'step')} after the warm-up, {launch.seconds:.2g} s"
        )
        yield "watched", f"only {steps}; not the rest of the job (see --hw-watch)"


def deserves_explaining(case: CaseResult) -> bool:
    judgement = case.comparison.judgement if case.comparison else None
    noted = bool(judgement and (judgement.notes or judgement.ungated))
    return noted or case.outcome in ("warned", "failed") or case.verdict in ("improved", "new")


def how_compared(case: CaseResult, comparison: Comparison) -> str:
    if count := case.count:
        other = f" against {comparison.against}" if comparison.reference_count else ""
        card = f" on a simulated {count.key.hardware.device}" if count.simulated else ""
        return f"work per step, counted over {plural(count.steps, 'step')}{card}{other}"
    assert case.measurement
    measurement, reference = case.measurement, comparison.reference
    in_tokens = all(side.tokens_per_second for side in [measurement, reference or measurement])
    name = "tokens_per_second" if in_tokens else THROUGHPUT
    rates = [getattr(side, name) for side in filter(None, [reference, measurement])]
    if reference and (judged := comparison.judgement.metrics.get(name)) and judged.reference:
        rates[0] = judged.reference
    launches, method = len(measurement.launches), _METHODS[comparison.method]
    if reference and comparison.method != "stored" and sharing.sides(reference, measurement):
        method = f"and then {len(measurement.shared_launches)} sharing a core with"
    elif measurement.confirmations:
        method = f"and part of another, {method}"
    other = f" {method} {comparison.against}" if reference else ""
    unit = "tokens" if in_tokens else "samples"
    return f"{' -> '.join(map(number, rates))} {unit}/s, {plural(launches, 'launch')}{other}"


def _evidence(case: CaseResult, comparison: Comparison) -> Iterator[tuple[str, str]]:
    judgement, side = comparison.judgement, case.observation
    if judgement.adjusted_change:
        on_gpu = case.measurement and case.measurement.host_share is not None
        weights = judgement.probe_weights if on_gpu else {}
        probes = ", ".join(
            f"{name} {signed(change)}" + (f" (weight {weights[name]:.2f})" if weights else "")
            for name, change in judgement.probe_changes.items()
        )
        yield "machine", f"{probes}; net of that, {worded_change(judgement.adjusted_change)}"
    if side and (other := comparison.reference or comparison.reference_count):
        changed = side.environment.changes_since(other.environment, on_cpu=side.key.hardware.is_cpu)
        # A count is the same on any host.
        if changed := [
            x for x in changed if not (case.count and x.startswith(("host ", "kernel ")))
        ]:
            yield "changed", "; ".join(changed)
    if comparison.reference:
        yield from (("note", f"the other side: {x}") for x in disturbances(comparison.reference))


def next_steps(
    case: CaseResult, comparison: Comparison, record_command: str
) -> Iterator[tuple[str, str]]:
    stored = comparison.method == "stored"
    accept = record_command if stored else f"add --hw-accept {shlex.quote(case.id)}"
    doubtful = case.verdict in ("machine-slower", "inconclusive")
    if doubtful and case.outcome == "failed" and fails(comparison.judgement, case.policy):
        yield "fails", _why_it_fails(case, case.policy)
    if ungated := comparison.judgement.ungated:
        names = "its metrics" if THROUGHPUT in ungated else ", ".join(ungated)
        yield f"to gate {names} again", record_command
    match case.verdict:
        case "inconclusive" if THROUGHPUT in ungated:
            pass
        case "work-changed" if commands.has_other_arguments(case):
            yield "to keep a baseline for each", commands.as_variant(case)
            yield "to replace the baseline", record_command
        case "regressed" | "work-changed" if not case.policy.waived:
            if command := commands.bisect(case):
                yield "to find the commit", command
            yield "if intended", accept
        case "improved" | "unchanged" if stored and (case.count or case.verdict == "improved"):
            yield "to refresh the baseline", record_command
        case "no-baseline":
            yield "to record one", record_command
        case "machine-slower":
            yield "to find the slow device", "hwbench health"
            yield "to judge the code alone", "use --compare-ref"
        case "inconclusive" if comparison.judgement.change is None:
            yield "to settle it", f"measure again with --hw-launches {MIN_LAUNCHES} or more"
        case "inconclusive" if case.policy.launches:
            yield "to settle it", "raise --hw-launches, or leave it out to sample until a verdict"
        case "inconclusive" if stored:
            yield "to settle it", "use --compare-ref, which cancels the machine's drift"
        case "inconclusive":
            yield "to settle it", "raise --hw-budget or --hw-steps, or use a quieter machine"


def _why_it_fails(case: CaseResult, policy: Policy) -> str:
    if case.change is None:
        return "nothing could be compared"
    if case.comparison and is_too_slow(case.comparison.judgement, policy):
        limit = percent(policy.max_slowdown)
        return f"a slowdown over {limit} fails whatever its cause (--hw-max-slowdown)"
    if case.verdict == "inconclusive" and policy.fail_inconclusive:
        return "by --hw-fail-inconclusive"
    return "the nightly profile fails a slower run, whatever the cause"
