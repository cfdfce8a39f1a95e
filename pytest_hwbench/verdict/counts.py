"""Judging counted work. Counts are exact, so there is no interval, and they claim no speed."""

import re

from pytest_hwbench.diagnosis import sites
from pytest_hwbench.diagnosis.changes import with_findings
from pytest_hwbench.records import methods
from pytest_hwbench.records.counts import Count
from pytest_hwbench.records.judgement import (
    Change,
    Judgement,
    Method,
    MetricJudgement,
    Policy,
)
from pytest_hwbench.records.measurement import Key
from pytest_hwbench.records.metrics import counted
from pytest_hwbench.records.profile import Counts
from pytest_hwbench.records.results import CaseResult, Comparison, metric_results
from pytest_hwbench.registry.metrics import (
    COUNTED,
    FLOPS,
    METRICS,
    PEAK_MEMORY,
    THROUGHPUT,
    WEIGHTED_FLOPS,
)
from pytest_hwbench.verdict import judge, work
from pytest_hwbench.verdict.metrics import broken_limits


def judge_counts(reference: Count, candidate: Count, policy: Policy) -> Judgement:
    if methods.STEPS in methods.unlike(reference.methods, candidate.methods):
        warning = "nothing was gated, since the baseline's release took something else for a step"
        return Judgement(verdict="inconclusive", warnings=[warning], ungated=[THROUGHPUT, *COUNTED])
    if changes := work.declared_changes(reference, candidate):
        return Judgement(verdict="work-changed", findings=changes)
    old, new = reference.counts, candidate.counts
    ungated = [name for name in COUNTED if name not in old.totals.keys() & new.totals.keys()]
    if methods.RULES in methods.unlike(reference.methods, candidate.methods):
        old, new = _by_the_same_rules(old), _by_the_same_rules(new)
    metrics: dict[str, MetricJudgement] = {}
    findings, fallen, grown = [], [], []
    for name in (x for x in COUNTED if x not in ungated):
        before, now = old.totals[name], new.totals[name]
        threshold = policy.threshold_of(METRICS[name]) or 0
        slack = 0 if name == PEAK_MEMORY else METRICS[name].slack  # That one is for timed runs.
        margin = max(before * threshold, slack, 1e-9)
        change = now / before - 1 if before else None
        metrics[name] = MetricJudgement(
            verdict="regressed" if now > before + margin else "unchanged",
            change=None if change is None else Change(estimate=change, low=change, high=change),
            reference=before if now == candidate.counts.totals[name] else None,
        )
        if name == WEIGHTED_FLOPS and _follows_flops(metrics, threshold):
            continue
        if now > before + margin:
            findings.append(f"{sites.worded(name, before, now)}, threshold {threshold * 100:g}%")
            grown.append(name)
        elif now < before - margin:
            fallen.append(sites.worded(name, before, now))
    notes = []
    if fallen and findings:
        notes = [f"this is a trade, since it also does less: {'; '.join(fallen)}"]
    elif fallen:
        notes = [f"it does less, which only a timed run can show to be faster: {'; '.join(fallen)}"]
    if revised := [x for x in metrics if new.totals[x] != candidate.counts.totals[x]]:
        labels = " and ".join(str(METRICS[name].label) for name in revised)
        notes.append(f"in {labels}, operators that the baseline's release miscounted are left out")
    culprits, causes = sites.explain(old, new, grown)
    return Judgement(
        verdict="regressed" if grown else "unchanged",
        metrics=metrics,
        findings=findings,
        notes=notes,
        culprits=culprits,
        causes=causes,
        ungated=[*revised, *ungated],
    )


def _by_the_same_rules(counts: Counts) -> Counts:
    """Without the work that two releases count differently."""
    totals, kept = dict(counts.totals), []
    for site in counts.sites:
        patterns = methods.REVISED_OPERATORS.items()
        revised = [name for name, pattern in patterns if re.search(pattern, site.operator)]
        for name in revised:
            totals[name] = max(0, round(totals[name] - site.counts.get(name, 0), 3))
        alike = {name: value for name, value in site.counts.items() if name not in revised}
        kept.append(site.model_copy(update={"counts": alike}))
    return counts.model_copy(update={"totals": totals, "sites": kept})


def _follows_flops(metrics: dict[str, MetricJudgement], threshold: float) -> bool:
    """Whether the weighted FLOPs only repeat what the plain ones say."""
    plain, weighted = metrics[FLOPS], metrics[WEIGHTED_FLOPS]
    if not (plain.change and weighted.change) or plain.verdict != weighted.verdict:
        return False
    return abs(plain.change.estimate - weighted.change.estimate) <= threshold


def compare(
    reference: Count, candidate: Count, policy: Policy, method: Method, against: str
) -> Comparison:
    if changes := work.argument_changes(reference, candidate, method):
        judgement = Judgement(verdict="work-changed", findings=changes)
    else:
        judgement = judge_counts(reference, candidate, policy)
    return Comparison(
        method=method, against=against, judgement=judgement, reference_count=reference
    )


def compare_stored(
    baseline: Count | None, candidate: Count, policy: Policy, others: list[Key]
) -> Comparison:
    """`others` are the keys that the case does have baselines for."""
    if baseline is None:
        return judge.without_baseline(candidate.key, others)
    return compare(baseline, candidate, policy, "stored", judge.baseline_name(baseline))


def conclude(count: Count, comparison: Comparison | None, policy: Policy) -> CaseResult:
    judgement = comparison.judgement if comparison else None
    broken = broken_limits(counted(count), policy.limits)
    case = CaseResult(
        id=count.key.id,
        outcome=judge.outcome_of(judgement, policy, broken),
        peak_memory_bytes=round(count.counts.totals[PEAK_MEMORY]),
        verdict=judgement.verdict if judgement else None,
        metrics=metric_results(counted(count), judgement, policy),
        broken_limits=broken,
        policy=policy,
        comparison=comparison,
        simulated=count.simulated,
        count=count,
    )
    return with_findings(case)
