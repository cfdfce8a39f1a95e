"""Which nights added up to a regression against a baseline, though none may have failed alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.optimize import isotonic_regression

from pytest_hwbench.history.outline import NightlyResult

_LEAST_SHARE = 0.1
"""Of the threshold. A night that added less is not listed."""
_LEAST_MARGIN = 0.002


@dataclass(frozen=True)
class Contribution:
    """What one night's commits took from throughput."""

    night: NightlyResult
    since: str | None
    """The commit before them."""
    change: float


def contributions(nights: Sequence[NightlyResult]) -> list[Contribution]:
    """It is empty unless the last night regressed. The changes add up to about that night's."""
    last = nights[-1].gated
    if last is None or not last.has_regressed:
        return []
    same = [(x, x.gated) for x in nights if x.gated and x.gated.baseline_at == last.baseline_at]
    commits = [last.baseline_commit, *(night.commit for night, _ in same)]
    before = {id(night): commit for (night, _), commit in zip(same, commits, strict=False)}
    # A slowdown that a later night no longer has was undone, and is no part of today's.
    same = [
        (night, gated)
        for index, (night, gated) in enumerate(same)
        if all(x.change - x.margin <= gated.change + gated.margin for _, x in same[index:])
    ]
    # A night that ran the baseline's commit has a narrow interval, and counts for more.
    weights = [max(gated.margin, _LEAST_MARGIN) ** -2 for _, gated in same]
    changes = [math.log1p(gated.change) for _, gated in same]
    levels = isotonic_regression(changes, weights=weights, increasing=False).x
    found: list[Contribution] = []
    level = 0.0
    for (night, _), fitted in zip(same, levels, strict=True):
        if level - fitted >= _LEAST_SHARE * night.threshold or (night is nights[-1] and not found):
            found.append(Contribution(night, before[id(night)], math.expm1(fitted - level)))
            level = fitted
    return found
