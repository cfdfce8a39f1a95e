"""What /proc says of a launch's processes: what they wait for, and the memory that they take."""

import os
import platform
import struct
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_CALLS = {
    "x86_64": {
        0: "read",
        1: "write",
        7: "poll",
        271: "poll",
        23: "select",
        270: "select",
        219: "restart",
    }
    | dict.fromkeys((35, 230), "sleep")
    | dict.fromkeys((42, 44, 45, 46, 47), "socket"),
    "aarch64": {63: "read", 64: "write", 73: "poll", 72: "select", 128: "restart"}
    | dict.fromkeys((101, 115), "sleep")
    | dict.fromkeys((203, 206, 207, 211, 212), "socket"),
}.get(platform.machine(), {})
_MOST_CLOCKS = 16
_STOPPING_SECONDS = 0.02


@dataclass(frozen=True)
class Thread:
    """One thread at one moment."""

    pid: int
    id: int
    state: str
    """`R` if it can run, `D` if it waits for a disk, `T` if it is stopped, or else mostly `S`."""

    def waits_outside(self) -> bool:
        """Whether it waits for a disk, a network or the clock, which go on while it is paused.

        A wait for a lock, a queue or a pipe is for the job's own work, and stops with it.
        """
        if self.state not in "ST":
            return self.state == "D"
        with suppress(OSError, ValueError):
            name, first, second = self._call()
            if name == "restart":  # A pause has interrupted it, and only its arguments are left.
                name = "sleep" if first < _MOST_CLOCKS else "poll"
            if name == "poll" and second == 1:  # as Python waits on a socket with a timeout
                return self._is_tcp(self._polled(first))
            if name in ("read", "write", "socket"):
                return self._is_tcp(first)
            return name == "sleep" or (name == "select" and first == 0)
        return False

    def reads(self, pipe: str) -> bool:
        """Whether it is blocked in reading the pipe that /proc calls by this name."""
        with suppress(OSError, ValueError):
            name, first, _ = self._call()
            return name == "read" and str(Path(f"/proc/{self.pid}/fd/{first}").readlink()) == pipe
        return False

    def _call(self) -> tuple[str | None, int, int]:
        """The system call that it is in, and that call's first two arguments."""
        number, first, second, *_ = (
            Path(f"/proc/{self.pid}/task/{self.id}/syscall").read_text().split()
        )
        return _CALLS.get(int(number)), int(first, 16), int(second, 16)

    def _polled(self, address: int) -> int:
        with Path(f"/proc/{self.pid}/mem").open("rb", 0) as memory:
            descriptor: int = struct.unpack("i", os.pread(memory.fileno(), 4, address))[0]
        return descriptor

    def _is_tcp(self, descriptor: int) -> bool:
        return (
            os.getxattr(f"/proc/{self.pid}/fd/{descriptor}", "system.sockprotoname")[:3] == b"TCP"
        )


def threads_of(pids: Collection[int], *, stopping: bool = False) -> list[Thread]:
    """`stopping` is whether they have just been sent SIGSTOP, which wakes each for a moment."""
    deadline = time.monotonic() + _STOPPING_SECONDS
    while True:
        threads = []
        for pid in pids:
            for thread_id in thread_ids(pid):
                with suppress(OSError, IndexError):
                    state = _status(f"{pid}/task/{thread_id}")[0].decode()
                    threads.append(Thread(pid, thread_id, state))
        has_stopped = all(thread.state != "R" for thread in threads)
        if not stopping or has_stopped or time.monotonic() > deadline:
            return threads
        time.sleep(1e-4)


def thread_ids(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]  # noqa: PTH208
    except OSError:
        return []


def parents_of(pids: Collection[int]) -> dict[int, int]:
    parents = {}
    for pid in pids:
        with suppress(OSError, IndexError):
            parents[pid] = int(_status(str(pid))[1])
    return parents


def ancestors_of(pid: int, parents: dict[int, int]) -> Iterator[int]:
    """Nearest first, as far as `parents` goes."""
    while pid in parents:
        pid = parents[pid]
        yield pid


def _status(process: str) -> list[bytes]:
    return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()


@dataclass(frozen=True)
class HostMemory:
    """What a launch takes of one node's memory. Files that it has mapped are only a cache."""

    bytes: int
    """Of all its processes, with a page that they share counted once."""
    other_bytes: int
    """The part of that which is not the ranks'."""
    peak_bytes: int
    """With what each rank has since given back from its own peak."""


def host_memory(pids: Collection[int], ranks: Collection[int]) -> HostMemory:
    sizes, given_back = {}, 0
    for pid in pids:
        with suppress(OSError, KeyError):
            status = _sizes(f"/proc/{pid}/status")
            sizes[pid] = status["RssAnon"] + status["RssShmem"]
            if pid in ranks:
                given_back += status["VmHWM"] - status["VmRSS"]
            if len(pids) > 1:  # This walks the process's pages, which takes milliseconds.
                shares = _sizes(f"/proc/{pid}/smaps_rollup")
                sizes[pid] = shares["Pss_Anon"] + shares["Pss_Shmem"]
    total = sum(sizes.values())
    others = sum(size for pid, size in sizes.items() if pid not in ranks)
    return HostMemory(total, others, total + given_back)


def _sizes(file: str) -> dict[str, int]:
    lines = [line.split() for line in Path(file).read_text(errors="replace").splitlines()]
    return {words[0].rstrip(":"): int(words[1]) * 1024 for words in lines if words[-1:] == ["kB"]}
