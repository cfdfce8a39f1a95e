"""Private files at their own paths: a mount namespace in which every file system is an overlay.

The new root starts as a read-only copy of the old one, and overlays are then mounted wherever the
kernel allows one. So a place that can't have an overlay is still safe.
"""

import os
import shutil
import stat
import struct
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from . import kernel, landlock, mounts
from .survey import entries_of, survey

DRIVERS = (Path("/dev"), Path("/proc"), Path("/sys"))
"""A job on a GPU must really write there."""

_REAL_MOUNTS_VARIABLE = "HWBENCH_REAL_MOUNTS"
_SHARED_MEMORY = Path("/dev/shm")
_MOST_SPLIT_FOLDERS = 64
_ADOPTED_ENTRIES = 3000
_CAPABILITY_VERSION = 0x20080522


def cover_everything(
    folder: Path, project: Path, layer: Path | None, real: Collection[Path], named: Collection[Path]
) -> None:
    """Send all writes to `folder`, but for those under the `real` paths.

    `layer` is shown over the project. The job is likely to write in the `named` folders.
    """
    start = Path.cwd()
    if _REAL_MOUNTS_VARIABLE not in os.environ:
        mounts.leave_shared_mounts()
        os.environ[_REAL_MOUNTS_VARIABLE] = str(os.open("/proc/self/ns/mnt", os.O_RDONLY))
    # The loader knows a library by its inode, which an overlay changes. It would load a second
    # copy of one that is opened by its path, as CUDA's libraries often are.
    libraries = dict(mounts.clones(mounts.loaded_libraries(), read_only=True))
    mounts.start_from(int(os.environ[_REAL_MOUNTS_VARIABLE]))
    # A socket can't be reached through an overlay, and drivers and name services use them.
    sockets = dict(mounts.clones(mounts.sockets(), read_only=True))
    kept = dict(mounts.clones([*DRIVERS, *real], read_only=False))

    root = _NewRoot(folder, project, named)
    root.cover(Path("/"))
    for path in DRIVERS:
        root.attach(kept.pop(path), path)
    root.cover_shared_memory()
    has_own_project = layer is not None or not any(map(project.is_relative_to, real))
    # From the outside in, so that a real folder in the project is not hidden, nor the reverse.
    for path in sorted({project, *kept}):
        if path in kept:
            root.attach(kept[path], path)
        if path == project and has_own_project and project != Path("/"):
            root.overlay(project, layer)
    for path, clone in (libraries | sockets).items():
        with suppress(OSError):  # It has just been removed.
            root.attach(clone, path)
    root.switch()
    os.chdir(start)


def cover_project(folder: Path, project: Path, layer: Path) -> None:
    """Show `layer` over the project, and send the project's writes to that layer."""
    start = Path.cwd()
    mounts.leave_shared_mounts()
    inner = dict(mounts.clones(mounts.inside(project, mounts.table()), read_only=True))
    mounts.mount_overlay(project, [project], layer, folder / "work")
    for path, clone in inner.items():
        mounts.attach(clone, path)
    os.chdir(start)


def join(pid: int) -> None:
    """See what another process of this user's sees."""
    start = Path.cwd()
    mounts.join(pid)
    give_up_mounting()
    os.chdir(start)


def give_up_mounting() -> None:
    """Drop what a user namespace gave an ordinary user, such as writing a read-only file."""
    if descriptor := os.environ.pop(_REAL_MOUNTS_VARIABLE, None):
        os.close(int(descriptor))
    if os.geteuid():
        kernel.call("capset", struct.pack("=Ii", _CAPABILITY_VERSION, 0), bytes(24))


def guard_automounts(real: Collection[Path]) -> None:
    """Keep a share read-only if it is mounted only when the job first reads it."""
    table = mounts.table()
    points = [
        path
        for path, mount in table.items()
        if mount.kind == "autofs" and not any(map(path.is_relative_to, DRIVERS))
    ]
    if not points or not landlock.version():
        return
    covered = [
        path
        for path, mount in table.items()
        if mount.kind == "overlay" and any(map(path.is_relative_to, points))
    ]
    landlock.restrict([*landlock.all_but(points), *covered, *real])


def hide(path: Path) -> None:
    """Mark a path in a layer, so that an overlay shows nothing there."""
    os.mknod(path, stat.S_IFCHR, 0)


