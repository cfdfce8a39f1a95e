"""Training on pinned CPU cores."""

import os
from typing import Any

import torch

from pytest_hwbench.worker.backend import Backend, status_bytes
from pytest_hwbench.worker.protocol import Job


class CpuBackend(Backend):
    """The cores that a rank has leased."""

    device = torch.device("cpu")
    process_group = "gloo"

    def __init__(self, job: Job) -> None:
        first = job.case.local_rank * job.threads
        # A count needs no core of its own, and the host pins a command's ranks as they appear.
        if not (job.counted or job.command):
            os.sched_setaffinity(0, map(int, job.devices[first : first + job.threads]))
        self._preloaded_bytes = status_bytes("VmRSS")

    def move(self, batch: Any) -> Any:
        return batch

    def wait(self) -> None:
        """CPU operations are over when they return."""

    def peak_memory_bytes(self) -> int:
        """The peak of resident memory, beyond what the preloaded libraries take."""
        return max(0, status_bytes("VmHWM") - self._preloaded_bytes)
