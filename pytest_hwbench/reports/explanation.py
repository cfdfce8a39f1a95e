"""One case's verdict in full: what happened, how sure that is, and what to do next."""

import shlex
from collections.abc import Iterator

from pytest_hwbench.diagnosis.changes import changes
from pytest_hwbench.records.judgement import Culprit, Judgement, Policy
from pytest_hwbench.records.measurement import Difference, Measurement
from pytest_hwbench.records.results import CaseResult, Comparison
from pytest_hwbench.registry.metrics import THROUGHPUT
from pytest_hwbench.reports import commands
from pytest_hwbench.reports.evidence import cautions_of, disturbances, observations_of
from pytest_hwbench.reports.machines import is_about_the_machine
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
_SHOWN_CHANGES = 5
_SHOWN_DIFF_LINES = 12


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
    if is_about_the_machine(case) and not verbose:
        return f"{case.id} machine-slower: {'; '.join(headlines(case))}; see the machine's report"
    found, changed = where(case), list(_changed(case, judgement, verbose=verbose))
    # A line that nobody edited is less of an answer than what was edited.
    leads = any(each.diff or each.package for each in judgement.culprits[:1])
    is_chosen = any(each.kind in ("switch", "setting", "arguments") for each in changes(case)[:1])
    details = [
        *(changed + found if is_chosen and not leads else found + changed),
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
        if judgement.parts and judgement.adjusted_change and case.verdict != "machine-slower":
            figure = f"{worded_change(judgement.adjusted_change)} net of the machine"
        elif could_not_be_measured(judgement, case.policy):
            figure = f"it could not be measured in this noise: {signed_change(change)}"
        threshold = percent(case.policy.threshold)
        speed = judgement.metrics.get(THROUGHPUT)
        # A warning about another metric must not come before what failed.
        place = len(found) - len(judgement.warnings) * bool(speed and speed.verdict == "regressed")
        found.insert(place, f"{'throughput ' if found else ''}{figure}, threshold {threshold}")
    return found


def causes(case: CaseResult) -> list[str]:
    """The diagnosis, the likeliest cause first."""
    judgement = case.comparison.judgement if case.comparison else None
    return [*map(str, judgement.culprits), *judgement.causes] if judgement else []


def where(case: CaseResult) -> list[tuple[str, str]]:
    """The same, with each line's text, callers and diff, and with labels."""
    assert case.comparison
    judgement = case.comparison.judgement
    lines = [line for culprit in judgement.culprits for line in _culprit(culprit)]
    return [*lines, *(("where", cause) for cause in judgement.causes)]


def _culprit(culprit: Culprit) -> Iterator[tuple[str, str]]:
    """Source starts with a bar, so that none of it is read as a command to a CI runner."""
    yield "where", printable(str(culprit))
    if culprit.source.text and culprit.source.text not in (culprit.diff or ""):
        yield "", f"| {printable(culprit.source.text)}"
    if culprit.callers:
        yield "", printable(f"called from {', from '.join(map(str, culprit.callers))}")
    for index, line in enumerate((culprit.diff or "").split("\n") if culprit.diff else ()):
        yield "" if index else "diff", f"| {printable(line)}"


def shown_changes(case: CaseResult) -> list[Difference]:
    """A file is left out if its settings are listed."""
    found = changes(case)
    settings = [each.name for each in found if each.kind == "setting"]
    return [x for x in found if not any(name.startswith(f"{x.name}: ") for name in settings)]


def _changed(case: CaseResult, judgement: Judgement, *, verbose: bool) -> Iterator[tuple[str, str]]:
    found = shown_changes(case)
    shown = found if verbose else found[:_SHOWN_CHANGES]
    if found:
        more = f"; and {len(found) - len(shown)} more (see -v)" * (len(found) > len(shown))
        yield "changed", printable("; ".join(map(str, shown)) + more)
    has_diff = any(culprit.diff for culprit in judgement.culprits)
    if case.verdict == "regressed" and not has_diff and found and found[0].diff:
        lines = found[0].diff.split("\n")[:_SHOWN_DIFF_LINES]
        for index, line in enumerate([found[0].name, *lines]):
            yield "" if index else "diff", f"| {printable(line)}"


def _unwatched(measurement: Measurement) -> Iterator[tuple[str, str]]:
    if not (measurement.watches or measurement.epochs):
        launch = measurement.launches[0]
        steps = (
            f"{plural(len(launch.step_seconds), 'step')} after the warm-up, {launch.seconds:.2g} s"
        )
        yield "watched", f"only {steps}; not the rest of the job (see --hw-watch)"


def deserves_explaining(case: CaseResult) -> bool:
    if is_about_the_machine(case):
        return False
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
    if rerun := comparison.rerun:
        paired = len(rerun.candidate.launches) + len(rerun.candidate.shared_launches)
        other += f", and then {paired} beside that commit"
    unit = "tokens" if in_tokens else "samples"
    return f"{' -> '.join(map(number, rates))} {unit}/s, {plural(launches, 'launch')}{other}"


def _evidence(case: CaseResult, comparison: Comparison) -> Iterator[tuple[str, str]]:
    judgement = comparison.judgement
    if parts := judgement.parts:
        found = [(name, getattr(parts, name)) for name in ("code", "libraries", "machine")]
        texts = [f"{name} {signed_change(change)}" for name, change in found if change]
        texts += ["the libraries are the same"] * (parts.libraries is None)
        texts += ["the probes can't tell these libraries from the machine"] * (
            parts.machine is None
        )
        yield "parts", "; ".join(texts)
    elif judgement.adjusted_change:
        on_gpu = case.measurement and case.measurement.host_share is not None
        weights = judgement.probe_weights if on_gpu else {}
        probes = ", ".join(
            f"{name} {signed(change)}" + (f" (weight {weights[name]:.2f})" if weights else "")
            for name, change in judgement.probe_changes.items()
        )
        yield "machine", f"{probes}; net of that, {worded_change(judgement.adjusted_change)}"
    if comparison.no_rerun and case.verdict not in ("unchanged", "improved"):
        yield "rerun", f"the baseline's commit was not run, since {comparison.no_rerun}"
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
        case "regressed" if case.policy.expects_other_work:
            pass
        case "regressed" | "work-changed" if not case.policy.waived:
            if command := commands.bisect(case):
                yield "to find the commit", command
            yield from commands.for_packages(case)
            yield "if intended", accept
        case "improved" | "unchanged" if stored and (case.count or case.verdict == "improved"):
            yield "to refresh the baseline", record_command
        case "no-baseline":
            yield "to record one", record_command
        case "machine-slower" if not is_about_the_machine(case):
            yield "to find the slow device", "hwbench health"
        case "inconclusive" if comparison.judgement.change is None:
            yield "to settle it", f"measure again with --hw-launches {MIN_LAUNCHES} or more"
        case "inconclusive" if case.policy.launches:
            yield "to settle it", "raise --hw-launches, or leave it out to sample until a verdict"
        case "inconclusive" if stored and not comparison.rerun:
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
    return "the nightly profile fails a slower run, unless that is within the machine's own range"
