"""A clock for two launches that run at once on one core.

The kernel switches between them every few milliseconds, so both meet the same machine. Linux
records how long a thread waited for its core, and a side's own time is the rest. That keeps its
sleeps and reads, which CPU time would leave out.
"""

import os
import time
from contextlib import suppress

_STATISTICS = "/proc/thread-self/schedstat"
_OTHER_THREADS_SHARE = 0.02


class OwnClock:
    """The calling thread's wall time, less its waits for a core."""

    def __init__(self) -> None:
        self._file = os.open(_STATISTICS, os.O_RDONLY)

    def __call__(self) -> float:
        while True:
            waited, now = self._waited(), time.perf_counter()
            if waited == self._waited():  # Otherwise it was switched out between the readings.
                return now - waited / 1e9

    def _waited(self) -> int:
        return int(os.pread(self._file, 128, 0).split()[1])


class LoneThread:
    """Finds out whether one thread does all of a turn's work, as `OwnClock` needs."""

    def __init__(self) -> None:
        self._start = self._times()

    def did_all(self) -> bool:
        own, others = (now - start for now, start in zip(self._times(), self._start, strict=True))
        with suppress(OSError, IndexError), open(_STATISTICS, "rb") as statistics:  # noqa: PTH123
            is_kept = int(statistics.read().split()[2]) > 0
            return is_kept and others <= _OTHER_THREADS_SHARE * own and not _has_children()
        return False

    @staticmethod
    def _times() -> tuple[float, float]:
        own, ended = time.thread_time(), os.times()
        return own, time.process_time() - own + ended.children_user + ended.children_system


def _has_children() -> bool:
    with suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False
