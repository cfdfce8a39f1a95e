"""What differs from one kind of device to another, one file a back end."""

from typing import Any, Protocol

import torch

from pytest_hwbench.worker.backends.cpu import CpuBackend
from pytest_hwbench.worker.backends.cuda import CudaBackend
from pytest_hwbench.worker.protocol import Job


class Backend(Protocol):
    device: torch.device

    def join_group(self, store_url: str, rank: int, world_size: int) -> None: ...

    def move(self, batch: Any) -> Any: ...

    def mark(self) -> Any:
        """Note when the work queued so far ends, without waiting for it."""

    def seconds_between(self, start: Any, end: Any) -> float:
        """The time between two marks, after `synchronize`."""

    def synchronize(self) -> None: ...

    def peak_memory_bytes(self) -> int: ...

    def forget_autotuning(self) -> None:
        """Leave the memory that the first steps used for tuning out of the peak."""

    def versions(self) -> dict[str, str]: ...


def open_backend(job: Job) -> Backend:
    return CudaBackend(job) if job.case.backend == "cuda" else CpuBackend(job)
