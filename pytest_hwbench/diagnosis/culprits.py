"""Naming the lines of the project's code that a regression comes from."""

import re
from collections.abc import Callable, Iterator, Sequence

from pytest_hwbench.diagnosis.lines import counterparts, identity
from pytest_hwbench.diagnosis.stacks import Growth, grown_lines, own_seconds, scaled
from pytest_hwbench.records.judgement import Culprit
from pytest_hwbench.records.profile import LineProfile, Profile, Recompilation, Stack
from pytest_hwbench.units import quantity
from pytest_hwbench.worker.sampler import JOB_PERIOD, PROFILE_PERIOD

_LEAST_SHARE = 0.25
_SHOWN_LINES = 3
_SHOWN_CALLERS = 3


def in_job(old: Sequence[Stack], new: Sequence[Stack]) -> list[Culprit]:
    """The stacks are those of one part of the job, and their seconds are as they were sampled."""
    return [_culprit(growth, "") for growth in grown_lines(old, new, JOB_PERIOD)]


def in_workers(old: Sequence[Stack], new: Sequence[Stack], gained: float) -> list[Culprit]:
    """The lines at which child processes, such as a loader's workers, took the bytes `gained`."""
    before, after = ([x for x in side if x.background] for side in (old, new))
    return _took_memory(before, after, gained, "worker processes grew in that function by")


def in_ranks(old: Sequence[Stack], new: Sequence[Stack], gained: float, when: str) -> list[Culprit]:
    """The lines at which a rank's own memory rose by the bytes `gained`."""
    before, after = ([x for x in side if not x.background] for side in (old, new))
    return _took_memory(before, after, gained, f"the memory that it takes {when} is")


def _took_memory(
    old: Sequence[Stack], new: Sequence[Stack], gained: float, text: str
) -> list[Culprit]:
    before, after = ([x for x in side if x.grown_bytes > 0 and x.frames] for side in (old, new))
    changes = [
        (
            max(group, key=lambda x: x.grown_bytes),
            sum(x.grown_bytes * share for x, share in was),
            sum(x.grown_bytes for x in group),
        )
        for was, group in counterparts(
            before, after, lambda x: x.frames[-1], lambda x: x.grown_bytes
        )
    ]
    return [
        Culprit(source=stack.frames[-1], cost=f"{text} {quantity('B', round(was), now)}")
        for stack, was, now in sorted(changes, key=lambda x: x[1] - x[2])[:_SHOWN_LINES]
        if now - was >= _LEAST_SHARE * gained
    ]


def in_steps(
    old: Profile, new: Profile, before: float, after: float, *, on_cpu: bool
) -> list[Culprit]:
    """`before` and `after` are a step's measured seconds."""
    sampled = []
    if own_seconds(old.stacks) and own_seconds(new.stacks):
        # The samples are of different numbers of steps, so they give only each line's share.
        theirs, ours = before / own_seconds(old.stacks), after / own_seconds(new.stacks)
        per_step = scaled(old.stacks, theirs), scaled(new.stacks, ours)
        sampled = grown_lines(*per_step, PROFILE_PERIOD * ours)
    called = list(_by_operators(old, new, before, after)) if old.lines else []
    # Python's stack shows only where the host waits for autograd, or for a device.
    if called and (not on_cpu or not sampled or sampled[0].in_backward):
        return [culprit for culprit, _ in called]
    details = {culprit.source: detail for culprit, detail in called}
    return [_culprit(x, f" per step{details.get(x.frames[-1], '')}") for x in sampled]


def in_memory(old: Profile | None, new: Profile, gained: float, steps: int) -> list[Culprit]:
    """The lines whose tensors account for the bytes `gained` over some steps."""
    earlier = old.lines if old else []
    for size, count, text in (
        (lambda line: line.kept_bytes, steps, "the memory that it keeps per step is"),
        (lambda line: line.held_bytes, 1, "its tensors, as backward starts, take"),
    ):
        changes = sorted(_changes(earlier, new.lines, size), key=lambda x: x[1] - x[2])
        whole = sum(map(size, new.lines)) - sum(map(size, earlier))
        found = [
            Culprit(
                source=line.source, cost=f"{text} {before / 2**20:,.2f} -> {after / 2**20:,.2f} MiB"
            )
            for line, before, after in changes[:_SHOWN_LINES]
            if min(after - before, whole) * count >= _LEAST_SHARE * gained
            and after - before >= _LEAST_SHARE * whole
        ]
        if found:
            return found
    return []


