"""Which part of two sides' whole jobs is compared, and what it takes to confirm a slowdown."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from pytest_hwbench.diagnosis.timeline import Timeline
from pytest_hwbench.records.judgement import Judgement
from pytest_hwbench.records.measurement import Launch, Measurement
from pytest_hwbench.records.watch import Watch
from pytest_hwbench.registry.metrics import FIRST_STEP, JOB_SECONDS, METRICS, THROUGHPUT
from pytest_hwbench.verdict.training import Review

CONFIRMING_LAUNCHES = 2
"""One stall of the machine can't fail a case."""
STEP_COUNT = "the number of steps"
CRASH = "the job's failure"

_LIKE_STEP_COUNTS = 1.1
"""Jobs whose lengths are within this factor are the same work, and are compared whole."""
_LONGEST_CONFIRMATION = 0.8
"""Of the job. A longer one saves too little to give up a second whole launch for."""


def aligned(reference: Measurement, candidate: Measurement) -> tuple[Measurement, Measurement]:
    """Both sides, with every figure cut to the part of the job that all their launches have.

    The timelines stay whole, so a measurement can be aligned again with another.
    """
    if not (reference.watches or candidate.watches):
        return reference, candidate
    old, new = _with_common_extent(reference, candidate)
    window = _timed_window([*old.launches, *new.launches])
    left_out = one_offs(old, new)

    def cut(side: Measurement) -> Measurement:
        launches = [_timed_over(launch, window, left_out) for launch in side.launches]
        return side.model_copy(update={"launches": launches})

    return cut(old), cut(new)


def one_offs(reference: Measurement, candidate: Measurement) -> list[int]:
    """The pauses that throughput leaves out, by their places among a watch's later steps."""
    timeline = Timeline.of(reference, candidate)
    launches = [*reference.launches, *candidate.launches]
    return timeline.one_offs if timeline and all(map(_has_every_step, launches)) else []


def _has_every_step(launch: Launch) -> bool:
    """A short launch, and any of format 2, kept only the totals of its timed steps."""
    return bool(launch.watch and launch.watch.step_samples)


def _with_common_extent(*sides: Measurement) -> list[Measurement]:
    watches = [watch for side in sides for watch in side.watches]
    counts = [len(watch.step_seconds) for watch in watches]
    have_ended = all(watch.ending_seconds is not None for watch in watches)
    are_whole = have_ended and max(counts) <= _LIKE_STEP_COUNTS * min(counts)
    extent = {"compared_steps": None if are_whole else min(counts), "compares_ending": have_ended}

    def limited(launch: Launch) -> Launch:
        watch = launch.watch and launch.watch.model_copy(update=extent)
        return launch.model_copy(update={"watch": watch})

    return [
        side.model_copy(update={"launches": list(map(limited, side.launches))}) for side in sides
    ]


def _timed_window(launches: Sequence[Launch]) -> range:
    """The places, among a watch's later steps, of the steps that throughput covers."""
    fixed = [launch for launch in launches if not _has_every_step(launch)]
    # A launch's first step belongs to the start-up, so the two count one apart.
    start = max(len(launch.warmup_seconds) for launch in fixed or launches) - 1
    stops = [start + len(launch.step_seconds) + len(launch.skipped_seconds) for launch in fixed]
    for watch in (launch.watch for launch in launches if _has_every_step(launch)):
        assert watch
        stops.append(len(watch.step_seconds))
        if watch.timed_steps:
            stops.append(start + watch.timed_steps)
    return range(start, min(stops))


def _timed_over(launch: Launch, window: range, left_out: Collection[int]) -> Launch:
    watch = launch.watch
    if watch is None or not _has_every_step(launch):
        return launch
    skipped = set(watch.skipped_steps)
    kept = [step for step in window if step not in skipped and step not in left_out]
    samples = sum(watch.step_samples[step] for step in kept)
    if not samples:
        return launch
    by_samples, by_steps = samples / launch.samples, len(kept) / len(launch.step_seconds)
    figures = {
        "warmup_seconds": [launch.warmup_seconds[0], *watch.step_seconds[: window.start]],
        "step_seconds": [watch.step_seconds[step] for step in kept],
        "skipped_seconds": [watch.step_seconds[step] for step in window if step in skipped],
        "samples": samples,
        "tokens": sum(watch.step_tokens[step] for step in kept) if watch.step_tokens else None,
        "flops": launch.flops and launch.flops * by_samples,
        "bytes": launch.bytes and launch.bytes * by_samples,
        "input_seconds": launch.input_seconds and launch.input_seconds * by_steps,
    }
    return launch.model_copy(update=figures)


