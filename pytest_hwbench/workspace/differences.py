"""How a commit's files differ from the working tree's, as a ref's side is to see them.

A ref sees the working tree with those differences laid over it. So it shares the data that git
ignores, and each file that did not change, with its time and its compiled bytecode.
"""

import filecmp
import glob
import os
import stat
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from pytest_hwbench.worker.private.survey import entries_of, is_environment
from pytest_hwbench.workspace import git

_MOST_SEARCHED_FILES = 5000
_CODE_SUFFIXES = {".py", ".pyc", ".so"}


@dataclass
class Differences:
    """Paths from the top of the tree."""

    replaced: list[Path] = field(default_factory=list)
    """The commit has something else there, be it a file, a link or a whole folder."""
    hidden: list[Path] = field(default_factory=list)
    """The commit has nothing there."""


def differences(tree: Path, export: Path, shared: Collection[Path]) -> Differences:
    """`export` has the commit's files. What is under `shared` is seen even if it is untracked."""
    ignored = set(git.ignored(tree))
    shared = {path for path in shared if tree in path.parents}
    kept = ignored | shared
    on_the_way = {parent for path in kept for parent in path.parents}
    found = Differences()

    def compare(name: Path, is_kept: bool) -> None:
        ours = {entry.name: entry for entry in entries_of(tree / name)}
        theirs = {entry.name: entry for entry in entries_of(export / name)}
        for child in sorted((ours.keys() | theirs.keys()) - {".git"}):
            here, there, path = ours.get(child), theirs.get(child), tree / name / child
            if here is None:
                found.replaced.append(name / child)
            elif there and _is_folder(here) and _is_folder(there):
                compare(name / child, is_kept or path in kept)
            elif there:
                if not _is_same(here, there):
                    found.replaced.append(name / child)
            elif path in ignored or (is_kept and not ignored.isdisjoint(path.parents)):
                found.hidden += [each.relative_to(tree) for each in _code_in(path, shared)]
            elif is_kept or path in kept or is_environment(path):
                continue
            elif path in on_the_way and _is_folder(here):
                compare(name / child, False)
            elif child != "__pycache__":
                found.hidden.append(name / child)

    compare(Path(), False)
    # Python trusts bytecode by its source's size and time, which two versions can share.
    for name in [each for each in found.replaced if each.suffix == ".py"]:
        compiled = (tree / name.parent / "__pycache__").glob(f"{glob.escape(name.stem)}.*.pyc")
        found.hidden += [path.relative_to(tree) for path in compiled]
    return found


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False)


def _is_same(ours: os.DirEntry[str], theirs: os.DirEntry[str]) -> bool:
    if ours.is_symlink() or theirs.is_symlink():
        both = ours.is_symlink() and theirs.is_symlink()
        return both and Path(ours).readlink() == Path(theirs).readlink()
    if not (ours.is_file() and theirs.is_file()):
        return False
    if (ours.stat().st_mode ^ theirs.stat().st_mode) & stat.S_IXUSR:
        return False
    return filecmp.cmp(ours, theirs, shallow=False)


def _code_in(ignored: Path, shared: Collection[Path]) -> list[Path]:
    """Ignored code is built from the working tree, or is a part of it that was never committed."""
    if any(map(ignored.is_relative_to, shared)):
        return []
    files = list(islice(_files_in(ignored, shared), _MOST_SEARCHED_FILES + 1))
    if len(files) > _MOST_SEARCHED_FILES:
        return []  # It is data.
    return [file for file in files if file.suffix in _CODE_SUFFIXES or ".so" in file.suffixes]


def _files_in(path: Path, shared: Collection[Path]) -> Iterator[Path]:
    if path.is_symlink() or not path.is_dir():
        yield path
    elif path.name != "__pycache__" and path not in shared and not is_environment(path):
        for entry in entries_of(path, _MOST_SEARCHED_FILES + 1):
            yield from _files_in(Path(entry.path), shared)
