"""Whether a device, host or link is slow: against its peers, its own past and the catalogue."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import median

import numpy as np
from scipy.special import bdtr, ndtri

from pytest_hwbench.health.records import (
    CheckResult,
    Health,
    Judged,
    Kind,
    Part,
    PastSpeeds,
    Sampled,
)
from pytest_hwbench.records.judgement import Change
from pytest_hwbench.records.measurement import Telemetry
from pytest_hwbench.units import quantity

FALSE_ALARM_RATE = 0.01
"""For a whole run, however many parts it has."""
THRESHOLDS: dict[Kind, float] = {"accelerator": 0.05, "core": 0.3, "host": 0.3, "link": 0.3}
_STORAGE = ("read_data", "write_checkpoint")
_LEAST_THRESHOLDS = {
    "copy_to_device": 0.3,
    "copy_to_host": 0.3,
    "launches": 0.6,
    **dict.fromkeys(_STORAGE, 0.6),
}
"""These move with whatever else the host is doing. Launches run at the speed of Python, which can
halve on a healthy core of a shared machine."""
_LEAST_SHARE_OF_PEAK = 1 / 3
_PEERS_FOR_A_SPREAD = 8
_CHECKS_PER_PART = 8


def rounds_needed(parts: int) -> int:
    """The samples with which a median has bounds at the run's error rate, and a few to spare."""
    return math.ceil(math.log2(2 * parts * _CHECKS_PER_PART / FALSE_ALARM_RATE)) + 3


@dataclass(frozen=True)
class _Level:
    """A median, with bounds that assume nothing of the noise's shape."""

    low: float
    value: float
    high: float
    bounded: bool

    @classmethod
    def of(cls, samples: Sequence[float], rate: float) -> "_Level":
        ordered, beyond = sorted(samples), _beyond_bounds(len(samples), rate)
        inner = max(beyond, 0)
        return cls(ordered[inner], median(ordered), ordered[-1 - inner], beyond >= 0)

    def against(self, low: float, value: float, high: float) -> Change:
        return Change(
            estimate=self.value / value - 1, low=self.low / high - 1, high=self.high / low - 1
        )

    def is_below(self, change: Change, threshold: float) -> bool:
        return self.bounded and change.estimate <= -threshold and change.high < -threshold / 2


@cache
def _beyond_bounds(count: int, rate: float) -> int:
    """How many samples may lie beyond each bound, by the sign test. With -1, there are too few."""
    return int(np.searchsorted(bdtr(np.arange(count), count, 0.5), rate, side="right")) - 1


class _Peers:
    """The levels of like parts in one check."""

    def __init__(self, levels: list[_Level], rate: float) -> None:
        self._sorted = [
            sorted(getattr(x, name) for x in levels) for name in ("low", "value", "high")
        ]
        self.count = len(levels) - 1
        logs = np.log(self._sorted[1])
        # The median absolute deviation, scaled to a normal distribution's standard one.
        deviation = 1.4826 * np.median(abs(logs - np.median(logs)))
        enough = len(levels) >= _PEERS_FOR_A_SPREAD
        self.usual_spread = -math.expm1(ndtri(rate) * deviation) if enough else 0.0
        """Healthy parts differ too. In a large fleet, the slowest is this far below the middle."""

    def without(self, own: _Level) -> list[float]:
        """The others' middle level. Of two in the middle, it is the faster."""
        middle = self.count // 2
        level = []
        for ordered, value in zip(self._sorted, (own.low, own.value, own.high), strict=True):
            # Leaving out one of the lower half moves the middle up by a place.
            index = middle + 1 if value <= ordered[middle] else middle
            level.append(ordered[index])
        return level


