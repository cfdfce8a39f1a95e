"""What a back end must provide, and what most of them have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.worker.batches import map_tensors


class Backend(ABC):
    """A worker's way to use one kind of device."""

    device: torch.device
    process_group: str
    strategy: str | None = None
    """The strategy that every layout needs on this device, if there is one."""
    is_lazy = False
    """Whether work is only traced until `end_step`."""
    has_device_clock = False
    """Whether `mark` notes the device's own time."""
    profiles_kernels = False
    """Whether torch's profiler sees the device's kernels."""
    settings: tuple[str, ...] = ()
    """The variables that it reads, which are recorded even when they are unset."""
    ran_in: str | None = None
    has_convolutions = True
    """What a command's step was seen to do."""
    has_tf32 = False
    now: Callable[[], float] = time.perf_counter
    """The clock that `mark` reads."""
    _last_mark: list[float] | None = None

    @abstractmethod
    def wait(self) -> None:
        """Return when the device has done all that was queued."""

    @abstractmethod
    def peak_memory_bytes(self) -> int | None:
        """Return None if the device does not report it."""

    def device_memory_bytes(self) -> int:
        """What is in use now, apart from the host's memory."""
        return 0

    def held_bytes(self) -> int:
        """The most that the process has kept from others, if that is more than its tensors."""
        return 0

    def follow_allocations(self) -> None:  # noqa: B027
        """Start to note the stack at which each block of the device's memory is taken."""

    def take_allocations(self) -> list[tuple[list[tuple[str, int]], int]]:
        """Stop that, and give each block in use: its files and lines, innermost first, and size."""
        return []

    def attach(self) -> None:  # noqa: B027
        """Make the device the current one."""

    def attach_to(self, devices: Collection[torch.device]) -> None:
        """Take the device on which a command's rank has its parameters."""
        fitting = sorted((each for each in devices if each.type == self.device.type), key=str)
        if not fitting:
            kinds = ", ".join(sorted({each.type for each in devices}))
            raise HwbenchError(f"the script trains on {kinds}, not on {self.device.type}")
        self.device = fitting[0]
        self.attach()

    def join_group(self, store_url: str, rank: int, world_size: int) -> None:
        torch.distributed.init_process_group(
            self.process_group, store_url, rank=rank, world_size=world_size
        )

    def barrier(self) -> None:
        torch.distributed.barrier()

    def move(self, batch: Any) -> Any:
        return map_tensors(lambda tensor: tensor.to(self.device), batch)

    def compile(self, model: Any) -> Any:
        return torch.compile(model)

    def end_step(self) -> None:  # noqa: B027
        """Hand what was traced to the device. Eager devices have it already."""

    def mark(self) -> Any:
        """Note when the work queued so far ends, without waiting for it.

        This is the host's time. `synchronize` moves the last mark to when the device caught up, so
        single steps may be early, and a turn's total is right.
        """
        self._last_mark = [self.now()]
        return self._last_mark

    def synchronize(self) -> None:
        self.wait()
        if self._last_mark:
            self._last_mark[0] = self.now()
            self._last_mark = None

    def seconds_between(self, start: Any, end: Any) -> float:
        """The time between two marks, after `synchronize`."""
        return float(end[0] - start[0])

    def watch_queue(self) -> Callable[[], float | None]:
        """Start to watch the device's queue of work.

        The function that this returns ends the watch, and gives the share of the time in which
        the queue was empty, or None if the device has no queue to watch.
        """
        return lambda: None

    def observe(self, tell: Callable[[bool, str], None]) -> bool:
        """Have `tell(is_sync, name)` called at each launch and sync. Return whether it will be."""
        return False

    def note_operator(self, name: str) -> None:  # noqa: B027
        """Tell a simulated device what is about to run, so that it can say where it crashed."""

    def hide_values(self, hides: bool) -> None:  # noqa: B027
        """Make a simulated device give zeros to this thread's reads, or stop that."""

    def tensor_bytes(self) -> tuple[int, int] | None:
        """What tensors take now and at their peak, if the device's allocator counts that."""
        return None

    def notes(self) -> list[str]:
        """Say where the device's settings are not what the case's id leads a reader to expect."""
        return []

    def forget_autotuning(self) -> None:  # noqa: B027
        """Leave the memory that the first steps used for tuning out of the peak."""

    def compilations(self) -> int:
        """By the device's own compiler, so far."""
        return 0

    def take_fallbacks(self) -> list[str]:
        """The operators that ran on the host for want of a kernel, since the last call."""
        return []

    def versions(self) -> dict[str, str]:
        return {}


def status_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_bytes()
    return int(status.partition(f"{field}:".encode())[2].split()[0]) * 1024
