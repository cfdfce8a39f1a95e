"""What to launch next, from the evidence so far. It is pure, so recorded launches can replay it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from pytest_hwbench.diagnosis import causes
from pytest_hwbench.records.judgement import Judgement, MetricJudgement, Policy
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.metrics import observed
from pytest_hwbench.records.results import Comparison
from pytest_hwbench.registry.metrics import THROUGHPUT
from pytest_hwbench.values import MAX_LAUNCHES, MIN_LAUNCHES
from pytest_hwbench.verdict import judge, rerun, sharing, whole_jobs
from pytest_hwbench.verdict.sampling import FEWEST_COMPARED, Sampling

MOST_WHOLE_LAUNCHES = 8
_BASELINE_WHOLE_LAUNCHES = (2, 6)
"""The fewest and the most. One launch alone may have been unlucky."""
_MOST_RESTARTS = 2
_MOST_BEFORE_RERUN = 8
"""Short launches against a baseline. By then, more would cost as much as its commit's do."""
_MOST_LUCK = math.log(1.25)
"""All launches from one fork server can be several percent slow, but not this much."""


@dataclass(frozen=True, kw_only=True)
class LaunchSpec:
    """What the next round does, on each side."""

    timed: bool = True
    rerun: bool = False
    """Whether to run the baseline's commit beside the tree, in a paired series of its own."""
    steps: int | None = None
    """The step at which a whole job stops, if it is only to confirm what an earlier one showed."""
    shared: bool = False
    """Whether both sides run at once, on one core."""
    apart: bool = False
    """Whether each launch runs alone from now on, and is never paused."""
    new_servers: bool = False
    forgets: int = 0
    """How many of the first rounds are no longer evidence, if they were timed as this one is."""
    profile: bool = False
    """Whether operators are profiled, after any timed steps."""
    first_step: int | None = None
    """Where in a whole job that profile starts, if the job slows down late."""


