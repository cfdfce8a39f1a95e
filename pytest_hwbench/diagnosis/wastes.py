"""The known wastes that one run shows, each with the most that a cure could gain."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pytest_hwbench.diagnosis.breakdown import INPUT, Breakdown
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.profile import Counts, Site
from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.registry.metrics import FLOPS, HOST_SYNCS

_LEAST_SHARE = 0.1
"""Of the time after the start-up. A smaller waste is not worth advice."""
_LEAST_WAIT_FOR_A_RANK = 0.2
"""The same. Like ranks differ by less, even on a noisy machine."""
_MATRIX_OPERATORS = ("mm", "convolution", "attention", "linear")


@dataclass(frozen=True)
class Waste:
    """What was seen, and what to do about it."""

    text: str
    seconds: float | None = None
    """The most that a cure could take off the job. None if its work was only counted."""


def wastes(case: CaseResult) -> list[Waste]:
    """The largest first."""
    if case.count and case.count.simulated:
        return [Waste(text) for _, text in _in_counts(case.count.counts, case)]
    measurement = case.measurement
    breakdown = measurement and Breakdown.of(measurement)
    if not (measurement and breakdown):
        return []
    later = breakdown.seconds - breakdown.parts["start-up"] - breakdown.parts.get("exit", 0)
    found = [
        *_starved_loader(measurement, breakdown, later),
        *_recompilations(measurement),
        *_straggler(measurement, later),
        *_on_a_card(case, measurement, later),
    ]
    large = [each for each in found if (each.seconds or 0) >= _LEAST_SHARE * later]
    return sorted(large, key=lambda each: -(each.seconds or 0))


def _starved_loader(
    measurement: Measurement, breakdown: Breakdown, later: float
) -> Iterator[Waste]:
    seconds = breakdown.parts.get(INPUT, 0)
    if measurement.host_share is not None:  # A card works on while its host reads.
        seconds = min(seconds, measurement.host_share * later)
    # Collating is a fair part of a small model's step on a CPU, where no device waits.
    if not measurement.key.hardware.is_cpu or seconds >= 2 * _LEAST_SHARE * later:
        text = "the steps wait for the loader: give it more workers, or prepare its samples once"
        yield Waste(text, seconds)


def _recompilations(measurement: Measurement) -> Iterator[Waste]:
    if found := measurement.launches[0].recompilations:
        worst = max(found, key=lambda each: each.seconds)
        times = "once" if len(found) == 1 else f"{len(found)} times"
        yield Waste(
            f"torch.compile recompiled {times}, as at {worst.source or worst.function}, since this "
            f"guard failed: {worst.reason}",
            sum(each.seconds for each in found),
        )


def _straggler(measurement: Measurement, later: float) -> Iterator[Waste]:
    stacks = measurement.launches[0].stacks
    if stacks and stacks.others_wait_seconds >= _LEAST_WAIT_FOR_A_RANK * later:
        yield Waste(
            f"the other ranks wait for rank {stacks.rank} on {stacks.host}: even out their work, "
            "or try `hwbench health`",
            min(stacks.others_wait_seconds, later),
        )


def _on_a_card(case: CaseResult, measurement: Measurement, later: float) -> Iterator[Waste]:
    profile = measurement.profile
    if not (profile and profile.counts):
        return
    matrices = [x for x in profile.operators if any(n in x.name for n in _MATRIX_OPERATORS)]
    in_matrices = sum(x.seconds for x in matrices) / (sum(profile.phases.values()) or 1)
    for idles_card, text in _in_counts(profile.counts, case):
        share = (measurement.host_share or 0) if idles_card else in_matrices
        yield Waste(text, min(1.0, share) * later)


def _in_counts(counts: Counts, case: CaseResult) -> Iterator[tuple[bool, str]]:
    """Each with whether it leaves the card idle, rather than slows its matrix products."""
    syncs = [site for site in counts.sites if site.counts.get(HOST_SYNCS, 0) >= 1]
    if reads := [site for site in syncs if not site.uploads]:
        place = _place(reads, lambda site: site.counts[HOST_SYNCS])
        yield True, f"each step waits for the card{place}: read values back only now and then"
    if uploads := [site for site in syncs if site.uploads]:
        place = _place(uploads, lambda site: site.counts[HOST_SYNCS])
        cure = "use pin_memory=True and non_blocking=True"
        yield True, f"each step copies to the card and waits for that{place}: {cure}"
    in_fp32 = sum(site.counts.get(FLOPS, 0) for site in counts.sites if site.precision == "fp32")
    # A factory's precision is what its case is there to measure.
    is_script = case.observation and case.observation.precision_seen == "fp32"
    if is_script and in_fp32 > counts.totals[FLOPS] / 2:
        yield False, "its matrix products run in fp32, not on tensor cores: use autocast, or TF32"


def _place(sites: list[Site], size: Callable[[Site], float]) -> str:
    site = max(sites, key=size)
    return f" at {site.source}" if site.source else f" in {site.operator}"
