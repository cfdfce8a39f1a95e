"""When a device was busy, and why it was not. It serves our own profiles and others' traces."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Span = tuple[float, float]

_COLLECTIVES = ("nccl", "gloo:")


class Work(NamedTuple):
    """A kernel, a copy or a collective. On a CPU, an operator stands for a kernel."""

    start: float
    end: float
    name: str
    launched: float | None = None
    """When the host asked for it."""


class DeviceTimeline:
    """One device's work, on all its streams together."""

    def __init__(self, work: Iterable[Work]) -> None:
        self.work = sorted(work, key=lambda each: each.start)
        collectives: list[Span] = []
        others: list[Span] = []
        for each in self.work:
            is_collective = each.name.startswith(_COLLECTIVES)
            (collectives if is_collective else others).append((each.start, each.end))
        self.busy = merged([*collectives, *others])
        self.bare_communication = without(merged(collectives), merged(others))
        """The stretches of collectives that no other work overlaps."""

    def idle_by_cause(
        self, window: Span, reading: Sequence[Span], syncs: Sequence[Span]
    ) -> dict[str, float]:
        """`reading` and `syncs` are when the host read batches, and waited for the device."""
        idle = dict.fromkeys(["input", "host sync", "host", "between kernels"], 0.0)
        starts, reading = [each.start for each in self.work], merged(reading)
        sync_ends = sorted(end for _, end in syncs)
        last_start = window[0]
        for start, end in without([window], self.busy):
            index = bisect_left(starts, end)
            launched = self.work[index].launched if index < len(starts) else None
            # Once the next kernel has been launched, the host is no longer what is waited for.
            late = end if launched is None else min(max(launched, start), end)
            rest = length(without([(start, late)], reading))
            has_synced = bisect_right(sync_ends, late) > bisect_right(sync_ends, last_start)
            idle["input"] += late - start - rest
            idle["host sync" if has_synced else "host"] += rest
            idle["between kernels"] += end - late
            last_start = end
        return idle


def length(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in spans)


def overlap(window: Span, spans: Sequence[Span]) -> float:
    """How much of a window some sorted, disjoint spans cover."""
    return window[1] - window[0] - length(without([window], spans))


def merged(spans: Iterable[Span]) -> list[Span]:
    found: list[Span] = []
    for start, end in sorted(spans):
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(end, found[-1][1])
        else:
            found.append((start, end))
    return found


def without(spans: Iterable[Span], holes: Sequence[Span]) -> list[Span]:
    """What is left of sorted, disjoint spans outside others."""
    left = []
    for start, end in spans:
        for index in range(bisect_right(holes, start, key=lambda hole: hole[1]), len(holes)):
            low, high = holes[index]
            if low >= end:
                break
            if low > start:
                left.append((start, low))
            start = high
        if start < end:
            left.append((start, end))
    return left
