"""When a watched job lost its time: at the start, once, now and then, or in every step."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pytest_hwbench.records.measurement import Launch, Measurement, aligned

# A pause is a step that takes this many times as long as its neighbours, and this much longer.
_PAUSE_FACTOR, _PAUSE_SECONDS = 5, 0.1
_NEIGHBOURS = 25
_ONE_OFFS = 2
_SHOWN_SHARE = 0.1
_PIECES = 10
_PROFILED_STEPS = 200


@dataclass(frozen=True)
class Timeline:
    """Two jobs over the same steps. Each figure is the quickest of its side's watches."""

    start_up: tuple[float, float]
    ending: tuple[float, float]
    old: NDArray[np.float64]
    new: NDArray[np.float64]
    first_steps: int

    @classmethod
    def of(cls, reference: Measurement, candidate: Measurement) -> "Timeline | None":
        if not (reference.watches and candidate.watches):
            return None
        sides = aligned(reference, candidate)
        start_up = [min(x.seconds_to_first_step for x in side) for side in sides]
        ending = [min(x.ending_seconds or 0 for x in side) for side in sides]
        old, new = (np.min([x.step_seconds for x in side], axis=0) for side in sides)
        first_steps = sides[1][0].first_steps
        return cls((start_up[0], start_up[1]), (ending[0], ending[1]), old, new, first_steps)

    @property
    def pauses(self) -> NDArray[np.intp]:
        """The steps that are a pause on either side."""
        return np.flatnonzero(_pauses(self.old) | _pauses(self.new))

    @property
    def changed_pauses(self) -> NDArray[np.intp]:
        """Those in which one side took at least half as long again as the other."""
        old, new = self.old[self.pauses], self.new[self.pauses]
        return self.pauses[np.maximum(old, new) > 1.5 * np.minimum(old, new)]

    @property
    def added_per_step(self) -> NDArray[np.float64]:
        """With nothing for the pauses."""
        added = self.new - self.old
        added[self.pauses] = 0
        return added

    def slow_step(self) -> int | None:
        """A step from which there is time to profile the slowdown, if that comes or grows late."""
        pieces = self._pieces()
        if pieces is None or pieces[:2].mean() > pieces[-3:].mean() / 2:
            return None
        slow = int(np.argmax(pieces > pieces[-3:].mean() / 2))
        return max(len(self.old) * slow // _PIECES, len(self.old) - _PROFILED_STEPS)

    def _pieces(self) -> NDArray[np.float64] | None:
        """The time added per step, in each tenth of the job, if any is added at its end."""
        if len(self.old) < 3 * _PIECES:
            return None
        pieces = np.array([x.mean() for x in np.array_split(self.added_per_step, _PIECES)])
        return pieces if pieces[-3:].mean() > 0.02 * np.median(self.old) else None

    def describe(self, gained: float) -> Iterator[str]:
        """The parts of the seconds `gained`, the largest first. They add up to no more than it."""
        added = self.new - self.old
        parts = {
            "in the start-up": self.start_up[1] - self.start_up[0],
            self._of_pauses(): float(added[self.pauses].sum()),
            self._of_steps(): float(self.added_per_step.sum()),
            "after the last step": self.ending[1] - self.ending[0],
        }
        scale = gained / (sum(x for x in parts.values() if x > 0) or 1)
        for text, seconds in sorted(parts.items(), key=lambda part: -part[1]):
            if seconds * scale >= _SHOWN_SHARE * gained > 0:
                yield f"{seconds * scale:+.3g} s {text}"

    def _of_pauses(self) -> str:
        longer = [int(x) for x in self.changed_pauses if self.new[x] > self.old[x]] or self.pauses
        steps = [step + self.first_steps + 1 for step in longer]
        if len(steps) <= _ONE_OFFS:
            times = "once" if len(steps) == 1 else "twice"
            return f"{times}, at step {' and '.join(f'{step:,}' for step in steps)}"
        every = round(float(np.median(np.diff(steps))))
        return f"in {len(steps):,} pauses between steps, about one every {every:,} steps"

    def _of_steps(self) -> str:
        pieces, count = self._pieces(), len(self.old)
        if pieces is None or self.slow_step() is None:
            return f"over all steps, {milliseconds(self.added_per_step.sum() / (count or 1))} each"
        ramp = np.arange(_PIECES) + 0.5
        stairs = [(ramp > start).astype(float) for start in range(1, _PIECES)]
        errors = [np.linalg.lstsq(x[:, None], pieces)[1][0] for x in [ramp, *stairs]]
        if not (start := int(np.argmin(errors))):
            return (
                f"in steps that grow slower, by {milliseconds(max(pieces[0], 0))} each at first "
                f"and {milliseconds(pieces[-1])} at the end"
            )
        step = count * start // _PIECES + self.first_steps
        return f"from about step {step:,} on, {milliseconds(pieces[start:].mean())} each"


def without_one_offs(
    reference: Measurement, candidate: Measurement
) -> tuple[Measurement, Measurement, list[int]]:
    """Both sides less the timed steps that the watch shows to be one-offs, and those steps."""
    timeline = Timeline.of(reference, candidate)
    launches = [*reference.launches, *candidate.launches]
    timed = max(len(x.warmup_seconds) + len(x.step_seconds) for x in launches)
    if (
        timeline is None
        or len(timeline.old) < 2 * timed
        or any(x.skipped_seconds for x in launches)
    ):
        return reference, candidate, []
    steps = [int(step) for step in timeline.changed_pauses]
    if not steps or len(steps) > _ONE_OFFS or steps[0] + 1 >= timed:
        return reference, candidate, []
    old, new = (
        side.model_copy(update={"launches": [_without(x, steps) for x in side.launches]})
        for side in (reference, candidate)
    )
    return old, new, [step + timeline.first_steps + 1 for step in steps if step + 1 < timed]


def _without(launch: Launch, steps: list[int]) -> Launch:
    """A launch's first step belongs to a watch's start-up, so the two count one apart."""
    numbered = enumerate(launch.step_seconds, len(launch.warmup_seconds) - 1)
    kept = [seconds for step, seconds in numbered if step not in steps] or launch.step_seconds
    share = len(kept) / len(launch.step_seconds)
    totals = {name: getattr(launch, name) for name in ("samples", "tokens", "flops", "bytes")}
    scaled = {name: total and total * share for name, total in totals.items()}
    return launch.model_copy(update={"step_seconds": kept, **scaled})


def _pauses(seconds: NDArray[np.float64]) -> NDArray[np.bool_]:
    if not len(seconds):
        return np.zeros(0, bool)
    padded = np.pad(seconds, _NEIGHBOURS // 2, mode="reflect")
    usual = np.median(np.lib.stride_tricks.sliding_window_view(padded, _NEIGHBOURS), axis=1)
    return np.asarray(seconds > np.maximum(_PAUSE_FACTOR * usual, usual + _PAUSE_SECONDS))


def milliseconds(seconds: float) -> str:
    value = seconds * 1000
    return f"{value:+,.1f} ms" if abs(value) >= 1 else f"{value:+.2g} ms"
