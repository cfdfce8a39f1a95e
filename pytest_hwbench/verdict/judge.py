"""From two measurements to a verdict, and from a verdict to a test's outcome."""

from pytest_hwbench.diagnosis import causes as diagnosis
from pytest_hwbench.diagnosis.timeline import without_one_offs
from pytest_hwbench.records.judgement import Judgement, Method, Outcome, Policy, Verdict
from pytest_hwbench.records.measurement import Key, Measurement, Observation
from pytest_hwbench.records.metrics import observed
from pytest_hwbench.records.results import CaseResult, Comparison
from pytest_hwbench.registry.metrics import JOB_SECONDS
from pytest_hwbench.values import MIN_LAUNCHES
from pytest_hwbench.verdict import sharing, speed, training, work
from pytest_hwbench.verdict.job import JOB_METRICS
from pytest_hwbench.verdict.metrics import MetricComparison, broken_limits, worst

_WARNED = ("machine-slower", "inconclusive", "no-baseline")


def judge(
    reference: Measurement, candidate: Measurement, method: Method, policy: Policy
) -> Judgement:
    if changes := work.argument_changes(reference, candidate, method):
        return Judgement(verdict="work-changed", findings=changes)
    reference = work.recounted(reference, candidate)
    if changes := work.work_changes(reference, candidate):
        return Judgement(verdict="work-changed", findings=changes)
    launches = min(len(reference.launches), len(candidate.launches))
    if launches < MIN_LAUNCHES:
        lack = f"a verdict needs {MIN_LAUNCHES} launches per side, and one side has {launches}"
        return Judgement(verdict="inconclusive", findings=[lack])
    shared = None if method == "stored" else sharing.sides(reference, candidate)
    old, new, one_offs = without_one_offs(*(shared or (reference, candidate)))
    metrics = MetricComparison(old, new, method, policy, shared=bool(shared))
    if changes := metrics.redefinitions():
        return Judgement(verdict="work-changed", findings=changes)
    judgement, policy = metrics.throughput(), metrics.policy
    verdict = judgement.verdict
    if verdict == "machine-slower" and _only_seems_too_slow(judgement, policy):
        verdict = "inconclusive"  # Sampling goes on until the interval decides the outcome.
    doubts = work.doubts(reference, candidate, policy.threshold, faster=verdict == "improved")
    if doubts and verdict == "improved":
        verdict = "unchanged"
    judged, review = metrics.judge(judgement.model_copy(update={"verdict": verdict}))
    judged = sharing.at_own_speed(judged, candidate) if shared else judged
    review = training.review(reference, candidate) + review
    if candidate.watch_error:
        review.warnings.append("a watch of the job could not start")
    for step in one_offs:
        review.notes.append(f"throughput leaves out step {step}, a one-off that the job's time has")
    return judgement.model_copy(
        update={
            "verdict": "regressed" if review.faults else worst(verdict, judged),
            "metrics": judged,
            "findings": review.faults,
            "warnings": [*doubts, *review.warnings],
            "notes": [*judgement.notes, *review.notes],
        }
    )


def compare(
    reference: Measurement, candidate: Measurement, policy: Policy, method: Method, against: str
) -> Comparison:
    judgement = judge(reference, candidate, method, policy)
    policy = policy_for(candidate, policy)
    if wants_diagnosis(judgement, policy):
        slower = has_slower_steps(judgement, policy)
        judgement = diagnosis.diagnose(reference, candidate, judgement, slower_steps=slower)
    return Comparison(method=method, against=against, judgement=judgement, reference=reference)


def policy_for(measurement: Measurement, policy: Policy) -> Policy:
    return policy.resolved(each.metric for each in observed(measurement).values())


def verdict_of_launches(judgement: Judgement) -> Verdict:
    """The verdict, without the doubts that only another watch of the job could settle."""
    if judgement.verdict != "inconclusive" or JOB_SECONDS not in judgement.metrics:
        return judgement.verdict
    return worst("unchanged", {k: v for k, v in judgement.metrics.items() if k not in JOB_METRICS})


def wants_diagnosis(judgement: Judgement, policy: Policy) -> bool:
    return has_slower_steps(judgement, policy) or bool(
        diagnosis.slow_job_metric(judgement) or diagnosis.memory_gained(judgement)
    )


