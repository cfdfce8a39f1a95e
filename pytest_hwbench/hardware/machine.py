"""This machine's devices, and which of them a case can use."""

import json
import os
import platform
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pytest_hwbench.case import Case
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.hardware.cores import physical
from pytest_hwbench.hardware.pool import Pool
from pytest_hwbench.precisions import precisions_of
from pytest_hwbench.registry.devices import DEVICES, Card, Device, Driver, drivers

_DRIVER_TIMEOUT_SECONDS = 60


class AbsentHardware(HwbenchError):
    """The machine lacks what a case needs."""


@dataclass(frozen=True, kw_only=True)
class Accelerator:
    """One device, as its driver describes it."""

    id: str
    name: str
    memory_bytes: int
    host_cores: list[int] = field(default_factory=list)
    capability: list[int] | None = None
    driver: str | None = None
    newest_cuda: int | None = None
    """The last major version of CUDA that the driver runs."""
    lost_peers: dict[str, str] = field(default_factory=dict)
    """What the driver said of each other device that it lists and can't reach."""


class Machine:
    """This host's CPU cores and accelerators."""

    def __init__(
        self,
        threads: int = 1,
        *,
        cards: Mapping[str, Card] = {},
        environ: Mapping[str, str] | None = None,
    ) -> None:
        """`cards` are the project's own models. `environ` is for the drivers' processes."""
        self.environ = environ
        self._cards = cards
        self._threads = threads
        self._found: dict[str, tuple[list[Accelerator], str | None]] = {}

    def devices_needed(self, case: Case) -> int:
        return case.local_world_size * (1 if case.traits.is_accelerator else self._threads)

    def is_oversubscribed(self, case: Case) -> bool:
        return not case.traits.is_accelerator and self.devices_needed(case) > len(self.cores.ids)

    def pool_for(self, case: Case, *, oversubscribe: bool = False) -> Pool:
        if self.is_oversubscribed(case) and not oversubscribe:
            raise AbsentHardware(
                f"this machine has only {len(self.cores.ids)} CPU cores: see --hw-oversubscribe"
            )
        count = 1 if self.is_oversubscribed(case) else self.devices_needed(case)
        pool = self.pool(case.device, count, case.precision)
        check_support(case, pool.card)
        return pool

    def pool(self, name: str, count: int, precision: str = "fp32") -> Pool:
        """The largest pool of a kind of device with this precision. It must hold `count`."""
        driver, pools = DEVICES[name].driver, self.pools(name)
        able = [x for x in pools if not x.capability or precision in precisions_of(x.capability)]
        if not able:
            raise AbsentHardware(f"{pools[0].name} has no {precision}")
        pool = max(able, key=lambda pool: len(pool.ids))
        unit = driver.unit.format(pool.name) if driver else "CPU cores"
        if len(pool.ids) < count:
            raise AbsentHardware(f"this machine has only {len(pool.ids)} {unit}")
        if pool.choose(pool.ids, count) is None:
            raise AbsentHardware(
                f"no run of {count} visible {unit} starts at a multiple of {count}"
            )
        return pool

    def pools(self, name: str) -> list[Pool]:
        """A kind of device, with a pool for each model of it."""
        device = DEVICES[name]
        if device.requires and not find_spec(device.requires):
            raise AbsentHardware(f"{device.requires.replace('_', '-')} is not installed")
        return self._accelerator_pools(device, device.driver) if device.driver else [self.cores]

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

    def accelerators(self, backend: str) -> tuple[list[Accelerator], str | None]:
        """The visible devices of a back end, or why there are none."""
        if backend not in self._found:
            driver = drivers()[backend]
            found, problem = _answer_of(driver, [driver.module], self.environ)
            self._found[backend] = [Accelerator(**each) for each in found or ()], problem
        return self._found[backend]

    def conditions(self, backend: str, ids: Sequence[str]) -> dict[str, dict[str, Any]]:
        """What the driver knows of each device's health. One that gave no answer is left out."""
        driver = drivers()[backend]
        if driver.conditions is None:
            return {device: {} for device in ids}
        return _answer_of(driver, [driver.conditions, *ids], self.environ)[0] or {}

    @cached_property
    def cores(self) -> Pool:
        # Last first, since the first cores serve most interrupts.
        cores = sorted(os.sched_getaffinity(0), reverse=True)
        firsts = list({physical(core): core for core in cores}.values())
        cores = [*firsts, *(core for core in cores if core not in firsts)]
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with suppress(OSError, ValueError):  # A container's limit, if there is one.
            memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return Pool(
            name="cpu",
            lock_prefix=None,
            ids=tuple(map(str, cores)),
            host_cores=tuple((core,) for core in cores),
            memory_bytes=memory,
        )

    def _accelerator_pools(self, device: Device, driver: Driver) -> list[Pool]:
        found, problem = self.accelerators(device.backend)
        cards = {**driver.cards, **self._cards}
        models = defaultdict(list)
        for accelerator in found:
            models[accelerator.name].append(accelerator)
        pools = [
            Pool(
                name=name,
                lock_prefix=driver.lock_prefix,
                aligned_runs=driver.aligned_runs,
                ids=tuple(each.id for each in alike),
                host_cores=tuple(tuple(each.host_cores) for each in alike),
                memory_bytes=alike[0].memory_bytes,
                driver=alike[0].driver,
                capability=tuple(alike[0].capability or ()),
                card=cards.get(name),
            )
            for name, alike in models.items()
            if device.is_generic
            or device.name == (cards[name].family if name in cards else driver.family_of(name))
        ]
        if not pools:
            raise AbsentHardware(problem or f"this machine has {', '.join(models) or 'no GPU'}")
        return pools


def check_support(case: Case, card: Card | None) -> None:
    """Refuse a case that this installation, or the card that it was given, can't run."""
    if case.layout.engine == "deepspeed" and not find_spec("deepspeed"):
        raise AbsentHardware("DeepSpeed is not installed; the `deepspeed` extra brings it")
    # A generic device's case learns only here which chip it has.
    family = card.family if card else case.device
    if reason := DEVICES[family].objection(case.precision, case.local_world_size, case.layout):
        raise AbsentHardware(reason)
    if card and card.world_sizes and case.local_world_size not in card.world_sizes:
        sizes = ", ".join(map(str, card.world_sizes))
        raise AbsentHardware(f"as it is set up, this {family} runs only {sizes} ranks on a node")


def _answer_of(
    driver: Driver, words: list[str], environ: Mapping[str, str] | None
) -> tuple[Any, str | None]:
    """The JSON that one of a driver's modules prints, or else why it gave none."""
    command, name = [sys.executable, "-P", "-m", *words], f"the {driver.vendor} driver"
    try:
        done = subprocess.run(
            command, env=environ, capture_output=True, text=True, timeout=_DRIVER_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return None, f"{name} did not answer in {_DRIVER_TIMEOUT_SECONDS} s"
    if done.returncode:
        return None, done.stderr.strip().rpartition("\n")[2] or f"{name} crashed"
    return json.loads(done.stdout), None
