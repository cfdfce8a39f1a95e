"""Comparing two sides' sampled stacks, to find the lines whose time grew."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pytest_hwbench.diagnosis.lines import counterparts, function_of, grouped
from pytest_hwbench.records.profile import Line, Stack

# Shares of the time that was gained.
_FIRST_SHARE = 0.35
_FURTHER_SHARE = 0.25
_LEAST_DEVIATIONS = 3


@dataclass(frozen=True)
class Growth:
    """The time in one line or function, on both sides."""

    frames: Sequence[Line]
    """The line, after its callers."""
    before: float
    after: float
    in_backward: bool = False
    background: bool = False
    whole_function: tuple[float, float] | None = None
    """Both sides' time in the lines of its function that grew, if others did too."""

    @property
    def added(self) -> float:
        before, after = self.whole_function or (self.before, self.after)
        return after - before


def scaled(stacks: Sequence[Stack], factor: float) -> list[Stack]:
    return [stack.model_copy(update={"seconds": stack.seconds * factor}) for stack in stacks]


def own_seconds(stacks: Sequence[Stack]) -> float:
    """Without what ran beside the main thread."""
    return _seconds([stack for stack in stacks if not stack.background])


def grown_lines(old: Sequence[Stack], new: Sequence[Stack], sample_seconds: float) -> list[Growth]:
    """The parts that are returned don't overlap, and add up to no more than the whole."""
    before, after = own_seconds(old), own_seconds(new)
    if not 0 < before < after:
        return []
    search = _Search(before, after, sample_seconds)
    beside = search.lines(*([x for x in side if x.background] for side in (old, new)))[:1]
    found = []
    waited = _seconds(_waits(new)) - _seconds(_waits(old))
    # If the main thread only waits, the cause is in what it waits for.
    if beside and waited >= _FURTHER_SHARE * (after - before):
        found = [replace(_scaled(beside[0], min(1, waited / beside[0].added)), background=True)]
        old, new = ([x for x in side if x not in _waits(side)] for side in (old, new))
    found += search.lines(*([x for x in side if not x.background] for side in (old, new)))
    # A thread that takes the core or the GIL slows all the main thread's lines alike.
    found = found or [replace(each, background=True) for each in beside]
    share = min(1, (after - before) / (sum(each.added for each in found) or 1))
    return sorted((_scaled(each, share) for each in found), key=lambda each: -each.added)


@dataclass(frozen=True)
class _Search:
    """Looks for growth that neither chance nor an even slowdown of everything explains."""

    before: float
    after: float
    sample_seconds: float

    def lines(self, old: list[Stack], new: list[Stack]) -> list[Growth]:
        """Where no single callee holds enough of the growth, their caller is named."""
        gained = self.after - self.before
        deepest = max((len(x.frames) for x in new), default=0)
        for depth in range(deepest, 0, -1):
            by_function = grouped(_leaves(old, new, depth), lambda x: function_of(x.frames[-1]))
            found = sorted(map(_joined, by_function.values()), key=lambda each: -each.added)
            found = [x for x in found if x.added >= _FURTHER_SHARE * gained]
            found = [x for x in found if self._is_real(x, innermost=depth == deepest)]
            if found and found[0].added >= _FIRST_SHARE * gained:
                return found
        return []

    def _is_real(self, growth: Growth, *, innermost: bool) -> bool:
        before, after = growth.whole_function or (growth.before, growth.after)
        share = before / self.before
        if share >= 0.9:  # Nothing else can be the cause, but an outer caller says nothing of it.
            return innermost
        excess = after - share * self.after
        chance = math.sqrt((before + after) * self.sample_seconds)
        # Where a line has most of the time, the rest has too few samples to make the excess sure.
        is_sure = (growth.added if share >= 0.5 else excess) >= _LEAST_DEVIATIONS * chance
        return is_sure and excess >= growth.added * (1 - share) / 2


def _leaves(old: list[Stack], new: list[Stack], depth: int, level: int = 0) -> Iterator[Growth]:
    """Pair the two sides' stacks level by level, and give each line's own time."""
    deeper = [[x for x in side if level < min(depth, len(x.frames))] for side in (old, new)]
    own = [[x for x in side if level >= min(depth, len(x.frames))] for side in (old, new)]
    if level and own[1]:
        backward = _seconds([x for x in own[1] if x.within == "backward"]) > _seconds(own[1]) / 2
        yield Growth(own[1][0].frames[:level], _seconds(own[0]), _seconds(own[1]), backward)
    for before, after in counterparts(
        deeper[0], deeper[1], lambda x: x.frames[level], lambda x: x.seconds
    ):
        inherited = [scaled([stack], share)[0] for stack, share in before]
        yield from _leaves(inherited, after, depth, level + 1)


def _joined(leaves: list[Growth]) -> Growth:
    """One function's growth, at the line and through the callers that had most of it."""
    lines = [
        replace(
            max(group, key=lambda each: each.added),
            before=sum(each.before for each in group),
            after=sum(each.after for each in group),
        )
        for group in grouped(leaves, lambda each: each.frames[-1].line).values()
    ]
    top = max(lines, key=lambda each: each.added)
    # Lines that grew only in step with the rest are left out.
    grown = [x for x in lines if x is top or x.after > 2 * x.before]
    total = sum(x.before for x in grown), sum(x.after for x in grown)
    added = sum(each.added for each in lines)
    if added < top.added / 2:  # Its time has only moved between the function's lines.
        return replace(top, after=top.before + added)
    return replace(top, whole_function=total if total[1] - total[0] > 1.1 * top.added else None)


def _scaled(growth: Growth, share: float) -> Growth:
    def shrunk(before: float, after: float) -> tuple[float, float]:
        return before, before + (after - before) * share

    whole = growth.whole_function and shrunk(*growth.whole_function)
    return replace(growth, after=shrunk(growth.before, growth.after)[1], whole_function=whole)


def _waits(stacks: Sequence[Stack]) -> list[Stack]:
    return [stack for stack in stacks if stack.within == "wait" and not stack.background]


def _seconds(stacks: Sequence[Stack]) -> float:
    return math.fsum(stack.seconds for stack in stacks)
