"""A profiled turn: where a step's time goes, by phase and by operator."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import Any
from unittest.mock import patch

import torch
from torch._C._autograd import DeviceType
from torch._dynamo.utils import counters
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.profiler import ProfilerActivity, profile, record_function

from pytest_hwbench.worker.backend import Backend
from pytest_hwbench.worker.device_timeline import DeviceTimeline, Span, Work, overlap
from pytest_hwbench.worker.origins import Origins
from pytest_hwbench.worker.protocol import OperatorTime, RankProfile

_LABEL = "hwbench::"
_KEPT_OPERATORS = 40


class Profiler:
    """Starts recording at once. The device is synced between phases, so each gets its own time."""

    def __init__(self, backend: Backend, trace: str | None, *, origins: bool = False) -> None:
        self._backend = backend
        self._origins = Origins() if origins else None
        self._trace = trace
        self._on_gpu = backend.profiles_kernels
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * self._on_gpu]
        self._stack = ExitStack()
        self._profile = self._stack.enter_context(profile(activities=activities))

    def begin(self) -> None:
        backward = self._in_phase("backward", torch.autograd.backward)
        self._stack.enter_context(patch.object(torch.autograd, "backward", backward))
        self._stack.enter_context(
            register_optimizer_step_pre_hook(lambda *_: self._backend.synchronize())
        )
        self._stack.enter_context(record_function(f"{_LABEL}turn"))
        if self._origins:
            self._origins.begin()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._backend.synchronize()
        with record_function(_LABEL + name):
            yield
            self._backend.synchronize()

    def stop(self) -> None:
        if self._origins:
            self._origins.end()
        self._stack.close()

    def finish(self, steps: int) -> RankProfile:
        self.stop()
        if self._trace:
            self._profile.export_chrome_trace(self._trace)
        events = self._profile.events()
        found = summarize(events, steps, on_gpu=self._on_gpu)
        if self._origins:
            host = [event for event in events if event.device_type == DeviceType.CPU]
            found.lines = self._origins.finish(host, steps, on_gpu=self._on_gpu)
        return found

    def _in_phase(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def labelled(*arguments: Any, **keywords: Any) -> Any:
            with self.phase(name):
                return function(*arguments, **keywords)

        return labelled


def summarize(events: Any, steps: int, *, on_gpu: bool) -> RankProfile:
    """Seconds and counts a step, from the profiler's events."""
    host = [event for event in events if event.device_type == DeviceType.CPU]
    turn = next(_span(event) for event in host if event.name == f"{_LABEL}turn")
    host = [event for event in host if turn[0] <= event.time_range.start <= turn[1]]
    timeline = _timeline(host, turn)
    starts = [start for start, _, _ in timeline]

    if on_gpu:
        work = [x for x in events if x.device_type != DeviceType.CPU and not x.is_user_annotation]
    else:
        work = [x for x in host if x.name.startswith(("aten::", "gloo:"))]
    device = DeviceTimeline(Work(*_span(event), event.name) for event in work)

    phases = dict.fromkeys(("input", "forward", "backward", "optimizer", "communication"), 0.0)
    for start, end, name in timeline:
        waited = overlap((start, end), device.bare_communication)
        phases[name] += end - start - waited
        phases["communication"] += waited

    times: dict[tuple[str, str], float] = defaultdict(float)
    calls: Counter[tuple[str, str]] = Counter()
    for event in host:
        if not event.is_user_annotation and not event.name.startswith(("gloo:", "autograd::")):
            key = timeline[bisect_right(starts, event.time_range.start) - 1][2], event.name
            times[key] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
            calls[key] += 1

    sync = "cudaStreamSynchronize" if on_gpu else "aten::_local_scalar_dense"

    def a_step(microseconds: float) -> float:
        return round(max(0.0, microseconds) / steps / 1e6, 8)

    return RankProfile(
        phases={name: a_step(time) for name, time in phases.items()},
        operators=[
            OperatorTime(phase=key[0], name=key[1], seconds=a_step(time), calls=calls[key] / steps)
            for key, time in sorted(times.items(), key=lambda item: -item[1])[:_KEPT_OPERATORS]
            if time > 0
        ],
        host_syncs=sum(event.name == sync for event in host) / steps,
        kernel_launches=len(work) / steps if on_gpu else None,
        graph_breaks=sum(counters["graph_break"].values()),
    )


def _timeline(events: list[Any], turn: Span) -> list[tuple[float, float, str]]:
    """Cut the turn into phases. What lies between backward and the optimizer counts as its."""
    marked = []
    for event in events:
        if event.name in (f"{_LABEL}input", f"{_LABEL}backward"):
            marked.append((*_span(event), event.name.removeprefix(_LABEL), False))
        elif event.name.startswith("Optimizer."):
            marked.append((*_span(event), "optimizer", "zero_grad" in event.name))
    timeline, now, last = [], turn[0], ""
    marked = [*sorted(marked), (turn[1], math.inf, "", False)]
    for (start, end, name, clears), following in zip_longest(marked, marked[1:]):
        if start > now:
            # A loop may clear the gradients between its forward and its backward pass.
            opens_backward = clears and following[2] == "backward"
            closes_step = last in ("backward", "optimizer") and name in ("optimizer", "")
            gap = "optimizer" if closes_step and not opens_backward else "forward"
            timeline.append((now, start, gap))
            now = start
        if (end := min(end, turn[1])) > now:
            timeline.append((now, end, name))
            now, last = end, name
    return timeline


def _span(event: Any) -> Span:
    return event.time_range.start, event.time_range.end
