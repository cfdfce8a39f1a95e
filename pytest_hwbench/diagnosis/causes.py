"""Why it got slower: the differences between two sides' profiles, the likeliest cause first."""

from collections.abc import Iterator
from statistics import median

from pytest_hwbench.diagnosis import culprits, sites
from pytest_hwbench.diagnosis.timeline import Timeline, milliseconds
from pytest_hwbench.records.judgement import Culprit, Judgement
from pytest_hwbench.records.measurement import POWER_CAP, Measurement, new_fallbacks
from pytest_hwbench.records.profile import Counts, Operator, Phase, Profile, Recompilation
from pytest_hwbench.registry.metrics import (
    FIRST_STEP,
    JOB_SECONDS,
    MEMORY_GROWTH,
    METRICS,
    PEAK_MEMORY,
)

# Shares of the time that a step gained.
_RANK_SHARE = 0.5
_PHASE_SHARE = 0.2
_OPERATOR_SHARE = 0.1
_SHOWN_OPERATORS = 3
_CLOCK_FALL = 0.03
_COUNT_GROWTH = 0.005
_MANY_RECOMPILATIONS = 5


def diagnose(
    reference: Measurement, candidate: Measurement, judgement: Judgement, *, slower_steps: bool
) -> Judgement:
    """Add culprits and causes. `slower_steps` is whether throughput fell by its threshold."""
    causes = [*_compilations(reference, candidate), *_throttling(reference, candidate)]
    lines: list[Culprit] = []
    timeline = Timeline.of(reference, candidate)
    if timeline and (name := slow_job_metric(judgement)):
        lines, more = _in_job(reference, candidate, judgement, name, timeline)
        causes += more
    old, new = reference.profile, candidate.profile
    seconds = _step_seconds(reference, candidate, judgement, timeline, slower_steps)
    if old and new and seconds and _total(old) and _total(new):
        on_cpu = candidate.key.hardware.is_cpu
        in_steps = culprits.in_steps(old, new, *seconds, on_cpu=on_cpu)
        # A whole job's stacks are the better guide, unless they show only a wait.
        vague = not lines or not on_cpu or "backward(" in lines[0].source.text
        if vague:
            lines = in_steps or lines
            causes += _in_steps(old, new, *seconds, on_cpu=on_cpu, named=bool(lines))
    if seconds and old and new and old.counts and new.counts:
        lines, more = _counted(old.counts, new.counts, lines)
        causes += more
    if slower_steps or slow_job_metric(judgement):
        lines = culprits.recompiled(_recompilations(reference), _recompilations(candidate), lines)
    if new and (gained := memory_gained(judgement)):
        launch = candidate.launches[0]
        steps = len(launch.warmup_seconds) + len(launch.step_seconds)
        steps = max([steps, *(watch.steps for watch in candidate.watches)])
        lines += culprits.in_memory(old, new, gained, steps)
    if not (lines or causes) and (new or candidate.job_profile):
        causes = ["cause not found"]
    return judgement.model_copy(update={"culprits": lines, "causes": list(dict.fromkeys(causes))})


def slow_job_metric(judgement: Judgement) -> str | None:
    """The widest stretch of a watched job that regressed."""
    if JOB_SECONDS not in judgement.metrics:
        return None
    names = (JOB_SECONDS, FIRST_STEP)
    return next((x for x in names if judgement.metrics[x].verdict == "regressed"), None)


def memory_gained(judgement: Judgement) -> float:
    """The bytes by which the peak or the growth regressed, or 0."""
    found = [judgement.metrics.get(name) for name in (PEAK_MEMORY, MEMORY_GROWTH)]
    return max(
        (
            (x.reference or 0) * x.change.estimate if x.change else METRICS[MEMORY_GROWTH].slack
            for x in found
            if x and x.verdict == "regressed"
        ),
        default=0,
    )


