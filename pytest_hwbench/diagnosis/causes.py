"""Why it got slower: the differences between two sides' profiles, the likeliest cause first."""

from collections.abc import Iterator
from statistics import median

from pytest_hwbench.diagnosis import culprits, sites
from pytest_hwbench.diagnosis.libraries import Sampled, grown_call, is_upgraded
from pytest_hwbench.diagnosis.stacks import own_seconds
from pytest_hwbench.diagnosis.timeline import Timeline, milliseconds
from pytest_hwbench.records.judgement import Culprit, Judgement
from pytest_hwbench.records.measurement import POWER_CAP, Measurement
from pytest_hwbench.records.methods import REVISED_OPERATORS
from pytest_hwbench.records.profile import (
    Counts,
    JobProfile,
    LibraryTimes,
    Operator,
    Phase,
    Profile,
    Recompilation,
)
from pytest_hwbench.registry.metrics import (
    FIRST_STEP,
    JOB_SECONDS,
    MEMORY_GROWTH,
    METRICS,
    PEAK_MEMORY,
)
from pytest_hwbench.worker.sampler import JOB_PERIOD, PROFILE_PERIOD

# Shares of the time that a step gained.
_RANK_SHARE = 0.5
_PHASE_SHARE = 0.2
_OPERATOR_SHARE = 0.1
_SHOWN_OPERATORS = 3
_CLOCK_FALL = 0.03
_COUNT_GROWTH = 0.005
_MANY_RECOMPILATIONS = 5
_START_UP_SHARE = 0.75
"""If the start-up has this much of the time that a job gained, the rest is not searched."""


def diagnose(
    reference: Measurement, candidate: Measurement, judgement: Judgement, *, slower_steps: bool
) -> Judgement:
    """Add culprits and causes. `slower_steps` is whether throughput fell by its threshold."""
    causes = [*_compilations(reference, candidate), *_throttling(reference, candidate)]
    causes[:0] = _slow_rank_in_job(reference, candidate, judgement)
    timeline, when = Timeline.of(reference, candidate), []
    if timeline and slow_job_metric(judgement) == JOB_SECONDS:
        when = list(timeline.describe(_seconds_gained(judgement, JOB_SECONDS)))
    lines, in_library = _in_job(reference, candidate, judgement, slower_steps=slower_steps)
    old, new, in_phases = reference.profile, candidate.profile, []
    seconds = _step_seconds(reference, candidate, judgement, timeline, slower_steps)
    if old and new and seconds and _total(old) and _total(new) and _is_vague(lines, candidate):
        on_cpu = candidate.key.hardware.is_cpu
        in_steps = culprits.in_steps(old, new, *seconds, on_cpu=on_cpu)
        lines = in_steps or lines
        if on_cpu or not in_steps:
            suspects = lines if _may_be_the_code(reference, candidate, judgement) else []
            in_library = in_library or _in_profiled_library(reference, candidate, seconds, suspects)
        else:
            in_library = None  # The stacks showed only where the host waits for the device.
        named = bool(lines or in_library)
        in_phases = _in_steps(old, new, *seconds, on_cpu=on_cpu, named=named)
    if seconds and old and new and old.counts and new.counts:
        lines, more = _counted(old.counts, new.counts, lines)
        in_phases += more
    if slower_steps or slow_job_metric(judgement):
        lines = culprits.recompiled(_recompilations(reference), _recompilations(candidate), lines)
    if in_library:
        lines = [in_library, *lines] if is_upgraded(in_library.package) else [*lines, in_library]
    if gained := memory_gained(judgement):
        in_workers = _in_workers(reference, candidate, gained)
        # Memory that grows in a worker also slows the steps that wait for that worker.
        lines = in_workers + lines + ([] if in_workers else _in_rank(reference, candidate, gained))
    if not (lines or causes or in_phases) and (new or _job_profiles(candidate)):
        in_phases = ["cause not found"]
    found = list(dict.fromkeys([*causes, *when, *in_phases]))
    return judgement.model_copy(update={"culprits": lines, "causes": found})


