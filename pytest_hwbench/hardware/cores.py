"""CPU cores: which are hyperthreads of one another, and which go with each accelerator."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path


def parse_list(text: str) -> list[int]:
    """Read a list such as `0-3,8`."""
    spans = [entry.partition("-") for entry in text.split(",") if entry.strip()]
    return [n for first, _, last in spans for n in range(int(first), int(last or first) + 1)]


@cache
def physical(core: int) -> int:
    """The first hyperthread of a core."""
    with suppress(OSError):
        path = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        return parse_list(path.read_text())[0]
    return core


def top_speed(core: int) -> str:
    """Its highest clock to the nearest half GHz, if known. That tells small cores from large."""
    with suppress(OSError, ValueError):
        path = Path(f"/sys/devices/system/cpu/cpu{core}/cpufreq/cpuinfo_max_freq")
        return f", {round(int(path.read_text()) / 5e5) / 2:g} GHz"
    return ""


def share_out(near: list[list[int]]) -> list[list[int]]:
    """Give each of a run's devices an equal share of the cores near it; none if too few.

    A device with no known neighbours is near every core.
    """
    allowed = os.sched_getaffinity(0)
    reach = [sorted(allowed.intersection(cores) or allowed) for cores in near]
    return [
        _slice(cores, reach[:index].count(cores), reach.count(cores))
        for index, cores in enumerate(reach)
    ]


def _slice(cores: Iterable[int], position: int, count: int) -> list[int]:
    whole = sorted({physical(core) for core in cores})
    size = len(whole) // count
    own = whole[position * size : (position + 1) * size]
    return [core for core in cores if physical(core) in own]
