"""Mounts and mount namespaces, for a process with one thread. They need Linux 5.12."""

import os
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from . import kernel

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_MOVE, _MS_REC, _MS_SLAVE = 0x2000, 0x4000, 0x80000
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH, _MOUNT_ATTR_RDONLY = 1, 4, 1
_ALL_IDS = 2**32 - 1


class Mount(NamedTuple):
    """A mounted file system."""

    kind: str
    read_only: bool


def table() -> dict[Path, Mount]:
    """The mount on top at each mount point."""
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        point = re.sub(rb"\\(\d{3})", lambda match: bytes([int(match[1], 8)]), fields[4])
        kind = fields[fields.index(b"-") + 1].decode()
        found[Path(os.fsdecode(point))] = Mount(kind, b"ro" in fields[5].split(b","))
    return found


def inside(folder: Path, mounts: Mapping[Path, Mount]) -> list[Path]:
    """The outermost mount points in a folder."""
    start = os.path.join(folder, "")  # noqa: PTH118 - Path drops the last slash
    below = {point for point in mounts if str(point).startswith(start) and point != folder}
    return sorted(point for point in below if below.isdisjoint(point.parents))


def leave_shared_mounts() -> None:
    """Get mounts of this process's own. An ordinary user needs a user namespace for that."""
    try:
        kernel.call("unshare", _CLONE_NEWNS)
    except PermissionError:
        user, group = os.geteuid(), os.getegid()
        kernel.call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    # The machine's new mounts still arrive here, and none of ours reaches it.
    kernel.call("mount", None, "/", None, _MS_REC | _MS_SLAVE, None)


def start_from(namespace: int) -> None:
    """Get a new copy of the mounts in the namespace that a descriptor names."""
    kernel.call("setns", namespace, _CLONE_NEWNS)
    kernel.call("unshare", _CLONE_NEWNS)


def join(pid: int) -> None:
    theirs = Path(f"/proc/{pid}/ns")
    with (theirs / "user").open() as user, (theirs / "mnt").open() as mounts:
        if not (theirs / "user").samefile("/proc/self/ns/user"):
            kernel.call("setns", user.fileno(), _CLONE_NEWUSER)
        kernel.call("setns", mounts.fileno(), _CLONE_NEWNS)


def ids_mapped() -> int:
    """How many users this process's user namespace knows."""
    lines = Path("/proc/self/uid_map").read_text().splitlines()
    return sum(int(line.split()[2]) for line in lines)


def clone(path: Path, *, read_only: bool) -> int:
    """A descriptor for a copy of all that is mounted at and under a path."""
    flags = _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC
    descriptor = kernel.call("open_tree", _AT_FDCWD, str(path), flags)
    if read_only:
        change = struct.pack("=4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
        whole = _AT_EMPTY_PATH | _AT_RECURSIVE
        kernel.call("mount_setattr", descriptor, "", whole, change, len(change))
    return descriptor


def clones(paths: Iterable[Path], *, read_only: bool) -> Iterator[tuple[Path, int]]:
    """Those of the paths that are there, and within reach."""
    for path in set(paths):
        with suppress(OSError):
            yield path, clone(path, read_only=read_only)


def attach(descriptor: int, target: Path) -> None:
    """Mount a clone, and close its descriptor."""
    try:
        kernel.call("move_mount", descriptor, "", _AT_FDCWD, str(target), _MOVE_MOUNT_F_EMPTY_PATH)
    finally:
        os.close(descriptor)


def mount_overlay(target: Path, lowers: list[Path], upper: Path, work: Path) -> None:
    """The first of `lowers` is on top. `work` is a new folder on the file system of `upper`."""
    work.mkdir(parents=True)
    # Only root can have a renamed folder, or a file with a new mode, without copying its data.
    features = "redirect_dir=on,metacopy=on" if ids_mapped() == _ALL_IDS else "userxattr"
    with ExitStack() as stack:

        def name(path: Path) -> str:
            """A path may hold the commas and colons that divide the options."""
            descriptor = os.open(path, os.O_PATH)
            stack.callback(os.close, descriptor)
            return f"/proc/self/fd/{descriptor}"

        lower = ":".join(map(name, lowers))
        options = f"lowerdir={lower},upperdir={name(upper)},workdir={name(work)},index=off"
        kernel.call("mount", "hwbench", str(target), "overlay", 0, f"{options},{features}")


def make_root(folder: Path) -> None:
    """Not by pivot_root, which fails on a node that runs from its initial RAM disk."""
    os.chdir(folder)
    kernel.call("mount", ".", "/", None, _MS_MOVE, None)
    os.chroot(".")


def loaded_libraries() -> set[Path]:
    """The files whose code is mapped in this process."""
    names = re.findall(rb"^\S+ ..x\S+ \S+ \S+ \d+ +(/.*)$", _read("/proc/self/maps"), re.MULTILINE)
    return {Path(os.fsdecode(name)) for name in names}


def sockets() -> set[Path]:
    """The files of the Unix sockets that are bound on this machine."""
    names = set(re.findall(rb" \d+ (/.*)$", _read("/proc/net/unix"), re.MULTILINE))
    return {Path(os.path.realpath(os.fsdecode(name))) for name in names}


def _read(file: str) -> bytes:
    return Path(file).read_bytes()
