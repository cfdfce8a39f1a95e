"""A stand-in for the file system, in which some folders are copies and all else is a link.

A folder keeps its whole path under the mirror's top, with links to all that lies beside that
path, so `../data` still leads to the data. Landlock stops a write that would pass through a link.
"""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from .survey import entries_of, survey

PROJECT_ENTRIES = 3000
CACHE_ENTRIES = 300


class Mirror:
    """A mirror in the folder `top`, which is made if need be."""

    def __init__(self, top: Path, real: Collection[Path] = ()) -> None:
        """The `real` paths are always links, so that a write there reaches the original."""
        self.top = top
        self._real = real
        if not top.exists():
            self._link_entries(Path("/"), top)

    def path_of(self, path: Path) -> Path:
        return self.top.joinpath(*path.parts[1:])

    def copy(self, folder: Path, most_entries: int, source: Path | None = None) -> None:
        """Copy a folder's smallest part. `source` has other contents to show at its path."""
        if source is None and any(map(folder.is_relative_to, self._real)):
            return
        self.replace(folder)
        _Copy(self, folder, source or folder, self._real).make(most_entries)
        inside = [path for path in self._real if folder in path.parents]
        for path in inside:
            if not any(other in path.parents for other in inside):
                self.replace(path).symlink_to(path)

    def open_folder(self, folder: Path) -> None:
        """Let new files be made in a folder, and on the way to it."""
        if not any(map(folder.is_relative_to, self._real)):
            self._unlink_folders(folder)

    def replace(self, path: Path) -> Path:
        """Clear a path's place in the mirror, and return that place."""
        self._unlink_folders(path.parent)
        target = self.path_of(path)
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        else:
            target.unlink(missing_ok=True)
        return target

    def _unlink_folders(self, folder: Path) -> None:
        """Turn each link on the way to a folder into a folder of links."""
        for each in [*reversed(folder.parents), folder][1:]:
            target = self.path_of(each)
            if target.is_symlink():
                source = target.resolve()
                target.unlink()
                self._link_entries(source, target)
            elif not target.exists():
                self._link_entries(each, target)

    def _link_entries(self, source: Path, target: Path) -> None:
        target.mkdir()
        for entry in entries_of(source):
            (target / entry.name).symlink_to(entry.path)


class _Copy:
    """One folder on its way into a mirror. Its source may itself be a part of a mirror."""

    def __init__(self, mirror: Mirror, folder: Path, source: Path, real: Collection[Path]) -> None:
        self._mirror = mirror
        self._folder = folder
        self._source = source
        self._real = real

    def make(self, most_entries: int) -> None:
        found = survey(self._source, most_entries, self._is_wanted)
        copied_folders = set(map(str, found.folders))
        for folder, entries in found.folders.items():
            target = self._mirror.path_of(self._shown_at(folder))
            target.mkdir()
            for entry in entries:
                if entry.path not in copied_folders:
                    self._add(entry, f"{target}/{entry.name}", entry.path in found.files)

    def _add(self, entry: os.DirEntry[str], target: str, is_small: bool) -> None:
        if entry.is_symlink() and (end := self._end_within(Path(entry.path))):
            Path(target).symlink_to(self._mirror.path_of(end))
            return
        if is_small:
            with suppress(FileNotFoundError, PermissionError):
                # With its time, or Python would compile the module again.
                shutil.copy2(entry.path, target)
                return
        Path(target).symlink_to(entry.path)

    def _is_wanted(self, path: Path) -> bool:
        """A link to a folder elsewhere, such as `out -> /scratch/run`, is copied like any other."""
        end = path.resolve()
        if self._shown_at(path) in self._real or any(map(end.is_relative_to, self._real)):
            return False
        if self._mirror.top.is_relative_to(end) or self._folder.is_relative_to(end):
            return False
        return not (path.is_symlink() and self._end_within(path))

    def _end_within(self, link: Path) -> Path | None:
        """Where a link leads, if that is another place in the folder."""
        end = Path(os.path.normpath(link.parent / link.readlink()))
        if end.is_relative_to(self._source):
            end = self._shown_at(end)
        is_stand_in = end == self._shown_at(link)
        return end if end.is_relative_to(self._folder) and not is_stand_in else None

    def _shown_at(self, path: Path) -> Path:
        return self._folder / path.relative_to(self._source)
