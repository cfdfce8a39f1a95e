"""What was seen of a case beside its verdict, and what a reader should know before trusting it."""

from collections import Counter
from collections.abc import Callable, Iterator
from statistics import median

from pytest_hwbench.records.counts import CardEstimate, Count
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.metrics import observed
from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.registry.metrics import JOB_SECONDS, PEAK_MEMORY
from pytest_hwbench.reports.predictions import predicted
from pytest_hwbench.reports.wording import duration, number, plural
from pytest_hwbench.units import quantity
from pytest_hwbench.verdict.settling import drift

_SHOWN_ADDRESSES = 3


def observations_of(case: CaseResult) -> list[tuple[str, str]]:
    """Each with a label."""
    if count := case.count:
        estimates = [("estimate", _estimate(each, count)) for each in count.estimates]
        return [*predicted(case), *estimates, *(("data", note) for note in count.notes)]
    return list(observations(case.measurement)) if case.measurement else []


def cautions_of(case: CaseResult) -> list[str]:
    if case.count:
        unfit = [f"it may not fit {x.card}" for x in case.count.estimates[:1] if not x.fits]
        if lacking := case.count.counts.not_counted:
            unfit.append(f"the arithmetic of {', '.join(lacking)} has no rule, and is not counted")
        return [*unfit, *_held_back(case.count.held_back)]
    if case.simulation:
        return _held_back(case.simulation.candidate.held_back)
    return cautions(case.measurement) if case.measurement else []


def _held_back(addresses: list[str]) -> list[str]:
    if not addresses:
        return []
    shown = sorted(set(addresses))
    more = f" and {len(shown) - _SHOWN_ADDRESSES:,} more" if shown[_SHOWN_ADDRESSES:] else ""
    return [
        f"uploads to {', '.join(shown[:_SHOWN_ADDRESSES])}{more} were held back, so their time "
        "was not measured (see --hw-writable)"
    ]


def _estimate(estimate: CardEstimate, count: Count) -> str:
    peak, room = (x / 2**30 for x in (count.counts.totals[PEAK_MEMORY], estimate.usable_bytes))
    largest = estimate.largest_batch
    return (
        f"on {estimate.card} it is bound by {estimate.bound}, and "
        f"{'fits' if estimate.fits else 'does not fit'} ({peak:,.1f} of {room:,.1f} GiB)"
        + ("" if largest is None else f"; the largest batch is about {largest:,} per rank")
    )


def _watched(measurement: Measurement) -> str:
    watch = min(measurement.watches, key=lambda each: each.steps)
    counts = {"evaluation": watch.evaluations, "checkpoint": watch.checkpoints}
    seconds = observed(measurement)[JOB_SECONDS].value
    steps = watch.first_steps + len(watch.compared_step_seconds)
    seen = [quantity("s", seconds), f"{steps:,} steps"]
    seen += [plural(count, noun) for noun, count in counts.items() if count]
    times = len(measurement.watches)
    if watch.error:
        end = "it then failed"
    elif watch.ending_seconds is None:
        end = "the job had not ended"
    elif not watch.compares_ending:
        end = "its ending is left out, since the other side was not followed that far"
    else:
        end = "the job ran to its end" if watch.has_exited else "the job had not yet exited"
    return f"{', '.join(seen)}{f', {times} times' if times > 1 else ''}; {end}"


def observations(measurement: Measurement) -> Iterator[tuple[str, str]]:
    """What was seen beside the speed, each with a label."""
    if measurement.metrics:
        yield "quality", ", ".join(f"{k} {number(v)}" for k, v in measurement.metrics.items())
    if measurement.watches:
        yield "watched", _watched(measurement)
    if (seen := measurement.precision_seen) not in (None, label := measurement.settings.precision):
        yield "precision", f"it ran in {seen}, though its case is named {label}"
    yield from (("data", note) for note in measurement.notes)
    first = measurement.launches[0]
    if measurement.epochs and measurement.task == "train":
        seconds = duration(
            sum([*first.warmup_seconds, *first.step_seconds, *first.skipped_seconds])
        )
        loss = f", loss {first.losses[0]:.4g} -> {first.last_loss:.4g}" if first.losses else ""
        yield (
            "trained",
            f"{measurement.epochs:g} x {measurement.epoch_samples:,} samples in {seconds}{loss}",
        )
    if devices := _devices(measurement):
        yield "devices", devices
    if (profile := measurement.profile) and measurement.settings.nodes > 1:
        rank = profile.slowest_rank
        yield "slowest", f"rank {rank} on {profile.ranks[rank].host}"


