"""Naming the function inside a library in which time grew."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pytest_hwbench.diagnosis.culprits import seconds_changed
from pytest_hwbench.diagnosis.lines import grouped, identity
from pytest_hwbench.diagnosis.stacks import own_seconds, scaled
from pytest_hwbench.records.judgement import Culprit, Package
from pytest_hwbench.records.measurement import Environment
from pytest_hwbench.records.profile import LibraryCall, LibraryTimes, Line, Stack

_LEAST_SHARE = 0.5
"""Of the time that was gained."""
_LEAST_DEVIATIONS = 3
_SHOWN_CALLERS = 2


@dataclass(frozen=True)
class Sampled:
    """One side's samples, from one or more parts of its job."""

    stacks: Sequence[Stack]
    libraries: LibraryTimes

    @classmethod
    def joined(cls, parts: Sequence[tuple["Sampled", float]]) -> "Sampled":
        """Each part comes with a factor for its seconds."""
        stacks = [stack for part, factor in parts for stack in scaled(part.stacks, factor)]
        calls = [(call, factor) for part, factor in parts for call in part.libraries.calls]
        by_function = grouped(calls, lambda pair: (pair[0].file, pair[0].function))
        leaves = _added_up((part.libraries.leaves, factor) for part, factor in parts)
        summed = list(map(_summed, by_function.values()))
        return cls(stacks, LibraryTimes(calls=summed, leaves=leaves))


@dataclass(frozen=True)
class _Growth:
    """One function's time on both sides."""

    call: LibraryCall
    package: Package
    before: float
    added: float
    added_inside: float
    """Apart from any code of the project's that it called."""
    is_edited: bool


def grown_call(
    old: Sampled,
    new: Sampled,
    environments: tuple[Environment, Environment],
    lines: Sequence[Culprit],
    *,
    sample_seconds: float,
    unit: str = "",
) -> Culprit | None:
    """`lines` are the project's own that were named for the same growth, and may be new."""
    before, after = own_seconds(old.stacks), own_seconds(new.stacks)
    if not (old.libraries.calls and 0 < before < after):
        return None
    gained = after - before
    large = [x for x in _growths(old, new, environments) if x.added >= _LEAST_SHARE * gained]

    def is_real(growth: _Growth) -> bool:
        """Whether neither chance nor an even slowdown of everything explains it."""
        share = growth.before / before
        chance = math.sqrt((growth.before + growth.call.seconds) * sample_seconds)
        beyond_even = gained * min(1.5 * share, (1 + share) / 2)
        return share < 0.9 and growth.added >= max(beyond_even, _LEAST_DEVIATIONS * chance)

    known = {identity(frame) for stack in old.stacks for frame in stack.frames}
    is_new_line = bool(lines) and identity(lines[0].source) not in known
    found = None if is_new_line else _likeliest(list(filter(is_real, large)), gained)
    if found is None:
        return None
    outer = [x for x in large if x.package == found.package and x.call.depth < found.call.depth]
    outer.sort(key=lambda each: -each.call.depth)
    callers = [_line(each.call) for each in outer[:_SHOWN_CALLERS]]
    frames = (frame for stack in new.stacks for frame in stack.frames)
    callers += [x for x in frames if (x.file, x.line) == found.call.caller][:1]
    added = min(found.added, gained)
    return Culprit(
        source=_line(found.call),
        package=found.package,
        seconds=round(added, 6),
        cost=seconds_changed(found.before, found.before + added) + unit,
        callers=callers,
    )


def _likeliest(grown: list[_Growth], gained: float) -> _Growth | None:
    """All of them lie on one path of calls, since each has half of the growth."""

    def deepest(among: Iterable[_Growth]) -> _Growth | None:
        return max(among, key=lambda each: each.call.depth, default=None)

    inside = [each for each in grown if each.added_inside >= _LEAST_SHARE * gained]
    # An edited function is also to blame for calling the project's own code more than it did.
    edited = deepest(x for x in grown if x.is_edited and is_upgraded(x.package))
    if found := edited or deepest(x for x in inside if is_upgraded(x.package)):
        return found
    # With the same release, the function whose time is most nearly new shows what was turned on.
    # Under a line of the project's, torch's own would only repeat that line.
    others = [each for each in inside if each.package.name != "torch"]
    newest = max((each.added / each.call.seconds for each in others), default=0)
    return deepest(each for each in others if each.added / each.call.seconds >= 0.9 * newest)


def is_upgraded(package: Package | None) -> bool:
    return bool(package and package.before != package.after)


def _growths(
    old: Sampled, new: Sampled, environments: tuple[Environment, Environment]
) -> Iterable[_Growth]:
    def anywhere(call: LibraryCall) -> tuple[str, str]:
        is_module = call.function == "<module>"
        return call.file if is_module else call.file.partition("/")[0], call.function

    # A function may have moved to another file of its package.
    earlier = {anywhere(call): call for call in reversed(old.libraries.calls)}
    earlier |= {(call.file, call.function): call for call in old.libraries.calls}
    grown_leaves = _added_up([(new.libraries.leaves, 1), (old.libraries.leaves, -1)])
    for call in new.libraries.calls:
        was = earlier.get((call.file, call.function)) or earlier.get(anywhere(call))
        # A wrapper that is new, or was renamed, has all its time new, though nothing below it grew.
        own_leaves = _added_up([(call.leaves, 1), (was.leaves if was else {}, -1)])
        added = sum(min(x, max(0, grown_leaves.get(name, 0))) for name, x in own_leaves.items())
        yield _Growth(
            call=call,
            package=_package(call.file, *environments),
            before=was.seconds if was else 0,
            added=added,
            added_inside=min(added, call.inner_seconds - (was.inner_seconds if was else 0)),
            is_edited=was is None or was.digest != call.digest,
        )


def _package(file: str, old: Environment, new: Environment) -> Package:
    parts = file.removesuffix(".py").split("/")
    name = next(filter(new.stack.__contains__, [parts[0], ".".join(parts[:2])]), parts[0])
    return Package(name=name, before=old.stack.get(name), after=new.stack.get(name))


def _line(call: LibraryCall) -> Line:
    return Line(file=call.file, line=call.line, function=call.function, span=call.span)


def _summed(calls: list[tuple[LibraryCall, float]]) -> LibraryCall:
    """One function's times, each with its factor."""
    times = {
        "seconds": math.fsum(call.seconds * factor for call, factor in calls),
        "inner_seconds": math.fsum(call.inner_seconds * factor for call, factor in calls),
        "leaves": _added_up((call.leaves, factor) for call, factor in calls),
    }
    return max(calls, key=lambda pair: pair[0].seconds)[0].model_copy(update=times)


def _added_up(parts: Iterable[tuple[dict[str, float], float]]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for seconds, factor in parts:
        for name, each in seconds.items():
            totals[name] = totals.get(name, 0) + each * factor
    return totals
