"""One report for each machine that was slower, however many cases showed it."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from pytest_hwbench.diagnosis.lines import grouped
from pytest_hwbench.records.judgement import Judgement
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.reports.wording import plural, signed

_WORST_FIRST = ("fault", "outside", "persists", "unknown", "usual")


@dataclass(frozen=True)
class MachineReport:
    """What the `machine-slower` cases of one machine have in common."""

    headline: str
    details: list[tuple[str, str]]
    """Each with a label."""
    cases: list[CaseResult]

    @property
    def fails(self) -> bool:
        return any(case.outcome == "failed" for case in self.cases)

    def __str__(self) -> str:
        details = [f"  {label + ':':<8} {text}" for label, text in self.details]
        return "\n".join([self.headline, *details])


@dataclass(frozen=True)
class _Slower:
    """A case that found its machine slower."""

    case: CaseResult
    today: Measurement
    baseline: Measurement
    judgement: Judgement


def is_about_the_machine(case: CaseResult) -> bool:
    """Whether all that is wrong with a case is in its machine's report."""
    return case.verdict == "machine-slower" and not (case.error or case.broken_limits)


def reports(cases: Iterable[CaseResult]) -> list[MachineReport]:
    slower = [
        _Slower(case, case.measurement, case.comparison.reference, case.comparison.judgement)
        for case in filter(is_about_the_machine, cases)
        if case.measurement and case.comparison and case.comparison.reference
    ]
    by_machine = grouped(slower, lambda x: (x.today.environment.host, x.today.key.hardware))
    return [_report(group) for group in by_machine.values()]


def _report(group: list[_Slower]) -> MachineReport:
    first, judgements = group[0].today, [each.judgement for each in group]
    changes = [(x.parts and x.parts.machine) or x.change for x in judgements]
    change = median(each.estimate for each in changes if each)
    name = f"{first.environment.host} ({first.key.hardware.device})"
    headline = (
        f"{name} is slower than it was for the baselines: throughput {signed(change)} "
        f"in {plural(len(group), 'case')}"
    )
    rerun = sum(each.parts is not None for each in judgements)
    shown_by = "the probes, and not by the baseline's commit"
    if rerun:
        shown_by = f"running the baseline's commit beside {rerun} of them"
    details = [("code", f"it is no slower, as shown by {shown_by}")]
    refusals = [x.case.comparison.no_rerun for x in group if x.case.comparison and not rerun]
    details += [
        ("rerun", f"that commit was not run, since {text}")
        for text in list(filter(None, refusals))[:1]
    ]
    if probes := _probes(judgements):
        details.append(("probes", probes))
    if states := [each.machine for each in judgements if each.machine]:
        worst = min(states, key=lambda each: _WORST_FIRST.index(each.standing))
        details.append(("range", worst.evidence))
    on_cpu = first.key.hardware.is_cpu
    changed = [
        str(difference)
        for each in group
        for difference in each.today.environment.differences_since(
            each.baseline.environment, on_cpu=on_cpu
        )
        if difference.kind == "machine"
    ]
    if changed:
        details.append(("changed", "; ".join(list(dict.fromkeys(changed))[:4])))
    details.append(("to find the slow device", "hwbench health"))
    return MachineReport(headline, details, [each.case for each in group])


def _probes(judgements: list[Judgement]) -> str:
    changes = [pair for judgement in judgements for pair in judgement.probe_changes.items()]
    return ", ".join(
        f"{name} {signed(median(change for _, change in pairs))}"
        for name, pairs in grouped(changes, lambda pair: pair[0]).items()
    )
