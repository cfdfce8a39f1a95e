"""Choosing the part of a folder that is worth copying, in a time that doesn't grow with its size.

A job mostly writes in small folders near the top, such as `out/run-3`, and not among the thousands
of files of a data set or a source tree. So a folder's turn comes by the number of entries on the
way to it, its own included.
"""

import heapq
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

LARGEST_COPIED_FILE = 10 * 2**20
_COPIED_BYTES = 100 * 2**20
_LISTED_ENTRIES = 60_000


@dataclass
class Survey:
    """The folders and the files to copy."""

    folders: dict[Path, list[os.DirEntry[str]]] = field(default_factory=dict)
    """With their entries. A folder comes after its parent."""
    files: set[str] = field(default_factory=set)


def survey(top: Path, most_entries: int, is_wanted: Callable[[Path], bool]) -> Survey:
    """Look at `top` whatever its size, and at the folders below it that are wanted and fit."""
    found = Survey()
    queue: list[tuple[int, Path]] = [(0, top)]
    listings = {top: entries_of(top)}
    room, listed = most_entries + len(listings[top]), 0
    while queue and room > 0:
        distance, folder = heapq.heappop(queue)
        if folder not in listings:
            if listed < _LISTED_ENTRIES and is_wanted(folder) and not is_environment(folder):
                listings[folder] = entries_of(folder, room + 1)
                listed += len(listings[folder]) + 1
                if len(listings[folder]) <= room:
                    heapq.heappush(queue, (distance + len(listings[folder]), folder))
        elif len(listings[folder]) <= room:
            room -= len(listings[folder])
            found.folders[folder] = listings[folder]
            for entry in listings[folder]:
                with suppress(OSError):
                    if entry.is_dir() and entry.name != ".git":
                        heapq.heappush(queue, (distance, Path(entry.path)))
    found.files = _smallest_files([entry for each in found.folders.values() for entry in each])
    return found


def entries_of(folder: Path, most: int | None = None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(islice(entries, most))
    except OSError:
        return []


def is_environment(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in ("pyvenv.cfg", "conda-meta"))


def _smallest_files(entries: list[os.DirEntry[str]]) -> set[str]:
    sizes = []
    for entry in entries:
        with suppress(OSError):  # Another job may be removing its files.
            if entry.is_file():
                sizes.append((entry.stat().st_size, entry.path))
    chosen, room = set(), _COPIED_BYTES
    for size, path in sorted(sizes):
        if size > min(room, LARGEST_COPIED_FILE):
            break
        room -= size
        chosen.add(path)
    return chosen
