"""Training on pinned CPU cores."""

import os
import time
from pathlib import Path
from typing import Any

import torch

from pytest_hwbench.worker.protocol import Job


class CpuBackend:
    def __init__(self, job: Job) -> None:
        first = job.case.rank * job.threads
        os.sched_setaffinity(0, map(int, job.devices[first : first + job.threads]))
        self.device = torch.device("cpu")
        self._preloaded_bytes = _status_bytes("VmRSS")

    def join_group(self, store_url: str, rank: int, world_size: int) -> None:
        torch.distributed.init_process_group("gloo", store_url, rank=rank, world_size=world_size)

    def move(self, batch: Any) -> Any:
        return batch

    def mark(self) -> float:
        return time.perf_counter()

    def seconds_between(self, start: float, end: float) -> float:
        return end - start

    def synchronize(self) -> None:
        """CPU operations are over when they return."""

    def peak_memory_bytes(self) -> int:
        """The peak of resident memory, beyond what the preloaded libraries take."""
        return max(0, _status_bytes("VmHWM") - self._preloaded_bytes)

    def forget_autotuning(self) -> None:
        """Nothing is autotuned on a CPU."""

    def versions(self) -> dict[str, str]:
        return {}


def _status_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_bytes()
    return int(status.partition(f"{field}:".encode())[2].split()[0]) * 1024