def needs_profile(
    reference: Measurement, candidate: Measurement, judgement: Judgement, *, slower_steps: bool
) -> bool:
    """Whether a profile of the operators could say more than the launches' own stacks have."""
    gained = memory_gained(judgement)
    if gained and not _in_workers(reference, candidate, gained):
        return True
    if not (slower_steps or late_slow_step(reference, candidate)):
        return False
    lines, in_library = _in_job(reference, candidate, judgement, slower_steps=slower_steps)
    is_in_torch = in_library is None or str(in_library.package).startswith("torch ")
    return _is_vague(lines, candidate) and (is_in_torch or not candidate.key.hardware.is_cpu)


def late_slow_step(reference: Measurement, candidate: Measurement) -> int | None:
    timeline = Timeline.of(reference, candidate)
    return timeline.slow_step() if timeline else None


def slow_job_metric(judgement: Judgement) -> str | None:
    """The widest stretch of a watched job that regressed, or is suspected to have."""
    if JOB_SECONDS not in judgement.metrics:
        return None
    return next((name for name in (JOB_SECONDS, FIRST_STEP) if _has_grown(judgement, name)), None)


def memory_gained(judgement: Judgement) -> float:
    """The bytes by which the peak or the growth regressed, or 0."""
    found = [judgement.metrics[x] for x in (PEAK_MEMORY, MEMORY_GROWTH) if _has_grown(judgement, x)]
    least = METRICS[MEMORY_GROWTH].slack
    return max(
        ((x.reference or 0) * x.change.estimate if x.change else least for x in found), default=0
    )


def _has_grown(judgement: Judgement, name: str) -> bool:
    metric = judgement.metrics.get(name)
    return bool(metric and (metric.verdict == "regressed" or metric.is_sure))


def _seconds_gained(judgement: Judgement, name: str) -> float:
    metric = judgement.metrics[name]
    change = metric.adjusted_change or metric.change
    return (metric.reference or 0) * change.estimate if change else 0


def _is_vague(lines: list[Culprit], candidate: Measurement) -> bool:
    """Python's stack shows only where the host waits for autograd, or for a device."""
    return not lines or not candidate.key.hardware.is_cpu or "backward(" in lines[0].source.text


def _counted(old: Counts, new: Counts, lines: list[Culprit]) -> tuple[list[Culprit], list[str]]:
    """What grew in a step's counted work, and its lines if the times have named none."""
    grown = [
        name
        for name, before in old.totals.items()
        if name != PEAK_MEMORY
        and new.totals.get(name, 0) > before * (1 + _COUNT_GROWTH)
        # A baseline of format 2 has no kernels, and had other rules for these.
        and (old.kernels or name not in REVISED_OPERATORS)
    ]
    found, causes = sites.explain(old, new, grown)
    totals = "; ".join(sites.worded(x, old.totals[x], new.totals[x]) for x in grown)
    return lines or found, [f"counted per step: {totals}", *causes] if grown else []


def _job_profiles(side: Measurement) -> list[JobProfile]:
    return [launch.stacks for launch in side.launches if launch.stacks]


def _in_job(
    reference: Measurement, candidate: Measurement, judgement: Judgement, *, slower_steps: bool
) -> tuple[list[Culprit], Culprit | None]:
    """The project's lines that grew in the parts of the job that did, and a library's."""
    old, new = _job_profiles(reference), _job_profiles(candidate)
    name, timeline = slow_job_metric(judgement), Timeline.of(reference, candidate)
    if not (old and new and (name or slower_steps)):
        return [], None
    gained = _seconds_gained(judgement, name) if name else 0
    start_up = bool(timeline and timeline.has_slower_start_up(gained))
    in_start_up = timeline.start_up[1] - timeline.start_up[0] if timeline and start_up else 0
    later = slower_steps or (name == JOB_SECONDS and in_start_up < _START_UP_SHARE * gained)
    with_ending = bool(name and candidate.watches[0].compares_ending)

    def sampled(profiles: list[JobProfile]) -> Sampled:
        parts = []
        for profile in profiles:
            # A baseline may have been followed for more steps, or fewer.
            share = new[0].step_count / profile.step_count if profile.step_count else 1
            factors = {
                "start_up": start_up,
                "steps": later * (1 if with_ending else share),
                "ending": later and with_ending,
            }
            parts += [
                (
                    Sampled(getattr(profile, x), profile.libraries.get(x) or LibraryTimes()),
                    factor / len(profiles),
                )
                for x, factor in factors.items()
                if factor
            ]
        return Sampled.joined(parts)

    before, now = sampled(old), sampled(new)
    lines = culprits.in_job(before.stacks, now.stacks)
    environments = reference.environment, candidate.environment
    suspects = lines if _may_be_the_code(reference, candidate, judgement) else []
    return lines, grown_call(before, now, environments, suspects, sample_seconds=JOB_PERIOD)


