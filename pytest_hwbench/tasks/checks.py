"""Timing several operations in turn, round after round, for `hwbench health`."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_hwbench.recording import record
from pytest_hwbench.tasks.operation import prepare_call
from pytest_hwbench.worker.backend import Backend
from pytest_hwbench.worker.clock import Step, StepClock
from pytest_hwbench.worker.protocol import Checks, Job, StepSize

# Longer than a time slice, so that a core which another process wants shows as slow.
_SAMPLE_SECONDS = 0.05
_MOST_CALLS = 2000


def run_checks(checks: Checks, job: Job, backend: Backend, clock: StepClock) -> None:
    """A step is a round. Each check records its FLOPs, bytes or launches per second."""

    def seconds(call: Callable[[], Any], count: int) -> float:
        if job.case.world_size > 1:
            backend.barrier()
        backend.wait()
        start = backend.mark()
        for _ in range(count):
            result = call()
            backend.end_step()
            del result
        end = backend.mark()
        backend.synchronize()
        return max(backend.seconds_between(start, end), 1e-9)

    prepared = []
    for name, check in checks.checks.items():
        call, size = prepare_call(
            check.operation, replace(job.case, precision=check.precision), backend
        )
        quickest = min(seconds(call, 1) for _ in range(1 if check.calls else 3))
        count = check.calls or min(math.ceil(_SAMPLE_SECONDS / quickest), _MOST_CALLS)
        amounts = {"FLOP/s": size.declared_flops, "B/s": size.declared_bytes}
        unit, work = next(((k, v) for k, v in amounts.items() if v), ("per s", check.launches or 1))
        prepared.append((name, call, count, work, unit))
        clock.keep_alive()
    clock.start(StepSize())
    for _ in range(checks.rounds) if checks.load else itertools.count():
        for name, call, count, work, unit in prepared:
            record(name, count * work / seconds(call, count), unit=unit)
        clock.tick(Step())

    # The other checks leave a card idle for much of the time, and it would never get hot.
    _, call, count, work, unit = next(each for each in prepared if each[0] == checks.load)
    while True:
        taken = seconds(call, count)
        record("when_hot", count * work / taken, unit=unit)
        record("busy", taken)
        count = math.ceil(count * checks.load_seconds / taken)
        clock.tick(Step())
