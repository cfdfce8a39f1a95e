"""Temporary folders that are removed even if their owner is killed."""

import errno
import os
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from pytest_hwbench.errors import HwbenchError

# An overlay leaves a folder that nobody may read, and a job may leave read-only ones.
_REMOVAL = 'chmod -R u+rwx -- "$0"; rm -rf -- "$0"'
# Its input ends when the owner, and every child that was given the lifeline, is gone.
_JANITOR = f"read -r line; {_REMOVAL}"
_LEAST_FREE_BYTES = 2**20


class DiskFull(HwbenchError):
    """There is no room for temporary files."""


def lifeline() -> int:
    """A descriptor to pass to a child that may write in a folder, so that removal waits for it."""
    return _pipe()[1]


@contextmanager
def scratch_folder(prefix: str = "hwbench-", parent: Path | None = None) -> Iterator[Path]:
    """A private folder, by default among the system's temporary files."""
    with ExitStack() as stack:
        try:
            parent = parent or Path(tempfile.gettempdir())
            folder = parent.resolve() / f"{prefix}{uuid.uuid4().hex[:10]}"
            janitor = subprocess.Popen(
                ["/bin/sh", "-c", _JANITOR, folder],
                env={"PATH": os.defpath},
                stdin=_pipe()[0],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # It must outlive a signal to the owner's whole group.
            )
            stack.callback(janitor.wait)
            stack.callback(janitor.kill)
            folder.mkdir(mode=0o700)
        except OSError as error:
            place = parent or "a temporary folder"
            raise HwbenchError(f"can't write in {place}: {error.strerror}") from error
        stack.callback(remove, folder)
        yield folder


def remove(folder: Path) -> None:
    """Remove one of our own folders, whatever a job has made of it."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.is_dir() and not folder.is_symlink():
        command = ["/bin/sh", "-c", _REMOVAL, str(folder)]
        subprocess.run(command, env={"PATH": os.defpath}, stderr=subprocess.DEVNULL)


def check_room(folder: Path, failure: str = "") -> None:
    """Raise if a temporary folder's disk is full, or the words of a `failure` say that one was."""
    signs = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
    if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES or any(x in failure for x in signs):
        raise DiskFull(
            f"the disk is full: a launch's files are kept in {folder.parent}, and there is no "
            "space left for them. Free some, or set TMPDIR to a folder on a larger disk"
        )


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        check_room(folder, str(error))
        raise HwbenchError(f"can't prepare a launch's files in {folder}: {error}") from error


@cache
def _pipe() -> tuple[int, int]:
    return os.pipe()
