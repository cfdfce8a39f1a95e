"""Finding and ending the processes that descend from one of ours. Linux only."""

import ctypes
import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PATIENCE_SECONDS = 60


def adopt_orphans() -> None:
    """Keep every descendant in this process's tree, even one whose parent has died."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(number: signal.Signals = signal.SIGKILL) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)


class Tree:
    """The processes below one that adopts orphans, whatever their process group or session."""

    def __init__(self, root: int) -> None:
        self.root = root
        self._strangers: set[int] = set()  # Remembered, since this is asked between all turns.

    def descendants(self) -> set[int]:
        pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}  # noqa: PTH208
        self._strangers &= pids
        parents, zombies = {}, set()
        for pid in pids - self._strangers:
            with suppress(OSError, IndexError):
                stat = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                parents[pid] = int(stat[1])
                # A zombie's other threads may still be giving back its device memory.
                if stat[0] == b"Z" and int(stat[17]) <= 1:
                    zombies.add(pid)
        found = set()
        for pid in parents:
            ancestor = pid
            while ancestor != self.root and ancestor in parents:
                ancestor = parents[ancestor]
            if ancestor == self.root:
                found.add(pid)
            elif ancestor == 0 or ancestor in self._strangers:  # Not a parent that just ended.
                self._strangers.add(pid)
        return found - zombies - {self.root}

    def end_descendants(self) -> None:
        """Kill them all, and wait until they are gone."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        ended = {self.root}
        while (running := self.descendants()) and time.monotonic() < deadline:
            send(running, signal.SIGKILL)
            ended |= running
            time.sleep(0.002)
        remove_leftovers(ended)


def remove_leftovers(pids: Iterable[int]) -> None:
    """LLVM's and Intel's OpenMP keep a file for each process, which only a normal exit removes."""
    for pid in pids:
        with suppress(OSError):
            Path(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}").unlink()


def send(pids: Iterable[int], number: signal.Signals) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
