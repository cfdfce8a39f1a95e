"""This machine's devices, and which of them a case can use."""

import json
import os
import platform
import re
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytest_hwbench.case import DEVICE_BACKENDS, Case
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.hardware.catalogue import CARDS, Card

_DRIVER_TIMEOUT_SECONDS = 60


class AbsentHardware(HwbenchError):
    """The machine lacks what a case needs."""


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    memory_bytes: int
    generation: int
    driver: str


@dataclass(frozen=True, kw_only=True)
class Pool:
    """Interchangeable devices: CPU cores, or GPUs of one model."""

    name: str
    ids: tuple[str, ...]
    memory_bytes: int
    """Of each GPU, or of the whole host."""
    card: Card | None = None
    driver: str | None = None
    has_ampere_types: bool = True


class Machine:
    def __init__(self, threads: int = 1) -> None:
        self._threads = threads

    def devices_needed(self, case: Case) -> int:
        return case.world_size * (self._threads if case.backend == "cpu" else 1)

    def pool_for(self, case: Case) -> Pool:
        pool = self.pool(case.device, self.devices_needed(case))
        if case.precision in ("tf32", "bf16") and not pool.has_ampere_types:
            raise AbsentHardware(f"{pool.name} has no {case.precision}")
        return pool

    def pool(self, device: str, count: int) -> Pool:
        """The largest pool of a kind of device, which must hold at least `count`."""
        backend = DEVICE_BACKENDS[device]
        if backend == "neuron":
            raise AbsentHardware("this release has no Neuron back end")
        pools = [self._cores] if backend == "cpu" else self._gpu_pools(device)
        pool = max(pools, key=lambda pool: len(pool.ids))
        if len(pool.ids) < count:
            unit = "CPU cores" if backend == "cpu" else f"x {pool.name}"
            raise AbsentHardware(f"this machine has only {len(pool.ids)} {unit}")
        return pool

    @cached_property
    def cpu_model(self) -> str:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        fields = dict(re.findall(r"^(.+?)\s*: *(.*)$", first, re.MULTILINE))
        name = " ".join(fields.get("model name", platform.machine()).split())
        if "model name" in fields and re.search(r"\d{3}", name):
            return name
        # Hypervisors and Arm hosts give one name to many generations.
        codes = ("cpu family", "model", "CPU implementer", "CPU part")
        return f"{name} ({'/'.join(fields[code] for code in codes if code in fields)})"

    @cached_property
    def _cores(self) -> Pool:
        # Last first, since the first cores serve most interrupts.
        cores = sorted(os.sched_getaffinity(0), reverse=True)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with suppress(OSError, ValueError):  # A container's limit, if there is one.
            memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return Pool(name="cpu", ids=tuple(map(str, cores)), memory_bytes=memory)

    def _gpu_pools(self, device: str) -> list[Pool]:
        gpus, problem = self._gpus
        models = defaultdict(list)
        for gpu in gpus:
            models[gpu.name].append(gpu)
        pools = [
            Pool(
                name=name,
                ids=tuple(gpu.uuid for gpu in alike),
                memory_bytes=alike[0].memory_bytes,
                card=CARDS.get(name),
                driver=alike[0].driver,
                has_ampere_types=alike[0].generation >= 8,
            )
            for name, alike in models.items()
            if device == "cuda" or (name in CARDS and CARDS[name].family == device)
        ]
        if not pools:
            raise AbsentHardware(problem or f"this machine has {', '.join(models) or 'no GPU'}")
        return pools

    @cached_property
    def _gpus(self) -> tuple[list[Gpu], str | None]:
        """The visible GPUs, or why there are none."""
        command = [sys.executable, "-P", "-m", "pytest_hwbench.hardware.nvml"]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=_DRIVER_TIMEOUT_SECONDS
            )
        except subprocess.TimeoutExpired:
            return [], f"the NVIDIA driver did not answer in {_DRIVER_TIMEOUT_SECONDS} s"
        if done.returncode:
            return [], done.stderr.strip().rpartition("\n")[2] or "the NVIDIA driver crashed"
        return [Gpu(**gpu) for gpu in json.loads(done.stdout)], None
