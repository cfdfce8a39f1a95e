"""From two measurements to a verdict, and from a verdict to a test's outcome."""

from pytest_hwbench.diagnosis import causes as diagnosis
from pytest_hwbench.diagnosis.changes import with_findings
from pytest_hwbench.diagnosis.timeline import Timeline
from pytest_hwbench.records import methods
from pytest_hwbench.records.judgement import Judgement, Method, Outcome, Policy
from pytest_hwbench.records.measurement import Key, Measurement, Observation
from pytest_hwbench.records.metrics import observed
from pytest_hwbench.records.results import CaseResult, Comparison, Rerun
from pytest_hwbench.registry.metrics import THROUGHPUT
from pytest_hwbench.values import MIN_LAUNCHES
from pytest_hwbench.verdict import sharing, speed, training, whole_jobs, work
from pytest_hwbench.verdict.metrics import MetricComparison, before_of, broken_limits, worst
from pytest_hwbench.verdict.rerun import Settling
from pytest_hwbench.verdict.sampling import fewest_launches
from pytest_hwbench.verdict.training import Review

_WARNED = ("machine-slower", "inconclusive", "no-baseline")


def judge(
    reference: Measurement,
    candidate: Measurement,
    method: Method,
    policy: Policy,
    rerun: Rerun | None = None,
) -> Judgement:
    """Both sides must have been through `whole_jobs.aligned`, if they have whole jobs."""
    reference = work.recounted(reference, candidate)
    unlike = methods.unlike(reference.methods, candidate.methods)
    same_steps = methods.STEPS not in unlike
    changes = work.argument_changes(reference, candidate, method)
    if same_steps and not changes:
        changes = work.work_changes(reference, candidate)
    if changes and not policy.expects_other_work:
        return Judgement(verdict="work-changed", findings=changes)
    for side in (reference, candidate):
        if len(side.launches) < fewest_launches(side):
            lack = f"{MIN_LAUNCHES} launches per side, and one side has {len(side.launches)}"
            return Judgement(verdict="inconclusive", findings=[f"a verdict needs {lack}"])
    longer = whole_jobs.step_count_change(reference, candidate) if same_steps else None
    if policy.expects_other_work:
        review = _review_of_commands(reference, candidate, [*changes, *filter(None, [longer])])
    else:
        review = _review(reference, candidate, policy, unlike)
    if longer and not policy.expects_other_work:
        if len(candidate.watches) >= whole_jobs.CONFIRMING_LAUNCHES:
            return Judgement(verdict="work-changed", findings=[longer])
        review += Review([longer]).as_suspicion(whole_jobs.STEP_COUNT)
    shared = None if method == "stored" else sharing.sides(reference, candidate)
    metrics = MetricComparison(
        *(shared or (reference, candidate)),
        method,
        policy,
        shared=bool(shared),
        settling=Settling.of(reference, candidate, rerun) if rerun else None,
    )
    if changes := metrics.redefinitions():
        return Judgement(verdict="work-changed", findings=changes)
    return _by_metrics(reference, candidate, metrics, review)


def _review(
    reference: Measurement, candidate: Measurement, policy: Policy, unlike: set[str]
) -> Review:
    """All that is judged beside the metrics."""
    same_losses = unlike.isdisjoint([methods.LOSS, methods.STEPS])
    review = training.review(reference, candidate, same_losses=same_losses)
    # A script may draw numbers that no seed reaches, and only several launches show how far.
    if len(candidate.launches) < min(MIN_LAUNCHES, policy.launches or MIN_LAUNCHES):
        review = review.as_suspicion(methods.LOSS)
    if not same_losses:
        review.notes.append("the loss is not gated, since the baseline's release recorded another")
    if candidate.watch_error:
        review.warnings.append("a watch of the job could not start")
    timeline = Timeline.of(reference, candidate)
    for step in whole_jobs.one_offs(reference, candidate):
        if timeline and step in timeline.changed_pauses:
            number = step + timeline.first_steps + 1
            review.notes.append(
                f"throughput leaves out step {number:,}, a one-off that the job's time has"
            )
    return review + whole_jobs.failures(reference, candidate)


def _review_of_commands(
    reference: Measurement, candidate: Measurement, changes: list[str]
) -> Review:
    """Another command is expected to train in another way, so that is only noted."""
    if changes:
        notes = [f"the work differs: {'; '.join(changes)}"]
    else:
        notes = ["the losses differ"] if training.loss_departure(reference, candidate) else []
    return Review(notes=notes) + whole_jobs.failures(reference, candidate)