def judge_parts(
    parts: Sequence[Sampled], past: PastSpeeds, threshold: float | None = None
) -> list[Judged]:
    """`threshold` replaces the devices' own."""
    # Every check of every part has two bounds, and they all share the run's error rate.
    check_count = sum(len(part.samples) for part in parts)
    rate = FALSE_ALARM_RATE / 2 / max(1, check_count)
    levels = [{k: _Level.of(v, rate) for k, v in part.samples.items() if v} for part in parts]
    alike: defaultdict[tuple[str, str], list[_Level]] = defaultdict(list)
    for part, found in zip(parts, levels, strict=True):
        for name, level in found.items():
            alike[part.model, name].append(level)
    peers = {key: _Peers(group, rate) for key, group in alike.items()}
    judged = []
    for part, found in zip(parts, levels, strict=True):
        checks, evidence = {}, []
        for name, level in found.items():
            earlier = past.get(part.key, {}).get(name, ())
            limit = _threshold(part, name, threshold)
            checks[name], more = _check(part, name, level, peers[part.model, name], earlier, limit)
            evidence += more
        fields = {name: getattr(part, name) for name in Part.model_fields}
        if evidence and part.telemetry:
            evidence += _telemetry(part.telemetry)
        verdict: Health = "slow" if evidence else "healthy"
        judged.append(Judged(**fields, verdict=verdict, evidence=evidence, checks=checks))
    return judged


def _threshold(part: Sampled, name: str, given: float | None) -> float | None:
    """None for a check that is only shown."""
    if part.kind == "host" and name not in _STORAGE and not name.endswith("_long"):
        return None  # A short message's time is mostly the host's.
    own = given if given and part.is_device else THRESHOLDS[part.kind]
    return max(own, _LEAST_THRESHOLDS.get(name, 0))


def _check(
    part: Sampled,
    name: str,
    level: _Level,
    peers: _Peers,
    past: Sequence[float],
    threshold: float | None,
) -> tuple[CheckResult, list[str]]:
    unit = part.units[name]
    peak = part.peaks.get(name)
    against_peers = against_past = None
    said = []
    if peers.count:
        against_peers = level.against(*peers.without(level))
        if threshold and level.is_below(against_peers, max(threshold, peers.usual_spread)):
            whom = "its one peer" if peers.count == 1 else f"the median of {peers.count:,} peers"
            said.append(f"{_slower(against_peers)} than {whom}")
    if past:
        against_past = level.against(min(past), median(past), max(past))
        # Another day has other neighbours and other air, so it takes twice the change in time.
        if threshold and level.is_below(against_past, 1 - (1 - threshold) ** 2):
            said.append(f"{_slower(against_past)} than its own past")
    if peak and level.bounded and level.high < _LEAST_SHARE_OF_PEAK * peak:
        said.append(f"only {level.value / peak:.0%} of the catalogue's peak")
    result = CheckResult(
        unit=unit,
        value=level.value,
        low=level.low,
        high=level.high,
        against_peers=against_peers,
        against_past=against_past,
        share_of_peak=peak and level.value / peak,
        slow=bool(said),
    )
    if not said:
        return result, []
    return result, [f"{name}: {quantity(unit, level.value)}, {', and '.join(said)}"]


def _slower(change: Change) -> str:
    return f"{-change.estimate:.1%} slower ({-change.high:.1%} to {-change.low:.1%})"


def _telemetry(seen: Telemetry) -> list[str]:
    """One line on what may explain a slow device, if anything is known."""
    facts = []
    if seen.lowest_clock_mhz:
        facts.append(f"its lowest clock was {seen.lowest_clock_mhz:,.0f} MHz")
    if seen.highest_celsius:
        facts.append(f"it reached {seen.highest_celsius:.0f} C")
    if seen.throttle_reasons:
        facts.append(f"it was held back by {' and '.join(seen.throttle_reasons)}")
    if seen.ecc_errors:
        facts.append(f"{seen.ecc_errors} ECC errors")
    if seen.other_processes:
        facts.append("another process was on it")
    return [", ".join(facts)] if facts else []