def _devices(measurement: Measurement) -> str:
    seen = [launch.telemetry for launch in measurement.launches if launch.telemetry]
    figures: dict[str, tuple[str, Callable[[list[float]], float]]] = {
        "clock_mhz": ("{:,.0f} MHz", median),
        "lowest_clock_mhz": ("lowest {:,.0f} MHz", min),
        "power_watts": ("{:,.0f} W", median),
        "highest_celsius": ("up to {:.0f} C", max),
        "ecc_errors": ("{:g} ECC errors", sum),
        "other_processes": ("{:g} other processes", max),
    }
    parts = [
        text.format(reduce(values))
        for name, (text, reduce) in figures.items()
        if (values := [getattr(x, name) for x in seen if getattr(x, name) is not None])
    ]
    if energy := measurement.joules_per_sample:
        parts.append(f"{number(energy)} J per sample")
    if reasons := sorted({reason for each in seen for reason in each.throttle_reasons}):
        parts.append(f"held back by {' and '.join(reasons)}")
    if (share := measurement.host_share) is not None:
        bound = "host" if share >= 0.5 else "card"
        parts.append(f"bound by the {bound} (no work queued {share:.0%} of the time)")
    return ", ".join(parts)


def cautions(measurement: Measurement) -> list[str]:
    """What a reader should know before trusting a measurement."""
    launches = measurement.launches
    unsettled = sum(not launch.settled for launch in launches if not measurement.epochs)
    skipped = sum(len(launch.skipped_seconds) for launch in launches)
    steps = skipped + sum(len(launch.step_seconds) for launch in launches)
    drifted = drift([launch.step_seconds for launch in launches]) or 0
    fallbacks = ", ".join(sorted(measurement.fallbacks))
    found = {
        "step times were still falling when the warm-up ended, "
        f"in {plural(unsettled, 'launch')}": unsettled,
        f"it has not settled: the last timed steps took {abs(drifted):.0%} "
        f"{'more' if drifted > 0 else 'less'} time than the first, so a longer run may differ "
        "(see --hw-steps)": drifted and not (measurement.epochs or measurement.watches),
        f"{plural(skipped, 'step')} that the gradient scaler skipped did not count "
        f"({skipped / steps:.0%} of all)": skipped,
        **dict.fromkeys(disturbances(measurement), True),
        f"operators fall back to the CPU: {fallbacks}": fallbacks,
        "more ranks than CPU cores, so it is neither gated nor saved": measurement.oversubscribed,
        "the script reads no DataLoader and calls no module, so its batch size is only declared "
        f"({measurement.settings.batch_size})": measurement.samples_declared,
        "the script's backward passes start from no scalar, so its loss can't be gated": (
            measurement.task == "train" and not launches[0].losses
        ),
        **{
            f"the watched job failed after step {x.steps:,}: {x.error}": True
            for x in [watch for watch in measurement.watches if watch.error][:1]
        },
        f"a watch could not start: {measurement.watch_error}": measurement.watch_error,
        f"the profiled launch failed: {measurement.profile_error}": measurement.profile_error,
    }
    return [
        *(text for text, present in found.items() if present),
        *_held_back(measurement.held_back),
    ]


def disturbances(measurement: Measurement) -> list[str]:
    counts = Counter(text for launch in measurement.launches for text in launch.disturbances)
    return [f"{plural(count, 'launch')} disturbed by {text}" for text, count in counts.items()]
