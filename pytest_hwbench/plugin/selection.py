"""Leaving out the cases that this machine can't run, and noticing when that is an error."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import pytest

from pytest_hwbench.case import DEVICE_BACKENDS
from pytest_hwbench.hardware.machine import AbsentHardware, Machine
from pytest_hwbench.plugin.matrix import cell_of
from pytest_hwbench.plugin.options import Options


@dataclass
class Selection:
    dropped: list[pytest.Item] = field(default_factory=list)
    summary: str | None = None
    errors: list[str] = field(default_factory=list)


def select(
    items: list[pytest.Item], config: pytest.Config, options: Options, machine: Machine
) -> Selection:
    cells = {item: cell for item in items if (cell := cell_of(item))}
    absent: dict[pytest.Item, str] = {}
    twins = defaultdict(list)
    for item, cell in cells.items():
        try:
            pool = machine.pool_for(cell.case(options))
        except AbsentHardware as error:
            absent[item] = str(error)
        else:
            twins[pool, item.nodeid.replace(cell.id, cell.id.partition("-")[2])].append(item)
    # A `cuda` case stands in for cards that a benchmark doesn't name, so it yields to a named one.
    redundant = [
        item
        for same in twins.values()
        for item in same
        if len(same) > 1 and cells[item].device == "cuda"
    ]

    errors = []
    for device in sorted(wanted_marks(config.getoption("markexpr")) & DEVICE_BACKENDS.keys()):
        marked = [item for item in cells if item.get_closest_marker(device)]
        try:
            machine.pool(device, 1)
            if marked and all(item in absent for item in marked):
                raise AbsentHardware(absent[marked[0]])
        except AbsentHardware as error:
            errors.append(f"-m asks for {device}, and no such case can run here: {error}")
    named = {argument.partition("::")[2] for argument in config.args if "[" in argument}
    errors += [
        f"{item.nodeid} was asked for, and can't run here: {reason}"
        for item, reason in absent.items()
        if item.nodeid.partition("::")[2] in named
    ]

    summary = None
    if absent:
        counts = Counter(cells[item].device for item in absent)
        devices = ", ".join(f"{count} {device}" for device, count in counts.items())
        reasons = "; ".join(dict.fromkeys(absent.values()))
        summary = f"deselected for absent hardware: {devices} ({reasons})"
    return Selection(list(items) if errors else [*absent, *redundant], summary, errors)


def wanted_marks(expression: str) -> set[str]:
    """The names in a `-m` expression that are not negated."""
    wanted = set()
    groups, negate = [False], False
    for token in re.findall(r"[()]|[^\s()]+", expression):
        if token == "not":
            negate = not negate
            continue
        if token == "(":
            groups.append(groups[-1] != negate)
        elif token == ")":
            groups.pop()
        elif token not in ("and", "or") and groups[-1] == negate:
            wanted.add(token)
        negate = False
    return wanted
