"""Judging by launches that shared one core.

They give the ratio of two sides far more exactly than turns do. Each side also slows the other by
emptying the caches, so a case's own speed always comes from the launches that took turns.
"""

from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.metrics import observed
from pytest_hwbench.values import MIN_LAUNCHES


def suits(measurement: Measurement) -> bool:
    """A time that the benchmark records for itself would include the other side's."""
    found = observed(measurement)
    return not any(found[x].metric.kind == "time" for x in measurement.recorded if x in found)


def sides(reference: Measurement, candidate: Measurement) -> tuple[Measurement, Measurement] | None:
    """Both sides with only their shared launches, once those are enough for a verdict."""
    if not len(reference.shared_launches) == len(candidate.shared_launches) >= MIN_LAUNCHES:
        return None
    old, new = (
        x.model_copy(update={"launches": x.shared_launches}) for x in (reference, candidate)
    )
    return old, new
