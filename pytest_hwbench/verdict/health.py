"""Whether a device, host or link is slow: against its peers, its own past and the catalogue."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import median

import numpy as np
from scipy.special import bdtr, ndtri

from pytest_hwbench.records.health import CheckResult, Health, Judged, Kind, Sampled
from pytest_hwbench.records.judgement import Change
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

PastSpeeds = Mapping[str, Mapping[str, Sequence[float]]]
"""By a part's key, then by check."""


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
        deviation = 1.4826 * np.median(abs(logs - np.median(logs)))
        enough = len(levels) >= _PEERS_FOR_A_SPREAD
        self.usual_spread = -math.expm1(ndtri(rate) * deviation) if enough else 0.0
        """Healthy parts differ too. In a large fleet, the slowest is this far below the middle."""

    def without(self, own: _Level) -> list[float]:
        """The others' middle level. Of two in the middle, it is the faster."""
        middle = self.count // 2
        return [
            each[middle + (value <= each[middle])]
            for each, value in zip(self._sorted, (own.low, own.value, own.high), strict=True)
        ]


def judge_parts(
    parts: Sequence[Sampled], past: PastSpeeds, threshold: float | None = None
) -> list[Judged]:
    """`threshold` replaces the devices' own."""
    rate = FALSE_ALARM_RATE / 2 / max(1, sum(len(part.samples) for part in parts))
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
        fields = {name: getattr(part, name) for name in Judged.model_fields.keys() & dict(part)}
        evidence += _telemetry(part) if evidence else ()
        verdict: Health = "slow" if evidence else "healthy"
        judged.append(Judged(**fields, verdict=verdict, evidence=evidence, checks=checks))
    return judged


def is_judged(part: Sampled | Judged, check: str) -> bool:
    """Short messages are only shown, since their time is mostly the host's."""
    return part.kind != "host" or check in _STORAGE or check.endswith("_long")


def _threshold(part: Sampled, name: str, given: float | None) -> float | None:
    if not is_judged(part, name):
        return None
    own = given if given and part.kind in ("core", "accelerator") else THRESHOLDS[part.kind]
    return max(own, _LEAST_THRESHOLDS.get(name, 0))


def _check(
    part: Sampled,
    name: str,
    level: _Level,
    peers: _Peers,
    past: Sequence[float],
    threshold: float | None,
) -> tuple[CheckResult, list[str]]:
    unit, peak, said = part.units[name], part.peaks.get(name), []
    against_peers = level.against(*peers.without(level)) if peers.count else None
    against_past = level.against(min(past), median(past), max(past)) if past else None
    if (
        threshold
        and against_peers
        and level.is_below(against_peers, max(threshold, peers.usual_spread))
    ):
        whom = "its one peer" if peers.count == 1 else f"the median of {peers.count:,} peers"
        said.append(f"{_slower(against_peers)} than {whom}")
    # Another day has other neighbours and other air, so it takes twice the change in time.
    if threshold and against_past and level.is_below(against_past, 1 - (1 - threshold) ** 2):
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
    return result, [f"{name}: {quantity(unit, level.value)}, {', and '.join(said)}"] * bool(said)


def _slower(change: Change) -> str:
    return f"{-change.estimate:.1%} slower ({-change.high:.1%} to {-change.low:.1%})"


def _telemetry(part: Sampled) -> Iterator[str]:
    if seen := part.telemetry:
        facts = {
            f"its lowest clock was {seen.lowest_clock_mhz or 0:,.0f} MHz": seen.lowest_clock_mhz,
            f"it reached {seen.highest_celsius or 0:.0f} C": seen.highest_celsius,
            f"it was held back by {' and '.join(seen.throttle_reasons)}": seen.throttle_reasons,
            f"{seen.ecc_errors} ECC errors": seen.ecc_errors,
            "another process was on it": seen.other_processes,
        }
        yield from filter(None, [", ".join(text for text, known in facts.items() if known)])