def _counted(old: Counts, new: Counts, lines: list[Culprit]) -> tuple[list[Culprit], list[str]]:
    """What grew in a step's counted work, and its lines if the times have named none."""
    grown = [
        name
        for name, before in old.totals.items()
        if name != PEAK_MEMORY and new.totals.get(name, 0) > before * (1 + _COUNT_GROWTH)
    ]
    found, causes = sites.explain(old, new, grown)
    totals = "; ".join(sites.worded(x, old.totals[x], new.totals[x]) for x in grown)
    return lines or found, [f"counted per step: {totals}", *causes] if grown else []


def _in_job(
    reference: Measurement,
    candidate: Measurement,
    judgement: Judgement,
    name: str,
    timeline: Timeline,
) -> tuple[list[Culprit], list[str]]:
    metric = judgement.metrics[name]
    change = metric.adjusted_change or metric.change
    before = metric.reference or 0
    gained = before * change.estimate if change else 0
    causes = list(timeline.describe(gained)) if name == JOB_SECONDS else []
    old, new = reference.job_profile, candidate.job_profile
    if not (old and new):
        return [], causes
    if new.others_wait_seconds - old.others_wait_seconds >= _RANK_SHARE * gained:
        wait = min(new.others_wait_seconds, gained)
        causes.insert(
            0, f"rank {new.rank} on {new.host} is slow: the others wait {wait:.3g} s for it"
        )
    before = max(before - median(watch.torch_seconds for watch in reference.watches), 1e-3)
    only = name == FIRST_STEP
    return culprits.in_job(old, new, before, before + gained, start_up_only=only), causes


def _step_seconds(
    reference: Measurement,
    candidate: Measurement,
    judgement: Judgement,
    timeline: Timeline | None,
    slower_steps: bool,
) -> tuple[float, float] | None:
    """A step's measured time on both sides, in the stretch that was profiled."""
    if timeline and candidate.profile and (first := candidate.profile.first_step):
        before = float(median(timeline.old[first:]))
        added = float(timeline.added_per_step[first:].mean())
        return (before, before + added) if added > 0 else None
    changes = [x.estimate for x in (judgement.adjusted_change, judgement.change) if x]
    slowdown = next((change for change in changes if change < 0), None)
    if not (slower_steps and slowdown):
        return None
    return reference.step_seconds, reference.step_seconds / (1 + slowdown)


def _in_steps(
    old: Profile, new: Profile, before: float, after: float, *, on_cpu: bool, named: bool
) -> list[str]:
    # The profiles give each part's share. The timed steps give the totals, free of the profiler's
    # own cost and of whatever the machine did between the two.
    old, new = _scaled(old, before), _scaled(new, after)
    gained = after - before
    phases, counts = list(_phases(old, new, gained, named)), list(_counts(old, new))
    # On a GPU a stall is in no operator, and the profiler's own syncs spread it over the phases.
    placed = on_cpu or any(_operators(old, new, phase, gained, gained) for phase in new.phases)
    return [*_slow_rank(old, new, gained), *(phases + counts if placed else counts + phases)]


def _recompilations(side: Measurement) -> list[Recompilation]:
    return (side.watches or side.launches)[0].recompilations


def _compilations(reference: Measurement, candidate: Measurement) -> Iterator[str]:
    def rate(side: Measurement) -> float:
        return median(launch.compilations / len(launch.step_seconds) for launch in side.launches)

    # A watch tells a one-off from a rate, and its timeline says which this is.
    watched = candidate.watches and len(candidate.watches[0].recompilations) < _MANY_RECOMPILATIONS
    if rate(candidate) > rate(reference) and not watched:
        yield f"recompiles: {rate(candidate):.2g} per step, from {rate(reference):.2g}"
    if operators := new_fallbacks(reference, candidate):
        yield f"fall-back to the CPU: {', '.join(operators)}"