class _NewRoot:
    """The tree of mounts that will replace this process's, while it is being built."""

    def __init__(self, folder: Path, project: Path, named: Collection[Path]) -> None:
        self._folder = folder
        self._project = project
        self._named = [project, *named]
        self._knows_all_owners = mounts.ids_mapped() > 1
        self._top = folder / "root"
        self._mounts = mounts.table()
        self._count = 0
        self._top.mkdir(parents=True)
        mounts.attach(mounts.clone(Path("/"), read_only=True), self._top)

    def attach(self, clone: int, path: Path) -> None:
        mounts.attach(clone, self._target(path))

    def cover(self, path: Path) -> None:
        """Make as much under a path writable as the kernel allows."""
        if path in DRIVERS:
            return
        inner = mounts.inside(path, self._mounts)
        mount = self._mounts.get(path)
        if mount and (mount.kind == "autofs" or mount.read_only):
            folders = inner
        else:
            with suppress(OSError):
                self.overlay(path)
                return
            # Only root may have an overlay of a folder with mounts in it, since the overlay shows
            # what they hide. Each folder in it can have its own.
            folders = self._subfolders(path, inner) if inner else []
        for each in folders:
            self.cover(each)

    def overlay(self, path: Path, layer: Path | None = None, store: Path | None = None) -> None:
        """Mount one overlay, with its writes in `store`, and put back the mounts that it hides."""
        mode = path.stat().st_mode
        if not stat.S_ISDIR(mode):
            raise NotADirectoryError(path)
        self._count += 1
        store = store or self._folder / str(self._count)
        upper = store / "upper"
        upper.mkdir(parents=True)
        upper.chmod(stat.S_IMODE(mode) | stat.S_IRWXU)
        if not self._knows_all_owners:
            self._adopt_foreign_files(path, upper, layer)
        lowers = [layer, path] if layer else [path]
        mounts.mount_overlay(self._target(path), lowers, upper, store / "work")
        inner = [each for each in mounts.inside(path, self._mounts) if each not in DRIVERS]
        for each, clone in mounts.clones(inner, read_only=True):
            with suppress(OSError):  # A ref may lack the folder.
                self.attach(clone, each)
                self.cover(each)

    def cover_shared_memory(self) -> None:
        """People keep data sets there. What a job adds must stay in memory, as loaders expect."""
        if not _SHARED_MEMORY.is_dir():
            return
        sizes, store = os.statvfs(_SHARED_MEMORY), self._folder / "memory"
        store.mkdir()
        kernel.call("mount", "tmpfs", str(store), "tmpfs", 0, f"nr_blocks={sizes.f_blocks}")
        self.overlay(_SHARED_MEMORY, store=store)

    def switch(self) -> None:
        mounts.make_root(self._top)

    def _target(self, path: Path) -> Path:
        return self._top.joinpath(*path.parts[1:])

    def _subfolders(self, path: Path, inner: list[Path]) -> list[Path]:
        found = [Path(x.path) for x in entries_of(path) if x.is_dir(follow_symlinks=False)]
        if len(found) <= _MOST_SPLIT_FOLDERS:
            return found
        return [x for x in found if any(each.is_relative_to(x) for each in [*inner, *self._named])]

    def _adopt_foreign_files(self, top: Path, upper: Path, layer: Path | None) -> None:
        for folder in self._named:
            # The project has an overlay of its own.
            in_project = folder.is_relative_to(self._project)
            if folder.is_relative_to(top) and in_project == (top == self._project):
                with suppress(OSError):
                    adopt_foreign_files(folder, top, upper, layer)


def adopt_foreign_files(folder: Path, top: Path, upper: Path, layer: Path | None) -> None:
    """Copy ahead the way to a folder, and its smallest part, if another user or group owns them.

    A user namespace knows one user and one group, and the kernel refuses to copy any other's file
    into an overlay. A cluster's shared folders have such groups, and root owns the way to most.
    """

    def is_shown(path: Path) -> bool:
        """Whether the job sees the original, and not what the layer has in its place."""
        if layer is None or not os.path.lexists(own := layer / path.relative_to(top)):
            return not path.is_symlink()
        return own.is_dir() and path.is_dir()

    def copy_folder(path: Path) -> None:
        copy = upper / path.relative_to(top)
        copy.mkdir(exist_ok=True)
        copy.chmod(stat.S_IMODE(path.stat().st_mode) | stat.S_IRWXU)

    way = [each for each in [*reversed(folder.parents), folder] if each.is_relative_to(top)]
    if not any(map(is_foreign, way)) or not all(map(is_shown, way)):
        return
    for each in way:
        copy_folder(each)
    is_everyones = folder.stat().st_mode & stat.S_ISVTX  # as /tmp is
    if is_everyones or not is_foreign(folder) or not os.access(folder, os.W_OK):
        return
    found = survey(folder, _ADOPTED_ENTRIES, is_shown)
    for each in found.folders:
        copy_folder(each)
    for file in map(Path, found.files):
        copy = upper / file.relative_to(top)
        if is_shown(file) and os.access(file, os.R_OK | os.W_OK) and not copy.exists():
            shutil.copy2(file, copy)


def is_foreign(path: Path) -> bool:
    status = path.stat()
    return (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())
