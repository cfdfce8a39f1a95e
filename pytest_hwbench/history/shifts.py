"""Where a series of log throughputs changed level: all at once, or little by little."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Values = NDArray[np.float64]

MIN_RUN = 3
"""Nights that a new level must last."""
WINDOW = 30
"""Nights on each side of a step that say how large it is."""
BLOCK = 14
"""Nights that say where a drifting level stands."""

_FALSE_STEP_RATE = 5e-4
_LEAST_NOISE = 0.002
_OUTLIER_DEVIATIONS = 3
_JUMP_DEVIATIONS = 3
_CREEP_DEVIATIONS = 4.5
_KNOTS = 25


@dataclass(frozen=True)
class Signal:
    """A series of log speeds, one per night, with its noise."""

    values: Values
    noise: float
    """A night's standard deviation, widened if neighbouring nights err together."""

    @classmethod
    def of(cls, values: Values) -> "Signal":
        """Replace single bad nights by their neighbours' median, which keeps a step sharp."""
        noise = _spread(values, lag=1)
        windows = np.lib.stride_tricks.sliding_window_view(values, 5)
        usual = np.pad(np.median(windows, axis=1), 2, mode="edge")
        values = np.where(abs(values - usual) > _OUTLIER_DEVIATIONS * noise, usual, values)
        if len(values) >= 2 * WINDOW:
            # The square root of an AR(1) process's long-run factor: all of it would hide real
            # steps, and none of it would report a machine's slow weeks.
            ratio = min(max(_spread(values, lag=5) / noise, 1), 1.6)
            noise *= ratio * (2 * ratio**2 - 1) ** 0.25
        return cls(values, noise)

    def steps(self, least: float) -> list[int]:
        """The first night of each new level that is at least `least` from the one before."""
        bounds = _partition(self.values, penalty=3 * self.noise**2 * math.log(len(self.values)))
        # That also cuts a slope into stairs. Drop the weakest cut until all that remain are steps.
        strengths: dict[tuple[int, ...], float] = {}
        while triples := list(zip(bounds, bounds[1:], bounds[2:], strict=False)):
            for triple in triples:
                if triple not in strengths:
                    strengths[triple] = self._strength(*triple, least)
            weakest = min(triples, key=strengths.__getitem__)
            if strengths[weakest] >= 1:
                break
            bounds.remove(weakest[1])
        return bounds[1:-1]

    def size(self, start: int, step: int, end: int) -> float:
        """A step's size, given where its neighbours are, and apart from any clear slope."""
        sides = before, after = self._sides(start, step, end)
        times = [np.arange(len(side)) - (len(side) - 1) / 2 for side in sides]
        weight = float(sum(time @ time for time in times))
        slope = float(np.concatenate(times) @ np.concatenate(sides)) / weight
        if abs(slope) < _JUMP_DEVIATIONS * self.noise / math.sqrt(weight):
            slope = 0.0
        return float(after.mean() - before.mean() - slope * (len(before) + len(after)) / 2)

    def without(self, steps: Sequence[tuple[int, float]]) -> "Signal":
        values = self.values.copy()
        for night, size in steps:
            values[night:] -= size
        return Signal(values, self.noise)

    def decline(self, least: float) -> "Decline | None":
        """Whether the last nights are surely `least` or more below the best stretch before."""
        count = len(self.values)
        width = min(BLOCK, count // 4)
        if width < MIN_RUN:
            return None
        nights = np.arange(count % width, count).reshape(-1, width)
        blocks = self.values[nights]
        levels = blocks.mean(axis=1)
        scatter = math.sqrt(blocks.var(axis=1, ddof=1).mean())
        error = max(self.noise, scatter) * math.sqrt(2 / width)
        if levels.max() - levels[-1] < _CREEP_DEVIATIONS * error:
            return None
        # The very best block is so partly by luck.
        best = nights[levels >= levels.max() - 2 * error]
        found = Decline(int(best[-1, 0]), best.ravel(), nights[-1])
        return found.with_ramp(self) if found.size_in(self) <= -least else None

    def _sides(self, start: int, step: int, end: int) -> tuple[Values, Values]:
        return (
            self.values[max(start, step - WINDOW) : step],
            self.values[step : min(end, step + WINDOW)],
        )

    def _strength(self, start: int, step: int, end: int, least: float) -> float:
        """From 1 up if a cut is large, beyond chance, and more of a jump than a slope."""
        before, after = self._sides(start, step, end)
        values = np.concatenate([before, after])
        size = float(after.mean() - before.mean())
        count = len(values)
        squares = before.var() * len(before) + after.var() * len(after)
        scatter = max(self.noise, math.sqrt(squares / (count - 2)))
        error = scatter * math.sqrt(1 / len(before) + 1 / len(after))
        needed = -float(stdtrit(count - 2, _FALSE_STEP_RATE / len(self.values)))

        # Fit a jump beside a slope, which may bend at the cut if both sides are long enough.
        time = np.arange(count) - len(before) + 0.5
        terms = [time > 0, np.ones(count), time]
        if min(len(before), len(after)) >= 5:
            terms.append(time * (time > 0))
        design = np.column_stack(terms)
        inverse = np.linalg.inv(design.T @ design)
        fit = inverse @ design.T @ values
        squares = np.sum((values - design @ fit) ** 2)
        scatter = max(self.noise, math.sqrt(squares / (count - len(terms))))
        jump = float(fit[0]) * math.copysign(1, size)
        large = min(abs(size), jump) / least
        beyond_chance = abs(size) / error / needed
        sudden = jump / (scatter * math.sqrt(inverse[0, 0])) / _JUMP_DEVIATIONS
        return min(large, beyond_chance, sudden)


@dataclass(frozen=True)
class Decline:
    """A gradual fall from a series' best nights to its last ones."""

    start: int
    best_nights: NDArray[np.int_]
    last_nights: NDArray[np.int_]
    ramp: Values | None = None
    """The fall's shape from the first of the best nights on: 0 before it, and 1 after."""

    def with_ramp(self, signal: Signal) -> "Decline":
        """Fit a level, a slope and a level. The blocks' means miss both ends of a long slope."""
        first, end = int(self.best_nights[0]), len(signal.values) - 1
        nights, values = np.arange(first, end + 1), signal.values[first:]
        knots = np.unique(np.linspace(first, end, _KNOTS).round().astype(int))
        spans = list(combinations(knots, 2))
        ramps = np.array([np.clip((nights - a) / (b - a), 0, 1) for a, b in spans])
        centred = ramps - ramps.mean(axis=1, keepdims=True)
        best = int(np.argmin(centred @ values / np.linalg.norm(centred, axis=1)))
        fitted = replace(self, start=int(spans[best][0]), ramp=ramps[best])
        return fitted if fitted.size_in(signal) < self.size_in(signal) else self

    def size_in(self, signal: Signal) -> float:
        if self.ramp is not None:
            return float(np.polyfit(self.ramp, signal.values[-len(self.ramp) :], 1)[0])
        return float(
            signal.values[self.last_nights].mean() - signal.values[self.best_nights].mean()
        )


def _spread(values: Values, lag: int) -> float:
    """A standard deviation from the median difference, which steps and outliers hardly move."""
    typical = float(np.median(abs(values[lag:] - values[:-lag])))
    return max(1.4826 * typical / math.sqrt(2), _LEAST_NOISE)


def _partition(values: Values, penalty: float) -> list[int]:
    """The bounds of the levels that leave the least squared error, with a penalty for each."""
    sums = np.concatenate([[0], np.cumsum(values - values.mean())])
    # For the nights before each place: their least cost, and where their last level starts.
    costs, starts = np.full(len(sums), np.inf), np.zeros(len(sums), int)
    costs[0] = 0
    for end in range(MIN_RUN, len(sums)):
        options = np.arange(end - MIN_RUN + 1)
        totals = costs[options] - (sums[end] - sums[options]) ** 2 / (end - options)
        starts[end], costs[end] = totals.argmin(), totals.min() + penalty
    bounds = [len(values)]
    while bounds[0]:
        bounds.insert(0, int(starts[bounds[0]]))
    return bounds