def _throttling(reference: Measurement, candidate: Measurement) -> Iterator[str]:
    old, new = ([x.telemetry for x in s.launches if x.telemetry] for s in (reference, candidate))
    before, now = ({why for x in side for why in x.throttle_reasons} for side in (old, new))
    clocks = [[x.clock_mhz for x in side if x.clock_mhz] for side in (old, new)]
    if all(clocks) and median(clocks[1]) < (1 - _CLOCK_FALL) * median(clocks[0]):
        reasons = f" ({', '.join(sorted(now))})" if now else ""
        yield f"throttling: clock {median(clocks[0]):,.0f} -> {median(clocks[1]):,.0f} MHz{reasons}"
    elif reasons := ", ".join(sorted(now - before - {POWER_CAP})):
        yield f"throttling: {reasons}"


def _slow_rank(old: Profile, new: Profile, gained: float) -> Iterator[str]:
    def lag(profile: Profile) -> float:
        *others, slowest = sorted(rank.own_seconds for rank in profile.ranks)
        return slowest - median(others) if others else 0.0

    if lag(new) - lag(old) >= _RANK_SHARE * gained:
        rank = new.slowest_rank
        yield (
            f"rank {rank} on {new.ranks[rank].host} is slow: "
            f"the others wait {milliseconds(lag(new)).lstrip('+')} per step for it"
        )


def _phases(old: Profile, new: Profile, gained: float, named: bool) -> Iterator[str]:
    growth = {phase: seconds - old.phases.get(phase, 0) for phase, seconds in new.phases.items()}
    share = gained / max(gained, sum(added for added in growth.values() if added > 0))
    for phase in sorted(growth, key=lambda phase: -growth[phase]):
        if (added := growth[phase] * share) >= _PHASE_SHARE * gained:
            operators = _operators(old, new, phase, gained, added)
            # `forward` is all that no other phase claims, which adds nothing to a named line.
            if operators or phase != "forward" or not named:
                yield "; ".join([f"{phase} {milliseconds(added)} per step", *operators])


def _operators(old: Profile, new: Profile, phase: Phase, gained: float, whole: float) -> list[str]:
    """The operators that grew in a phase, which together grew by no more than its `whole`."""
    known = {operator.name: operator for operator in old.operators if operator.phase == phase}

    def growth(operator: Operator) -> float:
        return operator.seconds - (known[operator.name].seconds if operator.name in known else 0)

    def text(operator: Operator) -> str:
        before, added = known.get(operator.name), milliseconds(growth(operator) * share)
        if before is None:
            return f"{operator.name} {added} (new among the costliest)"
        calls = f" ({before.calls:g} -> {operator.calls:g} calls)"
        return f"{operator.name} {added}{calls * (before.calls != operator.calls)}"

    grown = [x for x in new.operators if x.phase == phase and growth(x) >= _OPERATOR_SHARE * gained]
    share = whole / max(whole, sum(map(growth, grown)))
    return list(map(text, sorted(grown, key=growth, reverse=True)[:_SHOWN_OPERATORS]))


def _counts(old: Profile, new: Profile) -> Iterator[str]:
    if new.graph_breaks > old.graph_breaks:
        yield f"graph breaks: {old.graph_breaks} -> {new.graph_breaks}"
    if new.host_syncs >= old.host_syncs + 0.5:
        yield f"host syncs: {old.host_syncs:g} -> {new.host_syncs:g} per step"


def _total(profile: Profile) -> float:
    return sum(profile.phases.values())


def _scaled(profile: Profile, step_seconds: float) -> Profile:
    factor = step_seconds / _total(profile)
    return profile.model_copy(
        update={
            "phases": {phase: seconds * factor for phase, seconds in profile.phases.items()},
            "operators": [
                x.model_copy(update={"seconds": x.seconds * factor}) for x in profile.operators
            ],
            "ranks": [
                x.model_copy(update={"own_seconds": x.own_seconds * factor}) for x in profile.ranks
            ],
        }
    )
