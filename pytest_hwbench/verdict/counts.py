"""Judging counted work. Counts are exact, so there is no interval, and they claim no speed."""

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
from pytest_hwbench.records.results import CaseResult, Comparison, metric_results
from pytest_hwbench.registry.metrics import COUNTED, METRICS, PEAK_MEMORY, THROUGHPUT
from pytest_hwbench.verdict import judge, work
from pytest_hwbench.verdict.metrics import broken_limits


def judge_counts(reference: Count, candidate: Count, policy: Policy) -> Judgement:
    if methods.STEPS in methods.unlike(reference.methods, candidate.methods):
        warning = "nothing was gated, since the baseline's release took something else for a step"
        return Judgement(verdict="inconclusive", warnings=[warning], ungated=[THROUGHPUT, *COUNTED])
    if changes := work.declared_changes(reference, candidate):
        return Judgement(verdict="work-changed", findings=changes)
    old, new = reference.counts, candidate.counts
    metrics, findings, fallen = {}, [], []
    for name in COUNTED:
        before, now = old.totals[name], new.totals[name]
        threshold = policy.threshold_of(METRICS[name]) or 0
        grew = now > before * (1 + threshold) + 1e-9
        change = now / before - 1 if before else None
        metrics[name] = MetricJudgement(
            verdict="regressed" if grew else "unchanged",
            change=None if change is None else Change(estimate=change, low=change, high=change),
            reference=before,
        )
        if grew:
            findings.append(f"{sites.worded(name, before, now)}, threshold {threshold * 100:g}%")
        elif now < before * (1 - threshold) - 1e-9:
            fallen.append(sites.worded(name, before, now))
    notes = []
    if fallen and findings:
        notes = [f"this is a trade, since it also does less: {'; '.join(fallen)}"]
    elif fallen:
        notes = [f"it does less, which only a timed run can show to be faster: {'; '.join(fallen)}"]
    grown = [name for name in COUNTED if metrics[name].verdict == "regressed"]
    culprits, causes = sites.explain(old, new, grown)
    return Judgement(
        verdict="regressed" if grown else "unchanged",
        metrics=metrics,
        findings=findings,
        notes=notes,
        culprits=culprits,
        causes=causes,
    )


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
