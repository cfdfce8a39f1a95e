"""Which cases run, and in what order: those of this shard that this machine can run."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeVar

import pytest

from pytest_hwbench.errors import HwbenchError, nearest
from pytest_hwbench.hardware.machine import AbsentHardware
from pytest_hwbench.options import Options
from pytest_hwbench.plugin.matrix import parameters_of
from pytest_hwbench.registry.devices import DEVICES
from pytest_hwbench.session.parameters import CaseParameters

if TYPE_CHECKING:
    from pytest_hwbench.engine.hosts import Hosts

T = TypeVar("T")

_WEEK = 7
_MARK_ARGUMENTS = r"""\(\s*\w+\s*=(?:'[^']*'|"[^"]*"|[^)'"])*\)"""


@dataclass
class Selection:
    """What this machine can't run, or need not."""

    absent: dict[pytest.Item, str] = field(default_factory=dict)
    """Why each case can't run here."""
    redundant: list[pytest.Item] = field(default_factory=list)
    summary: str | None = None
    errors: list[str] = field(default_factory=list)


def select(
    items: list[pytest.Item], config: pytest.Config, options: Options, hosts: "Hosts"
) -> Selection:
    found = Selection()
    matrix = {item: parameters for item in items if (parameters := parameters_of(item))}
    marks = wanted_marks(config.getoption("markexpr"))
    names = {argument.partition("::")[2] for argument in config.args if "[" in argument}
    named = {item for item in matrix if item.nodeid.partition("::")[2] in names}
    twins = defaultdict(list)
    for item, parameters in matrix.items():
        case = parameters.case(options)
        asked = options.oversubscribe or item in named or f"ws{parameters.world_size}" in marks
        try:
            allocation = hosts.host_for(case).allocate(case, oversubscribe=asked)
        except AbsentHardware as error:
            found.absent[item] = str(error)
        except HwbenchError as error:
            return Selection(errors=[str(error)])
        else:
            anywhere = replace(parameters, device=case.backend).id
            twins[allocation.device, item.nodeid.replace(parameters.id, anywhere)].append(item)
    # A `cuda` or `neuron` case stands in for devices that a benchmark doesn't name.
    found.redundant = [
        item
        for same in twins.values()
        for item in same
        if len(same) > 1 and DEVICES[matrix[item].device].is_generic
    ]

    for device in sorted(marks & DEVICES.all.keys()):
        marked = [item for item in matrix if item.get_closest_marker(device)]
        try:
            if all(item in found.absent for item in marked):
                if not options.count:
                    hosts.machine.pool(device, 1)
                if marked:
                    raise AbsentHardware(found.absent[marked[0]])
        except AbsentHardware as error:
            found.errors.append(f"-m asks for {device}, and no such case can run here: {error}")
    found.errors += [
        f"{item.nodeid} was asked for, and can't run here: {reason}"
        for item, reason in found.absent.items()
        if item in named
    ]
    if found.absent:
        counts = Counter(matrix[item].device for item in found.absent)
        devices = ", ".join(f"{count} {device}" for device, count in counts.items())
        reasons = "; ".join(dict.fromkeys(found.absent.values()))
        found.summary = f"deselected for absent hardware: {devices} ({reasons})"
    return found


def misspelt_marks(items: list[pytest.Item], config: pytest.Config) -> list[str]:
    """`-m v10` would select nothing, and `-m "cpu or v10"` would pass without the V100."""
    known = {re.split(r"[:(]", line)[0].strip() for line in config.getini("markers")}
    known.update(mark.name for item in items for mark in item.iter_markers())
    errors = []
    for name in sorted(wanted_marks(config.getoption("markexpr")) - known):
        meant = nearest(name, sorted(known), 0.6)
        hint = f"did you mean {meant}?" if meant else "if it is right, register it under `markers`"
        errors.append(f"-m names {name}, which no test has; {hint}")
    return errors


def outside_shard(items: list[pytest.Item], index: int, count: int) -> list[pytest.Item]:
    """Cases are dealt out kind by kind, whatever hardware a shard's machine turns out to have."""
    matrix: dict[pytest.Item, CaseParameters] = {
        item: parameters for item in items if (parameters := parameters_of(item))
    }
    dealt = sorted(matrix, key=lambda x: (matrix[x].device, matrix[x].world_size, x.nodeid))
    return [item for position, item in enumerate(dealt) if position % count != index - 1]


def headline_first(items: list[pytest.Item], day: int = 0) -> None:
    """Order the headline cases, the other cases, and then other tests. Cases rotate by the day."""
    headline = [x for x in items if parameters_of(x) and x.get_closest_marker("headline")]
    others = [x for x in items if parameters_of(x) and not x.get_closest_marker("headline")]
    items[:] = [
        *rotated(headline, day),
        *rotated(others, day),
        *(x for x in items if not parameters_of(x)),
    ]


def rotated(cases: list[T], day: int) -> list[T]:
    """Start a seventh of the way further on each day, so that a week reaches every case.

    A week goes once round and one case more, so even the smallest budget reaches all in the end.
    """
    start = day * max(len(cases) + 1, _WEEK) // _WEEK % max(len(cases), 1)
    return cases[start:] + cases[:start]


def wanted_marks(expression: str) -> set[str]:
    """The names in a `-m` expression that are not negated."""
    wanted = set()
    groups, negate = [False], False
    for token in re.findall(r"[()]|[\w:+.\[\]\\/-]+", re.sub(_MARK_ARGUMENTS, " ", expression)):
        if token == "not":
            negate = not negate
            continue
        if token == "(":
            groups.append(groups[-1] != negate)
        elif token == ")":
            groups = groups[:-1] or [False]  # pytest reports one too many.
        elif token not in ("and", "or") and groups[-1] == negate:
            wanted.add(token)
        negate = False
    return wanted
