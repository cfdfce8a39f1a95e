"""What a metric declares. Verdicts, baselines, history and reports need no more of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal

from pytest_hwbench.registry import Registry

THROUGHPUT = "samples_per_second"
PEAK_MEMORY = "peak_memory_bytes"
"""These two have options of their own for their thresholds."""
JOB_SECONDS = "job_seconds"
FIRST_STEP = "seconds_to_first_step"
MEMORY_GROWTH = "memory_growth_bytes"
"""These three come from watching a job."""
FLOPS = "flops"
BYTES_MOVED = "bytes_moved"
KERNEL_LAUNCHES = "kernel_launches"
HOST_SYNCS = "host_syncs"
COLLECTIVE_BYTES = "collective_bytes"
WEIGHTED_FLOPS = "weighted_flops"
PAGEABLE_BYTES = "pageable_bytes"
ALWAYS_COUNTED = (FLOPS, BYTES_MOVED, KERNEL_LAUNCHES, HOST_SYNCS, COLLECTIVE_BYTES, PEAK_MEMORY)
COUNTED = (*ALWAYS_COUNTED, WEIGHTED_FLOPS, PAGEABLE_BYTES)
"""What is counted of a step. A count of format 2 lacks the last two."""

Direction = Literal["higher", "lower"]
Kind = Literal["rate", "time", "amount", "peak", "quality", "count"]


@dataclass(frozen=True, kw_only=True)
class Metric:
    """A named number that a case reports."""

    name: str
    unit: str
    better: Direction | None
    threshold: float | Literal["throughput"] | None = "throughput"
    """The relative change that fails by default. With None, only a user's threshold gates it."""
    kind: Kind = "amount"
    """How two sides are compared.

    rate     work over the timed steps' time, which has throughput's verdict
    time     it moves with the machine's speed, which the probes take out
    amount   it does not depend on the machine's speed
    peak     it must be worse in every launch, and by more than `slack`
    quality  an evaluation's figure, which is allowed its sampling error
    count    it is counted exactly, by `--hw-count`
    """
    read: Callable[[Any], float | None] | None = None
    """From a `Launch` to its value or, for a rate, its total work. With None, it is recorded."""
    of_job: bool = False
    """Whether it is of a whole job. Where none was watched, it has no threshold by default."""
    combine: Callable[[Sequence[float]], float] = median
    """From the launches' values to the case's."""
    tasks: tuple[str, ...] | None = None
    """The tasks that have it, if not all do."""
    noise: float = 0.03
    """The relative spread to expect of a time between launches, while there are only a few."""
    slack: float = 0.0
    """A smaller change than this, in its own unit, never fails."""
    share_of: str | None = None
    """The metric that its threshold is a share of, if its own value is often near zero."""
    label: str | None = None
    """What messages call it, if not its name."""


METRICS = Registry(Metric, "pytest_hwbench.metrics", "pytest_hwbench.metrics:METRICS")