def _by_metrics(
    reference: Measurement, candidate: Measurement, metrics: MetricComparison, review: Review
) -> Judgement:
    judgement, policy = metrics.throughput(), metrics.policy
    verdict = judgement.verdict
    is_open = verdict == "machine-slower" and not judgement.parts
    if is_open and _only_seems_too_slow(judgement, policy):
        verdict = "inconclusive"  # Sampling goes on until the interval decides the outcome.
    doubts = work.doubts(reference, candidate, policy.threshold, faster=verdict == "improved")
    if policy.expects_other_work:
        doubts = []
    elif THROUGHPUT in metrics.ungated:
        doubts = [
            "throughput is not gated, since the baseline's release measured it in another way"
        ]
    if doubts and verdict == "improved":
        verdict = "unchanged"
    judged, more = metrics.judge(judgement.model_copy(update={"verdict": verdict}))
    review, own = review + more, observed(candidate)
    for name in judged.keys() & own.keys():
        before = before_of(own[name].metric, own[name].value, judged[name])
        judged[name] = judged[name].model_copy(update={"reference": before})
    verdict = worst(judged[THROUGHPUT].verdict or verdict, judged)
    if review.faults:
        verdict = "regressed"
    elif review.unconfirmed and verdict != "regressed":
        verdict = "inconclusive"
    return judgement.model_copy(
        update={
            "verdict": verdict,
            "metrics": judged,
            "findings": review.faults,
            "warnings": [*doubts, *review.warnings],
            "unconfirmed": review.unconfirmed,
            "ungated": metrics.ungated,
            "notes": [*judgement.notes, *review.notes],
        }
    )


def compare(
    reference: Measurement,
    candidate: Measurement,
    policy: Policy,
    method: Method,
    against: str,
    rerun: Rerun | None = None,
) -> Comparison:
    reference, candidate = whole_jobs.aligned(reference, candidate)
    judgement = judge(reference, candidate, method, policy, rerun)
    policy = policy_for(candidate, policy)
    if rerun and rerun.judgement.verdict == "regressed":
        found = {name: getattr(rerun.judgement, name) for name in ("culprits", "causes")}
        judgement = judgement.model_copy(update=found)
    elif wants_diagnosis(judgement, policy):
        slower = has_slower_steps(judgement, policy)
        judgement = diagnosis.diagnose(reference, candidate, judgement, slower_steps=slower)
    return Comparison(
        method=method, against=against, judgement=judgement, reference=reference, rerun=rerun
    )


def as_compared(candidate: Measurement, comparison: Comparison | None) -> Measurement:
    """The candidate with the figures that were judged, so that every report shows those."""
    reference = comparison.reference if comparison else None
    return whole_jobs.aligned(reference or candidate, candidate)[1]


def policy_for(measurement: Measurement, policy: Policy) -> Policy:
    return policy.resolved(each.metric for each in observed(measurement).values())


def wants_diagnosis(judgement: Judgement, policy: Policy) -> bool:
    return has_slower_steps(judgement, policy) or bool(
        diagnosis.slow_job_metric(judgement) or diagnosis.memory_gained(judgement)
    )


def has_slower_steps(judgement: Judgement, policy: Policy) -> bool:
    """Whether throughput is lower, and the code is or may be the reason."""
    changes = filter(None, [judgement.change, judgement.adjusted_change])
    slower = any(each.estimate <= -policy.threshold and each.high < 0 for each in changes)
    if judgement.parts:
        return slower and judgement.metrics[THROUGHPUT].verdict == "regressed"
    suspect = judgement.verdict == "inconclusive" and fails(judgement, policy)
    suspect = suspect and not could_not_be_measured(judgement, policy)
    suspect = suspect or THROUGHPUT in judgement.unconfirmed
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
    change = judgement.adjusted_change if _has_usual_machine(judgement) else judgement.change
    return change is not None and speed.is_clearly_slower(change, policy.max_slowdown)


def _has_usual_machine(judgement: Judgement) -> bool:
    return judgement.machine is not None and judgement.machine.standing == "usual"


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
            is_reported = policy.profile == "nightly" and not _has_usual_machine(judgement)
            return is_reported or is_too_slow(judgement, policy)
        case "inconclusive":
            if THROUGHPUT in judgement.ungated:
                return False  # An upgrade must not fail unchanged code.
            if judgement.change is None or policy.fail_inconclusive:
                return True  # Without a change, nothing was compared.
            if _has_usual_machine(judgement):
                return is_too_slow(judgement, policy)
            # Slower by the machine or by the code: the nightly profile fails either.
            limit = _raw_limit(policy) if judgement.adjusted_change else policy.max_slowdown
            return speed.is_clearly_slower(judgement.change, limit)
    return False


def conclude(measurement: Measurement, comparison: Comparison | None, policy: Policy) -> CaseResult:
    measurement = as_compared(measurement, comparison)
    policy = policy_for(measurement, policy)
    judgement = comparison.judgement if comparison else None
    broken = (
        [] if measurement.oversubscribed else broken_limits(observed(measurement), policy.limits)
    )
    case = CaseResult.of(measurement, policy, comparison, outcome_of(judgement, policy, broken))
    return with_findings(case.model_copy(update={"broken_limits": broken}))


def outcome_of(judgement: Judgement | None, policy: Policy, broken: list[str]) -> Outcome:
    """No waiver covers a broken limit, which holds whatever the other side does."""
    if broken:
        return "failed"
    if judgement and fails(judgement, policy):
        return "warned" if policy.waived else "failed"
    warned = judgement and (judgement.warnings or judgement.verdict in _WARNED)
    return "warned" if warned else "passed"