@dataclass(frozen=True, kw_only=True)
class Goal:
    """What a case's launches are for, and what they may cost."""

    sampling: Sampling
    policy: Policy = field(default_factory=Policy)
    saving: bool = False
    diagnose: bool = True
    always_profile: bool = False
    can_rerun: bool = False
    probe_errors: Sequence[float] = ()
    """Of the run's earlier cases in which a rerun showed that only the machine is slower."""


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What the rounds so far have shown."""

    specs: Sequence[LaunchSpec] = ()
    """Of every round, the forgotten ones included."""
    seconds: float = 0
    """What the timed rounds that are still evidence took."""
    candidate: Measurement | None = None
    comparison: Comparison | None = None
    can_share: bool = False
    by_server: Sequence[Judgement] = ()
    """After a restart: what the launches of each fork server show alone, the newest last."""


def next_round(evidence: Evidence, goal: Goal) -> LaunchSpec | None:
    """Return None when there is nothing more to learn."""
    candidate = evidence.candidate
    if candidate is None:
        return LaunchSpec()
    if not evidence.specs[-1].timed:
        return None
    comparison = evidence.comparison
    if comparison and comparison.rerun:
        # A change in the code has been diagnosed there. One in the libraries has not.
        is_diagnosed = comparison.rerun.judgement.verdict == "regressed"
        return None if is_diagnosed else _profile(evidence, candidate, goal)
    choose = _next_whole if candidate.launches[0].stretches else _next_short
    further = choose(evidence, candidate, goal)
    if comparison and goal.can_rerun and _is_for_a_rerun(comparison, candidate, goal, further):
        threshold = goal.policy.threshold
        if not rerun.is_like_cleared_cases(comparison.judgement, goal.probe_errors, threshold):
            return LaunchSpec(rerun=True)
        further = None
    return further or _profile(evidence, candidate, goal)


def _is_for_a_rerun(
    comparison: Comparison, candidate: Measurement, goal: Goal, further: LaunchSpec | None
) -> bool:
    """Whether it is no clear pass, and `further` launches against the baseline would add little."""
    judgement, baseline, done = comparison.judgement, comparison.reference, len(candidate.launches)
    if not (baseline and judgement.change and judgement.verdict in rerun.WORST_FIRST):
        return False
    if further is None:
        return True
    # Only the baseline can show what other libraries did, or that the training is another.
    is_unsure = bool(judgement.unconfirmed) or further.apart
    if goal.sampling.exactly or is_unsure or rerun.libraries_differ(baseline, candidate):
        return False
    if candidate.launches[0].stretches:
        return done >= whole_jobs.CONFIRMING_LAUNCHES
    changes = filter(None, [judgement.change, judgement.adjusted_change])
    is_suspect = any(each.estimate <= -goal.policy.threshold / 2 for each in changes)
    return done >= (FEWEST_COMPARED if is_suspect else _MOST_BEFORE_RERUN)


def _next_whole(evidence: Evidence, candidate: Measurement, goal: Goal) -> LaunchSpec | None:
    comparison, sampling, done = evidence.comparison, goal.sampling, len(candidate.launches)
    reference = comparison.reference if comparison and comparison.method != "stored" else None
    watches = [*candidate.watches, *(reference.watches if reference else ())]
    if any(watch.follows_clock for watch in watches):
        return LaunchSpec(apart=True, forgets=len(evidence.specs))
    if sampling.exactly:
        return LaunchSpec() if done < sampling.exactly else None
    rounds = done + len(candidate.confirmations)
    has_time = evidence.seconds * (rounds + 1) / rounds <= sampling.budget_seconds
    if goal.saving:
        fewest, most = _BASELINE_WHOLE_LAUNCHES
        has_failed = any(watch.error for watch in watches)
        return LaunchSpec() if not has_failed and done < (most if has_time else fewest) else None
    if comparison is None or comparison.judgement.verdict != "inconclusive":
        return None
    judgement = comparison.judgement
    if judgement.unconfirmed:  # Whatever the budget, or a long job could never fail.
        steps = None
        if reference and rounds == 1:
            steps = whole_jobs.steps_that_confirm(reference, candidate, judgement)
        profile = (
            steps is not None and goal.diagnose and _wants_profile(comparison, candidate, goal)
        )
        return LaunchSpec(steps=steps, profile=profile)
    is_in_doubt = any(each.verdict == "inconclusive" for each in judgement.metrics.values())
    return LaunchSpec() if is_in_doubt and has_time and done < MOST_WHOLE_LAUNCHES else None


def _next_short(evidence: Evidence, candidate: Measurement, goal: Goal) -> LaunchSpec | None:
    comparison, sampling = evidence.comparison, goal.sampling
    judgement = comparison.judgement if comparison else None
    # No number of launches settles what a baseline can't gate.
    verdict = judgement.verdict if judgement and THROUGHPUT not in judgement.ungated else None
    turns, shared = len(candidate.launches), len(candidate.shared_launches)
    # A pair that its first launches leave in doubt goes on with both sides at once.
    is_in_doubt = verdict == "inconclusive" and turns >= MIN_LAUNCHES and not sampling.exactly
    shares = bool(shared) or (is_in_doubt and evidence.can_share and sharing.suits(candidate))
    if shared:  # They start a sequence of their own.
        is_over = sampling.is_over(shared, evidence.seconds, verdict, earlier=turns)
    else:
        unfit = (
            sum(bool(launch.disturbances) for launch in candidate.launches) if goal.saving else 0
        )
        is_over = sampling.is_over(turns, evidence.seconds, verdict, unfit)
    if judgement and not sampling.exactly and max(turns, shared) < MAX_LAUNCHES + MIN_LAUNCHES:
        check = _check_on_new_servers(evidence, candidate, judgement, goal, is_over=is_over)
        if check:
            return LaunchSpec(shared=shares, new_servers=check.new_servers, forgets=check.forgets)
    return None if is_over else LaunchSpec(shared=shares)


def _check_on_new_servers(
    evidence: Evidence, candidate: Measurement, judgement: Judgement, goal: Goal, *, is_over: bool
) -> LaunchSpec | None:
    """A change in speed stands only once two sets of fork servers have each shown half of it."""
    restarts = [index for index, spec in enumerate(evidence.specs) if spec.new_servers]
    newest = restarts[-1] if restarts else 0
    if len(evidence.specs) - newest < MIN_LAUNCHES:
        return LaunchSpec()
    if len(evidence.by_server) > 1 and not any(spec.forgets == newest for spec in evidence.specs):
        earlier = _changes_like_luck(evidence.by_server[-2], candidate, goal)
        if earlier and not _shows(earlier, evidence.by_server[-1]):
            return LaunchSpec(forgets=newest)
    changes = _changes_like_luck(judgement, candidate, goal)
    is_decided = judgement.verdict in ("regressed", "improved")
    if not changes or len(restarts) >= _MOST_RESTARTS or (is_over and not is_decided):
        return None
    if sum(_shows(changes, each) for each in evidence.by_server) >= 2:
        return None
    # The first restart comes as soon as there is a suspicion, so that no launch is only a check.
    return LaunchSpec(new_servers=True) if is_over or not restarts else None


def _changes_like_luck(
    judgement: Judgement, candidate: Measurement, goal: Goal
) -> dict[str, float]:
    """The log changes that are past their thresholds, if a server's luck could explain them all."""
    if judgement.verdict not in ("regressed", "improved", "inconclusive"):
        return {}
    policy, found, changes = judge.policy_for(candidate, goal.policy), observed(candidate), {}
    for name, each in judgement.metrics.items():
        metric = found[name].metric if name in found else None
        if metric is None or each.verdict not in ("regressed", "improved", "inconclusive"):
            continue
        change, threshold = _log_change(each), policy.threshold_of(metric) or math.inf
        if metric.kind in ("rate", "time") and threshold <= abs(change) < _MOST_LUCK:
            changes[name] = change
        elif each.verdict == "regressed" or (metric.kind == "rate" and abs(change) >= _MOST_LUCK):
            return {}
    return changes


def _shows(changes: dict[str, float], judgement: Judgement) -> bool:
    return any(
        name in judgement.metrics and _log_change(judgement.metrics[name]) / change >= 0.5
        for name, change in changes.items()
    )


def _log_change(judged: MetricJudgement) -> float:
    change = judged.adjusted_change or judged.change
    return math.log1p(change.estimate) if change and change.estimate > -1 else 0


def _profile(evidence: Evidence, candidate: Measurement, goal: Goal) -> LaunchSpec | None:
    comparison = evidence.comparison
    if not goal.diagnose or candidate.profile:
        return None
    if comparison and comparison.reference and _wants_profile(comparison, candidate, goal):
        first_step = causes.late_slow_step(comparison.reference, candidate)
        return LaunchSpec(timed=False, profile=True, first_step=first_step)
    return LaunchSpec(timed=False, profile=True) if goal.always_profile else None


def _wants_profile(comparison: Comparison, candidate: Measurement, goal: Goal) -> bool:
    judgement, policy = comparison.judgement, judge.policy_for(candidate, goal.policy)
    if not (comparison.reference and judge.wants_diagnosis(judgement, policy)):
        return False
    slower_steps = judge.has_slower_steps(judgement, policy)
    return causes.needs_profile(
        comparison.reference, candidate, judgement, slower_steps=slower_steps
    )
