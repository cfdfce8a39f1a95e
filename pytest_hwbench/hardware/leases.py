"""Exclusive use of devices, through file locks that a holder's death frees."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.hardware.machine import Pool

_POLL_SECONDS = 0.05


@contextmanager
def lease(pool: Pool, count: int, on_wait: Callable[[], None]) -> Iterator[tuple[str, ...]]:
    """Hold `count` of a pool's devices, waiting for them if need be."""
    with ExitStack() as held:
        try:
            taken = _take(pool, count, held, on_wait)
        except OSError as error:
            raise HwbenchError(
                f"can't lock devices: {error}; set HWBENCH_LOCK_DIR to a folder you can write"
            ) from error
        yield tuple(device for device in pool.ids if device in taken)


def _take(pool: Pool, count: int, held: ExitStack, on_wait: Callable[[], None]) -> set[str]:
    # Not TMPDIR: every user and every CI job on the host must meet in one folder.
    folder = Path(os.environ.get("HWBENCH_LOCK_DIR", "/tmp/pytest-hwbench-locks"))
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)

    def lock(name: str) -> FileLock:
        return FileLock(folder / f"{name.replace('/', '-')}.lock", mode=0o666)

    taken: set[str] = set()
    # Only the head of the queue gathers devices, so two cases can't each hold half of them.
    with lock(f"queue-{pool.name}"):
        while True:
            for device in pool.ids:
                if device not in taken:
                    with suppress(Timeout):
                        held.enter_context(lock(f"device-{device}").acquire(blocking=False))
                        taken.add(device)
                if len(taken) == count:
                    return taken
            on_wait()
            time.sleep(_POLL_SECONDS)
