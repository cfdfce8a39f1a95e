"""Landlock, with which a process gives up access to files, for itself and all that it starts.

It needs no privilege and redirects nothing: a forbidden call fails with EACCES.
"""

import os
import stat
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from . import kernel

TRUNCATION_VERSION = 3
"""The first version that also stops `truncate`, in Linux 6.2."""

_WRITE_FILE = 1 << 1
_READ_FILE = 1 << 2
_REMOVE_AND_MAKE = 0b1_1111_1111 << 4
_MOVE_ACROSS_FOLDERS = 1 << 13
_TRUNCATE = 1 << 14
_RIGHTS_OF_A_FILE = _WRITE_FILE | _READ_FILE | _TRUNCATE
_PR_SET_NO_NEW_PRIVS = 38
_ASK_FOR_VERSION = 1
_PATH_BENEATH = 1


def version() -> int:
    """The version of Landlock's interface, or 0 if this process can't use it."""
    try:
        return kernel.call("landlock_create_ruleset", None, 0, _ASK_FOR_VERSION)
    except OSError:
        return 0


def restrict(writable: Iterable[Path], unreadable: Collection[Path] = ()) -> None:
    """Allow writing only under `writable`, and reading everywhere but under `unreadable`."""
    writing = _WRITE_FILE | _REMOVE_AND_MAKE
    if version() >= 2:
        writing |= _MOVE_ACROSS_FOLDERS
    if version() >= TRUNCATION_VERSION:
        writing |= _TRUNCATE
    handled = writing | _READ_FILE if unreadable else writing
    rules = kernel.call("landlock_create_ruleset", struct.pack("=Q", handled), 8, 0)
    try:
        for path in writable:
            _allow(rules, path, writing)
        if unreadable:
            for path in all_but(unreadable):
                _allow(rules, path, _READ_FILE)
        kernel.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        kernel.call("landlock_restrict_self", rules, 0)
    finally:
        os.close(rules)


def all_but(paths: Collection[Path]) -> Iterator[Path]:
    """All that lies beside the way to some paths, since a rule can only allow."""
    on_the_way = {parent for path in paths for parent in path.parents}
    left_out = on_the_way.union(paths)
    for folder in on_the_way:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                # A rule for a link would hold for its target, which may be one of the paths.
                if not entry.is_symlink() and Path(entry.path) not in left_out:
                    yield Path(entry.path)


def _allow(rules: int, path: Path, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError:
        return  # What can't be reached needs no rule.
    try:
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _RIGHTS_OF_A_FILE
        rule = struct.pack("=Qi", rights, descriptor)
        with suppress(OSError):  # The kernel's own objects, such as a namespace, take no rule.
            kernel.call("landlock_add_rule", rules, _PATH_BENEATH, rule, 0)
    finally:
        os.close(descriptor)
