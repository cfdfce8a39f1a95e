"""When a watched job lost its time: at the start, once, now and then, or in every step."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from pytest_hwbench.records.measurement import Measurement

# A pause is a step that takes this many times as long as its neighbours, and this much longer.
_PAUSE_FACTOR, _PAUSE_SECONDS = 5, 0.1
_NEIGHBOURS = 25
_ONE_OFFS = 2
_SHOWN_SHARE = 0.1
_PIECES = 10
_PROFILED_STEPS = 200
# A part of the job that grew by less than this share of itself may only have been unlucky.
_LEAST_GROWTH = 0.1
_LEAST_GROWTH_OF_STEPS = 0.03


@dataclass(frozen=True)
class Timeline:
    """Two jobs over the steps that both took. Each figure is the mean of its side's launches."""

    start_up: tuple[float, float]
    ending: tuple[float, float]
    further_steps: tuple[float, float]
    """The time of the steps that only some of the launches took, if whole jobs are compared."""
    old: NDArray[np.float64]
    new: NDArray[np.float64]
    pauses: NDArray[np.intp]
    """The steps that are a pause in every launch of either side."""
    first_steps: int

    @classmethod
    def of(cls, reference: Measurement, candidate: Measurement) -> "Timeline | None":
        sides = reference.watches, candidate.watches
        if not all(sides):
            return None
        count = min(len(watch.step_seconds) for side in sides for watch in side)
        old, new = (np.array([watch.step_seconds[:count] for watch in side]) for side in sides)
        start_up = [fmean(watch.start_up_seconds for watch in side) for side in sides]
        ending = [fmean(watch.compared_ending_seconds for watch in side) for side in sides]
        further = [fmean(sum(x.compared_step_seconds[count:]) for x in side) for side in sides]
        return cls(
            start_up=(start_up[0], start_up[1]),
            ending=(ending[0], ending[1]),
            further_steps=(further[0], further[1]),
            old=old.mean(axis=0),
            new=new.mean(axis=0),
            pauses=np.flatnonzero(_pauses(old.min(axis=0)) | _pauses(new.min(axis=0))),
            first_steps=sides[1][0].first_steps,
        )

    @property
    def one_offs(self) -> list[int]:
        """The pauses that don't recur, such as a recompilation, or a stall of the machine."""
        for steps in (self.pauses, self.changed_pauses):
            if len(steps) <= _ONE_OFFS:
                return [int(step) for step in steps]
        return []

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

    def has_slower_start_up(self, gained: float) -> bool:
        return _growth(*self.start_up, _LEAST_GROWTH) >= _SHOWN_SHARE * gained > 0

    def describe(self, gained: float) -> Iterator[str]:
        """The parts of the job that grew, as measured, the largest first.

        Those under a tenth of the seconds `gained` are left out.
        """
        paused = [float(side[self.pauses].sum()) for side in (self.old, self.new)]
        steady = float(self.old.sum()) - paused[0]
        slower = steady + float(self.added_per_step.sum())
        parts = {
            "in the start-up": _growth(*self.start_up, _LEAST_GROWTH),
            self._of_pauses(): _growth(paused[0], paused[1], _LEAST_GROWTH),
            self._of_steps(): _growth(steady, slower, _LEAST_GROWTH_OF_STEPS),
            "in steps that the other side did not take": _growth(*self.further_steps, 0),
            "after the last step": _growth(*self.ending, _LEAST_GROWTH),
        }
        for text, seconds in sorted(parts.items(), key=lambda part: -part[1]):
            if seconds >= _SHOWN_SHARE * gained > 0:
                yield f"{seconds:+.3g} s {text}"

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


def _growth(before: float, after: float, least: float) -> float:
    return after - before if after > (1 + least) * before else 0


def follows_clock(step_seconds: Sequence[float], wall_ends: Sequence[float]) -> bool:
    """Whether some work comes at set times, as a save every few seconds does.

    Its steps are evenly spaced by the wall clock, and not by their numbers.
    """
    seconds = np.array(step_seconds)
    if len(seconds) < _NEIGHBOURS:
        return False
    usual = _usual(seconds)
    excess = np.where(seconds > np.maximum(1.5 * usual, usual + 0.02), seconds - usual, 0)
    # The machine's own hiccups are smaller than the work, or else they hide it anyway.
    steps = np.flatnonzero(excess > np.sort(excess)[-4] / 2)
    if len(steps) < 4 or excess[steps].sum() < 0.02 * seconds.sum():
        return False
    period = Counter(np.diff(steps).tolist()).most_common(1)[0][0]
    if max(Counter((steps % period).tolist()).values()) >= 0.75 * len(steps):
        return False
    gaps = np.diff(np.array(wall_ends)[steps])
    is_even = np.mean(np.abs(gaps / np.median(gaps) - 1) < 0.15) >= 0.8
    return bool(is_even and steps[-1] - steps[0] > len(seconds) / 2)


def _usual(seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    """The median of each step's neighbours."""
    padded = np.pad(seconds, _NEIGHBOURS // 2, mode="reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, _NEIGHBOURS)
    return np.asarray(np.median(windows, axis=1))


def _pauses(seconds: NDArray[np.float64]) -> NDArray[np.bool_]:
    if not len(seconds):
        return np.zeros(0, bool)
    usual = _usual(seconds)
    return np.asarray(seconds > np.maximum(_PAUSE_FACTOR * usual, usual + _PAUSE_SECONDS))


def milliseconds(seconds: float) -> str:
    value = seconds * 1000
    return f"{value:+,.1f} ms" if abs(value) >= 1 else f"{value:+.2g} ms"
