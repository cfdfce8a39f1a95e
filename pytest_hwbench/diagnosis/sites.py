"""Naming the operators, modules and lines in which counted work grew."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from pytest_hwbench.diagnosis.lines import identity
from pytest_hwbench.records.judgement import Culprit
from pytest_hwbench.records.profile import Counts, Line, Site
from pytest_hwbench.registry.metrics import (
    COLLECTIVE_BYTES,
    METRICS,
    PAGEABLE_BYTES,
    WEIGHTED_FLOPS,
)
from pytest_hwbench.units import quantity

_LEAST_SHARE = 0.15
_SHOWN_PLACES = 3
_SHOWN_OPERATORS = 3

Place = tuple[Line | None, str]
"""A line, and the pattern of a module's name."""


def worded(name: str, before: float, now: float) -> str:
    """For example `memory traffic 120 -> 150 MiB (+25.0%)`."""
    metric = METRICS[name]
    change = f" ({now / before - 1:+.1%})" if before else ""
    return f"{metric.label} {quantity(metric.unit, before, now)}{change}"


def explain(old: Counts, new: Counts, grown: Sequence[str]) -> tuple[list[Culprit], list[str]]:
    """The lines that account for the growth of some metrics, and what no line accounts for."""
    added: defaultdict[Place, Counter[str]] = defaultdict(Counter)
    shares: defaultdict[Place, defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))
    for name in grown:
        growth = dict(_growth(old.sites, new.sites, name))
        for index, amount in growth.items():
            place = new.sites[index].source, _pattern(new.sites[index])
            added[place][name] += amount  # type: ignore[assignment]
            shares[place][index] += amount / sum(growth.values())
    weights = {place: sum(each.values()) for place, each in shares.items()}
    ranked = sorted(weights, key=lambda place: -weights[place])[:_SHOWN_PLACES]
    culprits, causes = [], []
    for place in (x for x in ranked if x == ranked[0] or weights[x] >= _LEAST_SHARE):
        found = [new.sites[i] for i in sorted(shares[place], key=lambda i: -shares[place][i])]
        found.sort(key=lambda site: COLLECTIVE_BYTES not in site.counts)
        text = _describe(found, added[place], old, new)
        if source := place[0]:
            culprits.append(Culprit(source=source, cost=text))
        else:
            causes.append(text)
    return culprits, causes


def _growth(old: list[Site], new: list[Site], name: str) -> Iterator[tuple[int, float]]:
    """Each site's part in a metric's growth. Work that only moved, or was reworded, has none."""

    def net(key: Callable[[Site], Hashable]) -> Callable[[Site], float]:
        totals: defaultdict[Hashable, float] = defaultdict(float)
        for sign, side in ((-1, old), (1, new)):
            for site in side:
                totals[key(site)] += sign * site.counts.get(name, 0)
        return lambda site: totals[key(site)]

    by_operator = net(lambda x: x.operator)
    by_module = net(lambda x: (x.operator, x.backward, _pattern(x)))
    by_line = net(lambda x: (x.operator, x.backward, _pattern(x), x.source and identity(x.source)))
    for index, site in enumerate(new):
        amount = min(site.counts.get(name, 0), by_operator(site), by_module(site), by_line(site))
        if amount > 1e-6:
            yield index, amount


def _describe(found: list[Site], added: Counter[str], old: Counts, new: Counts) -> str:
    operators = list(dict.fromkeys(site.operator for site in found))
    more = f" and {len(operators) - _SHOWN_OPERATORS} more" * (len(operators) > _SHOWN_OPERATORS)
    amounts = ", ".join(
        f"{METRICS[name].label} +{quantity(METRICS[name].unit, x)}" for name, x in added.items()
    )
    first = found[0]
    text = (
        f"{', '.join(operators[:_SHOWN_OPERATORS])}{more}"
        + (f" in {first.module}" if first.module else "")
        + ", in the backward pass" * all(site.backward for site in found)
        + f": {amounts} per step"
    )
    before, now = (_calls(side, first.operator) for side in (old, new))
    if COLLECTIVE_BYTES in added and now > before > 0:
        text += f"; {before:g} -> {now:g} calls"
        text += ", as when no_sync is lost" * ("allreduce" in first.operator and first.backward)
    if PAGEABLE_BYTES in added:
        text += "; what it copies is not pinned (see pin_memory)"
    here = [x for x in old.sites if _pattern(x) == _pattern(first) and not x.backward]
    earlier = dict.fromkeys(x.precision for x in here if x.precision)
    if WEIGHTED_FLOPS in added and first.precision and earlier and first.precision not in earlier:
        text += f"; it now runs in {first.precision}, and ran in {' and '.join(earlier)}"
    gone = [x.operator for x in here if "attention" in x.operator and not _calls(new, x.operator)]
    if gone and not any("attention" in name for name in operators):
        text += f"; attention fell from {gone[0]} to the math kernel"
    return text


def _calls(counts: Counts, operator: str) -> float:
    return round(sum(site.calls for site in counts.sites if site.operator == operator), 6)


def _pattern(site: Site) -> str:
    return re.sub(r"\b\d+\b", "*", site.module)
