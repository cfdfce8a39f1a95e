"""Temporary folders that are removed even if their owner is killed."""

import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from pytest_hwbench.errors import HwbenchError

# Its input ends when the owner, and every child that was given the lifeline, is gone.
_JANITOR = "import sys; sys.stdin.read(); import shutil; shutil.rmtree(sys.argv[1], True)"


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
                [sys.executable, "-I", "-S", "-c", _JANITOR, folder],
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
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


@cache
def _pipe() -> tuple[int, int]:
    return os.pipe()