def _may_be_the_code(reference: Measurement, candidate: Measurement, judgement: Judgement) -> bool:
    """If not, a line that only one side's samples show is not new, but was too quick to be seen."""
    if (parts := judgement.parts) and parts.libraries:
        return parts.code.estimate < parts.libraries.estimate
    return reference.commit != candidate.commit


def _in_profiled_library(
    reference: Measurement,
    candidate: Measurement,
    seconds: tuple[float, float],
    lines: list[Culprit],
) -> Culprit | None:
    """`seconds` are a step's on each side. The samples give only each function's share of it."""
    sides, factor = [], 0.0
    for profile, step_seconds in zip((reference.profile, candidate.profile), seconds, strict=True):
        if not (profile and own_seconds(profile.stacks)):
            return None
        factor = step_seconds / own_seconds(profile.stacks)
        sides.append(Sampled.joined([(Sampled(profile.stacks, profile.libraries), factor)]))
    environments, period = (reference.environment, candidate.environment), PROFILE_PERIOD * factor
    return grown_call(
        sides[0], sides[1], environments, lines, sample_seconds=period, unit=" per step"
    )


def _in_rank(reference: Measurement, candidate: Measurement, gained: float) -> list[Culprit]:
    """Tensors that a step makes are followed exactly. Other memory is known by when it rose."""
    old, new, launch = reference.profile, candidate.profile, candidate.launches[0]
    steps = len(launch.warmup_seconds) + len(launch.step_seconds)
    steps = max([steps, *(watch.steps for watch in candidate.watches)])
    found = culprits.in_memory(old, new, gained, steps) if new else []
    if old and new and old.set_up:
        found = found or culprits.in_ranks(old.set_up, new.set_up, gained, "during set-up")
    before, now = _job_profiles(reference), _job_profiles(candidate)
    if before and now and before[0].phases and candidate.key.hardware.is_cpu:
        for part, when in (("start_up", "during set-up"), ("steps", "after the start-up")):
            stacks = getattr(before[0], part), getattr(now[0], part)
            found = found or culprits.in_ranks(*stacks, gained, when)
    return found


def _in_workers(reference: Measurement, candidate: Measurement, gained: float) -> list[Culprit]:
    old, new = (
        [stack for profile in _job_profiles(side)[:1] for stack in profile.steps]
        for side in (reference, candidate)
    )
    return culprits.in_workers(old, new, gained)


def _slow_rank_in_job(
    reference: Measurement, candidate: Measurement, judgement: Judgement
) -> Iterator[str]:
    old, new, name = _job_profiles(reference), _job_profiles(candidate), slow_job_metric(judgement)
    if not (old and new and name):
        return
    gained, slowest = _seconds_gained(judgement, name), new[0]
    if slowest.others_wait_seconds - old[0].others_wait_seconds >= _RANK_SHARE * gained:
        wait = min(slowest.others_wait_seconds, gained)
        yield f"rank {slowest.rank} on {slowest.host} is slow: the others wait {wait:.3g} s for it"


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
    return side.launches[0].recompilations


def _compilations(reference: Measurement, candidate: Measurement) -> Iterator[str]:
    def rate(side: Measurement) -> float:
        return median(launch.compilations / len(launch.step_seconds) for launch in side.launches)

    # A watch tells a one-off from a rate, and its timeline says which this is.
    watched = candidate.watches and len(_recompilations(candidate)) < _MANY_RECOMPILATIONS
    if rate(candidate) > rate(reference) and not watched:
        yield f"recompiles: {rate(candidate):.2g} per step, from {rate(reference):.2g}"
    if operators := sorted(candidate.fallbacks - reference.fallbacks):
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

    def stands_out(operator: Operator) -> bool:
        """One that only slowed with everything else is no cause, unless it is most of the step."""
        before = operator.seconds - growth(operator)
        even = gained * before / _total(old)
        return growth(operator) >= max(_OPERATOR_SHARE * gained, min(1.5 * even, 0.8 * gained))

    grown = [x for x in new.operators if x.phase == phase and stands_out(x)]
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