def step_count_change(reference: Measurement, candidate: Measurement) -> str | None:
    """Describe a job that is always longer or shorter than the other side's.

    A job that trains for a set time, or stops by chance, differs from launch to launch as well.
    """
    sides = reference.watches, candidate.watches
    if not all(sides) or any(watch.error for side in sides for watch in side):
        return None
    shorter, longer = sorted(sides, key=lambda side: side[0].steps)
    if any(watch.ending_seconds is None for watch in shorter):
        return None
    if min(watch.steps for watch in longer) <= _LIKE_STEP_COUNTS * shorter[0].steps:
        return None
    if any(len({x.steps for x in side if x.ending_seconds is not None}) > 1 for side in sides):
        return None
    before, now = (
        f"{'more than ' * (side[0].ending_seconds is None)}{side[0].steps:,}" for side in sides
    )
    return f"the job's steps {before} -> {now}"


def failures(reference: Measurement, candidate: Measurement) -> Review:
    """What follows from jobs that failed after they had taken enough steps to be compared."""
    old, new = reference.watches, candidate.watches
    ours, theirs = ([watch for watch in side if watch.error] for side in (new, old))
    if not ours:
        texts = [f"the other side failed after step {x.steps:,}: {x.error}" for x in theirs[:1]]
        return Review(warnings=texts)
    text, cause = f"the job failed after step {ours[0].steps:,}", ours[0].error
    if not old:
        return Review([f"{text}: {cause}"])
    is_new = _gets_past(min(old, key=lambda watch: watch.steps), ours[0])
    if is_new and len(ours) >= CONFIRMING_LAUNCHES:
        return Review([f"{text}, and the other side did not: {cause}"])
    return Review(
        warnings=[f"{text}, so the rest was not watched: {cause}"],
        unconfirmed=[CRASH] if is_new and new[-1].error else [],
    )


def _gets_past(other: Watch, failed: Watch) -> bool:
    further = other.step_seconds[len(failed.step_seconds) :]
    if other.error or not (further or other.ending_seconds is not None):
        return False
    longest = max([*further, other.ending_seconds or 0])
    return failed.stalled_seconds is None or longest < failed.stalled_seconds / 2


def steps_that_confirm(
    reference: Measurement, candidate: Measurement, judgement: Judgement
) -> int | None:
    """How far a second pair must go to see the first one's slow part, if not to the end."""
    timeline = Timeline.of(reference, candidate)
    names = {name for name in judgement.unconfirmed if not _is_another_rate(name)}
    if timeline is None or not names <= {THROUGHPUT, JOB_SECONDS, FIRST_STEP}:
        return None
    # A second pair that stops early adds nothing to the interval, so the first must be enough.
    if not any(judgement.metrics[name].is_sure for name in names):
        return None
    start_up = timeline.start_up[1] - timeline.start_up[0]
    added = np.cumsum([start_up, *(timeline.new - timeline.old)])
    total = added[-1] + timeline.ending[1] - timeline.ending[0]
    if names == {FIRST_STEP}:
        total = start_up
    reached = np.flatnonzero(added >= total / 2)
    if total <= 0 or not len(reached):
        return None
    steps = max(int(reached[0]), len(timeline.old) // 3 if THROUGHPUT in names else 0)
    return steps if steps <= _LONGEST_CONFIRMATION * len(timeline.old) else None


def _is_another_rate(name: str) -> bool:
    return name != THROUGHPUT and name in METRICS.all and METRICS[name].kind == "rate"


def is_confirmed(name: str, reference: Measurement, candidate: Measurement) -> bool:
    """Whether a pair that stopped early lost half of what the first had lost by then."""
    if not (reference.confirmations and candidate.confirmations):
        return False
    old, new = aligned(
        *(
            side.model_copy(update={"launches": [side.launches[0], side.confirmations[0]]})
            for side in (reference, candidate)
        )
    )

    def seconds(launch: Launch) -> float:
        if name in (JOB_SECONDS, FIRST_STEP) and launch.watch:
            return launch.watch.seconds if name == JOB_SECONDS else launch.watch.start_up_seconds
        return 1 / launch.samples_per_second

    first, second = (
        math.log(seconds(ours) / seconds(theirs))
        for theirs, ours in zip(old.launches, new.launches, strict=True)
    )
    return second >= first / 2 > 0
