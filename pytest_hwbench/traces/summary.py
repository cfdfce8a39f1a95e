"""From one rank's events to what a step cost on its device."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from pytest_hwbench.traces.events import Events, read_events
from pytest_hwbench.worker.device_timeline import DeviceTimeline, Span, Work, overlap

COPIES = ("Memcpy", "Memset")


@dataclass(frozen=True)
class Kernel:
    """All the calls of one kernel, per step."""

    name: str
    seconds: float
    calls: float


@dataclass(frozen=True, kw_only=True)
class Summary:
    """One trace. Seconds are per step."""

    file: str
    rank: int | None
    on_gpu: bool
    steps: int
    step_seconds: float
    device_busy: float
    idle_seconds: dict[str, float]
    communication_seconds: float
    """In collectives that no other work overlaps."""
    kernels: list[Kernel]
    """The costliest first."""
    copies: list[Kernel]


def summarize(path: Path) -> Summary:
    events = read_events(path)
    timeline = DeviceTimeline(events.work)
    window, steps = _on_the_device(events)

    def per_step(microseconds: float) -> float:
        return round(microseconds / steps / 1e6, 9)

    times: dict[str, float] = {}
    calls: Counter[str] = Counter()
    for each in timeline.work:
        if window[0] <= each.start < window[1]:
            times[each.name] = times.get(each.name, 0) + each.end - each.start
            calls[each.name] += 1
    idle = timeline.idle_by_cause(window, events.reading, events.syncs)
    ranked = [
        Kernel(name, per_step(time), round(calls[name] / steps, 2))
        for name, time in sorted(times.items(), key=lambda pair: -pair[1])
    ]
    return Summary(
        file=str(path),
        rank=events.rank,
        on_gpu=events.on_gpu,
        steps=steps,
        step_seconds=per_step(window[1] - window[0]),
        device_busy=round(overlap(window, timeline.busy) / (window[1] - window[0] or 1), 4),
        idle_seconds={cause: per_step(time) for cause, time in idle.items()},
        communication_seconds=per_step(overlap(window, timeline.bare_communication)),
        kernels=[each for each in ranked if not each.name.startswith(COPIES)],
        copies=[each for each in ranked if each.name.startswith(COPIES)],
    )


def _on_the_device(events: Events) -> tuple[Span, int]:
    """When the device took the steps, and how many it took. The host may be far ahead of it."""
    starts = [start for start, _ in events.steps]
    by_step: dict[int, list[Work]] = {}
    for each in events.work:
        if each.launched is not None and starts[0] <= each.launched <= events.steps[-1][1]:
            by_step.setdefault(bisect_right(starts, each.launched) - 1, []).append(each)
    if not by_step:  # The trace has no launches, so the host's steps must do.
        return (starts[0], events.steps[-1][1]), len(starts)
    # A profiler's last step is often only begun, and has no work.
    first, last = min(by_step), max(by_step)
    queued = min(by_step[first], key=lambda each: each.start)
    lag = max(0, queued.start - (queued.launched or 0))
    end = max(events.steps[last][1], *(each.end for each in by_step[last]))
    return (starts[first] + lag, end), last - first + 1