def has_slower_steps(judgement: Judgement, policy: Policy) -> bool:
    """Whether throughput is lower, and the code is or may be the reason."""
    changes = filter(None, [judgement.change, judgement.adjusted_change])
    slower = any(each.estimate <= -policy.threshold and each.high < 0 for each in changes)
    suspect = judgement.verdict == "inconclusive" and fails(judgement, policy)
    suspect = suspect and not could_not_be_measured(judgement, policy)
    return slower and (judgement.verdict == "regressed" or suspect)


def compare_stored(
    baseline: Measurement | None, candidate: Measurement, policy: Policy, others: list[Key]
) -> Comparison:
    """`others` are the keys that the case does have baselines for."""
    if baseline is None:
        return without_baseline(candidate.key, others)
    return compare(baseline, candidate, policy, "stored", baseline_name(baseline))


def baseline_name(baseline: Observation) -> str:
    date = baseline.recorded_at
    commit = f" (commit {baseline.commit})" if baseline.commit else ""
    return f"the baseline of {date.day} {date:%B %Y}{commit}"


def without_baseline(wanted: Key, stored: list[Key]) -> Comparison:
    def flat(key: Key) -> dict[str, object]:
        return key.model_dump(exclude={"id", "hardware", "ignores"}) | key.hardware.model_dump()

    findings = [
        "one is stored for "
        + ", ".join(
            f"{name} {flat(key).get(name)} (here {flat(wanted).get(name)})"
            for name in flat(key) | flat(wanted)
            if flat(key).get(name) != flat(wanted).get(name)
        )
        for key in stored
    ]
    findings = findings or ["nothing is stored for this case"]
    judgement = Judgement(verdict="no-baseline", findings=findings)
    return Comparison(method="stored", against="", judgement=judgement)


def is_too_slow(judgement: Judgement, policy: Policy) -> bool:
    """Whether the raw slowdown is clearly beyond what any profile lets a machine excuse."""
    change = judgement.change
    return change is not None and speed.is_clearly_slower(change, policy.max_slowdown)


def could_not_be_measured(judgement: Judgement, policy: Policy) -> bool:
    """Whether the estimate is past the limit, in noise so loud that it shows no slowdown."""
    change = judgement.change
    return (
        judgement.verdict == "inconclusive"
        and change is not None
        and change.estimate <= -policy.max_slowdown
        and not speed.is_clearly_slower(change, min(policy.threshold, policy.max_slowdown))
    )


def _raw_limit(policy: Policy) -> float:
    """The raw slowdown that fails, whatever its cause."""
    nightly = policy.profile == "nightly"
    return min(policy.threshold, policy.max_slowdown) if nightly else policy.max_slowdown


def _only_seems_too_slow(judgement: Judgement, policy: Policy) -> bool:
    change, limit = judgement.change, _raw_limit(policy)
    if change is None:
        return False
    return change.estimate <= -limit and not speed.is_clearly_slower(change, limit)


def fails(judgement: Judgement, policy: Policy) -> bool:
    """Whether a verdict fails its test, waivers aside."""
    match judgement.verdict:
        case "regressed" | "work-changed":
            return True
        case "no-baseline":
            return not policy.allow_no_baseline
        case "machine-slower":
            return policy.profile == "nightly" or is_too_slow(judgement, policy)
        case "inconclusive":
            if judgement.change is None or policy.fail_inconclusive:
                return True  # Without a change, nothing was compared.
            # Slower by the machine or by the code: the nightly profile fails either.
            limit = _raw_limit(policy) if judgement.adjusted_change else policy.max_slowdown
            return speed.is_clearly_slower(judgement.change, limit)
    return False


def conclude(measurement: Measurement, comparison: Comparison | None, policy: Policy) -> CaseResult:
    policy = policy_for(measurement, policy)
    judgement = comparison.judgement if comparison else None
    broken = (
        [] if measurement.oversubscribed else broken_limits(observed(measurement), policy.limits)
    )
    case = CaseResult.of(measurement, policy, comparison, outcome_of(judgement, policy, broken))
    return case.model_copy(update={"broken_limits": broken})


def outcome_of(judgement: Judgement | None, policy: Policy, broken: list[str]) -> Outcome:
    """No waiver covers a broken limit, which holds whatever the other side does."""
    if broken:
        return "failed"
    if judgement and fails(judgement, policy):
        return "warned" if policy.waived else "failed"
    warned = judgement and (judgement.warnings or judgement.verdict in _WARNED)
    return "warned" if warned else "passed"
