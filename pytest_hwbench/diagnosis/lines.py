"""Telling which line of one side's source is which line of the other's."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from pytest_hwbench.records.profile import Line

T = TypeVar("T")


def function_of(line: Line) -> tuple[str, str]:
    return line.file, line.function


def identity(line: Line) -> tuple[str, str]:
    """Lines move between versions, so one is known by its function and its text."""
    return line.function, line.text


def counterparts(
    old: Sequence[T], new: Sequence[T], line_of: Callable[[T], Line], size: Callable[[T], float]
) -> Iterator[tuple[list[tuple[T, float]], list[T]]]:
    """For each line of `new`: the old items that it stands for, with their shares, and its own.

    A function that was renamed, or a line that was edited, stands for those that have gone. If
    there are several such, they divide what has gone by their sizes.
    """
    whole = [(item, 1.0) for item in old]
    for before, after in _matched(whole, new, lambda item: function_of(line_of(item)), size):
        yield from _matched(before, after, lambda item: line_of(item).text, size)


def _matched(
    old: Sequence[tuple[T, float]],
    new: Sequence[T],
    key: Callable[[T], Hashable],
    size: Callable[[T], float],
) -> Iterator[tuple[list[tuple[T, float]], list[T]]]:
    before, after = grouped(old, lambda pair: key(pair[0])), grouped(new, key)
    gone = [pair for name, group in before.items() if name not in after for pair in group]
    added = sum(size(x) for name, group in after.items() if name not in before for x in group)
    for name, group in after.items():
        share = sum(map(size, group)) / (added or 1)
        yield before.get(name) or [(item, its * share) for item, its in gone], group


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Hashable, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
