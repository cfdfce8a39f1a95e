"""Finding and ending the processes that descend from one of ours. Linux only."""

import ctypes
import os
import signal
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PATIENCE_SECONDS = 60


def adopt_orphans() -> None:
    """Keep every descendant in this process's tree, even one whose parent has died."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def descendants(pid: int) -> set[int]:
    """The running processes below `pid`, whatever their process group or session."""
    children = defaultdict(list)
    for entry in Path("/proc").iterdir():
        if entry.name.isdigit():
            with suppress(OSError, IndexError):
                stat = (entry / "stat").read_bytes().rpartition(b")")[2].split()
                state, parent, threads = stat[0], int(stat[1]), int(stat[17])
                # A zombie's other threads may still be giving back its device memory.
                if state != b"Z" or threads > 1:
                    children[parent].append(int(entry.name))
    found = list(children[pid])
    for child in found:
        found.extend(children[child])
    return set(found)


def send(pids: Iterable[int], number: signal.Signals) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def end_descendants(pid: int) -> None:
    """Kill all that descend from `pid`, which must adopt orphans, and wait until they are gone."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (running := descendants(pid)) and time.monotonic() < deadline:
        send(running, signal.SIGKILL)
        time.sleep(0.005)