def recompiled(
    old: Sequence[Recompilation], new: Sequence[Recompilation], found: list[Culprit]
) -> list[Culprit]:
    """Put a recompilation that the other side lacks on the line that it cost, or else first."""
    known = {(each.function, each.source and each.source.function) for each in old}
    fresh = [x for x in new if x.source and (x.function, x.source.function) not in known]
    worst = max(fresh, key=lambda each: each.seconds, default=None)
    if worst is None or worst.source is None:
        return found
    first = next(each for each in fresh if each.source == worst.source)
    source = worst.source
    what = "it" if source.function.endswith(worst.function) else f"`{worst.function}`"
    text = (
        f"torch.compile recompiled {what} at step {first.step:,}, "
        f"since this guard failed: {first.reason}"
    )
    for index, culprit in enumerate(found):
        if index == 0 or culprit.source.function == source.function:
            calls_it = source.function.rpartition(".")[2] in culprit.source.text
            if calls_it or culprit.source.function == source.function:
                cost = f"{culprit.cost}; {text}"
                joined = Culprit(source=source, cost=cost, seconds=culprit.seconds)
                return [*found[:index], joined, *found[index + 1 :]]
    return [*found, Culprit(source=source, cost=text, seconds=worst.seconds)]


def _culprit(growth: Growth, unit: str) -> Culprit:
    *callers, source = growth.frames
    cost = seconds_changed(growth.before, growth.after) + unit
    if growth.whole_function:
        cost += f", and {seconds_changed(*growth.whole_function)} with other lines of that function"
    if growth.background:
        cost += ", in a worker or thread that the steps wait for"
    # A comprehension has a frame of its own, on its function's line.
    outside = [*{str(x): x for x in reversed(callers) if x.function != source.function}.values()]
    if outside[1:] and outside[-1].function == "<module>":
        outside.pop()
    seconds = round(growth.added, 6)
    return Culprit(source=source, cost=cost, seconds=seconds, callers=outside[:_SHOWN_CALLERS])


def _by_operators(
    old: Profile, new: Profile, before: float, after: float
) -> Iterator[tuple[Culprit, str]]:
    """Each line whose operators grew, and those operators in words."""
    # Operators' own times hardly change under the profiler, so only the machine's drift between
    # the two profiles is taken out. The lines that did not change show that drift.
    changes = list(_changes(old.lines, new.lines, lambda line: line.seconds))
    ratios = sorted(now / was for _, was, now in changes if was and now)
    drift = min(max(ratios[len(ratios) // 2], 2 / 3), 1.5) if ratios[2:] else 1
    room = after - before
    for line, was, now in sorted(changes, key=lambda x: x[1] - x[2] / drift)[:_SHOWN_LINES]:
        added = min(now / drift - was, room)
        if added < _LEAST_SHARE * (after - before) or now / drift < 1.25 * was:
            return
        room -= added
        same = (x for x in old.lines if identity(x.source) == identity(line.source))
        detail = _operators(next(same, None), line, drift)
        cost = f"{seconds_changed(was, was + added)} per step{detail}"
        yield Culprit(source=line.source, cost=cost, seconds=round(added, 6)), detail


def _operators(old: LineProfile | None, new: LineProfile, drift: float) -> str:
    def grown(field: str) -> tuple[str, float]:
        before = getattr(old, field) if old else {}
        growth = {name: x / drift - before.get(name, 0) for name, x in getattr(new, field).items()}
        return max(growth.items(), key=lambda item: item[1], default=("", 0))

    added = new.seconds / drift - (old.seconds if old else 0)
    module, its_share = grown("modules")
    if its_share < added / 2:
        module = re.sub(r"\b\d+\b", "*", module)
    backward = new.backward_seconds / drift - (old.backward_seconds if old else 0) > added / 2
    return (
        f", most of all in {grown('operators')[0]}"
        + (f" of {module}" if module.strip("*") else "")
        + ", in the backward pass" * backward
    )


def _changes(
    old: Sequence[LineProfile], new: Sequence[LineProfile], size: Callable[[LineProfile], float]
) -> Iterator[tuple[LineProfile, float, float]]:
    """Each line of `new`, with its size before and now."""
    for before, after in counterparts(old, new, lambda line: line.source, size):
        was = sum(size(line) * share for line, share in before)
        yield max(after, key=size), was, sum(map(size, after))


def seconds_changed(before: float, after: float) -> str:
    """Samples don't give more than three digits of the larger figure."""
    digits = 2 - int(f"{max(before, after):e}".partition("e")[2])
    return quantity("s", round(before, digits), round(after, digits))
