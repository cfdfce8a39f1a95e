"""The built-in metrics."""

from collections.abc import Callable
from operator import attrgetter

import numpy as np

from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.records.measurement import Launch, typical
from pytest_hwbench.registry.metrics import (
    BYTES_MOVED,
    COLLECTIVE_BYTES,
    FIRST_STEP,
    FLOPS,
    HOST_SYNCS,
    JOB_SECONDS,
    KERNEL_LAUNCHES,
    MEMORY_GROWTH,
    PAGEABLE_BYTES,
    PEAK_MEMORY,
    THROUGHPUT,
    WEIGHTED_FLOPS,
    Metric,
)


def _rate(name: str, unit: str, total: str, tasks: tuple[str, ...] | None = None) -> Metric:
    read = attrgetter(total)
    return Metric(name=name, unit=unit, better="higher", kind="rate", read=read, tasks=tasks)


def _count(name: str, unit: str, label: str, threshold: float = 0.005, slack: float = 0) -> Metric:
    return Metric(
        name=name,
        unit=unit,
        label=label,
        better="lower",
        threshold=threshold,
        kind="count",
        slack=slack,
    )


def _percentile(rank: float) -> Callable[[Launch], float]:
    """The first step of a turn is left out, since the harness has just emptied the caches."""

    def read(launch: Launch) -> float:
        steps, turn = launch.step_seconds, launch.turn_steps or 1
        warm = [seconds for index, seconds in enumerate(steps) if index % turn]
        return float(np.percentile(warm or steps, rank))

    return read


def _token_time(name: str, field: str, rank: float, *, gated: bool = True) -> Metric:
    return Metric(
        name=name,
        unit="s",
        better="lower",
        threshold="throughput" if gated else None,
        kind="time",
        read=lambda launch: float(np.percentile(getattr(launch, field), rank)),
        tasks=("generate",),
        noise=0.03 if gated else 0.15,
    )


METRICS = [
    _rate(THROUGHPUT, "samples/s", "samples"),
    _rate("tokens_per_second", "tokens/s", "tokens"),
    _rate("flops_per_second", "FLOP/s", "flops", ("operation",)),
    _rate("bytes_per_second", "B/s", "bytes"),
    Metric(
        name=PEAK_MEMORY,
        label="peak memory",
        unit="B",
        better="lower",
        threshold=Policy().memory_threshold,
        kind="peak",
        read=attrgetter("peak_memory_bytes"),
        slack=32 * 2**20,
    ),
    Metric(
        name=FIRST_STEP,
        unit="s",
        better="lower",
        threshold=0.25,
        kind="time",
        read=lambda x: x.watch.start_up_seconds if x.watch else x.seconds_to_first_step,
        of_job=True,
        combine=typical,
        noise=0.1,
        slack=0.5,
    ),
    Metric(
        name=JOB_SECONDS,
        label="the job's time",
        unit="s",
        better="lower",
        threshold=0.1,
        kind="time",
        read=lambda launch: launch.watch and launch.watch.seconds,
        of_job=True,
        combine=typical,
    ),
    Metric(
        name=MEMORY_GROWTH,
        label="memory growth",
        unit="B",
        better="lower",
        threshold=0.1,
        kind="peak",
        read=lambda launch: launch.watch and launch.watch.memory_growth_bytes,
        of_job=True,
        share_of=PEAK_MEMORY,
        slack=64 * 2**20,
    ),
    Metric(
        name="seconds_p50",
        unit="s",
        better="lower",
        kind="time",
        read=_percentile(50),
        tasks=("operation",),
    ),
    Metric(
        name="seconds_p99",
        unit="s",
        better="lower",
        threshold=None,
        kind="time",
        read=_percentile(99),
        tasks=("operation",),
        noise=0.15,
    ),
    _token_time("seconds_to_first_token", "first_token_seconds", 50),
    _token_time("token_seconds_p50", "token_seconds", 50),
    _token_time("token_seconds_p99", "token_seconds", 99, gated=False),
    _count(FLOPS, "FLOP", "arithmetic"),
    _count(BYTES_MOVED, "B", "memory traffic"),
    _count(KERNEL_LAUNCHES, "", "kernel launches"),
    _count(HOST_SYNCS, "", "host syncs", threshold=0),
    _count(COLLECTIVE_BYTES, "B", "collective traffic"),
    _count(WEIGHTED_FLOPS, "FLOP", "arithmetic weighted by its precision"),
    # CUDA stages a copy this small and returns at once.
    _count(PAGEABLE_BYTES, "B", "copies from pageable memory", slack=2**16),
]
