"""Where launches run: this machine, or several nodes that act as one."""

import math
import platform
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Protocol

from pytest_hwbench.case import Case
from pytest_hwbench.hardware.leases import lease
from pytest_hwbench.hardware.machine import AbsentHardware, Machine
from pytest_hwbench.hardware.telemetry import Monitor
from pytest_hwbench.processes.commands import CommandWorkers
from pytest_hwbench.processes.forked import ForkedWorkers
from pytest_hwbench.processes.inspection import HostMemory
from pytest_hwbench.processes.samples import Samples
from pytest_hwbench.processes.servers import ForkServer, ServerPool
from pytest_hwbench.processes.workers import Progress, Workers
from pytest_hwbench.records.measurement import Telemetry
from pytest_hwbench.simulator.gpus import SIMULATED_DRIVER, SimulatedGpus
from pytest_hwbench.worker.protocol import Order, Ready, Turn
from pytest_hwbench.workspace.side import Side


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """The hardware that a case would get."""

    device: str
    memory_bytes: int
    """Of an accelerator, or a rank's share of the host's."""
    cpu: str
    driver: str | None
    kernel: str
    hosts: tuple[str, ...]
    oversubscribed: bool
    most_ranks: int = 1
    """How many ranks all the visible devices of its kind would hold, on one node."""
    simulated: bool = False
    peak_flops: float | None = None
    """Of one device, at the case's precision."""


class RunningLaunch(Protocol):
    """One launch's ranks, wherever they are."""

    def run(self, order: Order | None, timeout: float, seconds: float = math.inf) -> Progress:
        """Wake the workers, until every rank has answered or `seconds` are over."""

    def pause(self) -> None: ...

    def collect(self, timeout: float) -> list[Ready]:
        """Wait for the end of every rank's set-up, then pause the workers."""

    def take_turn(self, order: Order, timeout: float) -> list[Turn]:
        """Wake the workers, have every rank take some steps, and put them back to rest."""

    def memory(self) -> HostMemory:
        """Of the node on which it takes most."""

    def take_samples(self) -> Samples:
        """The stacks that were sampled since the last call."""

    def held_back(self) -> list[str]:
        """The addresses that it has tried to upload to."""

    def last_output(self) -> str:
        """The end of what the workers have printed."""

    def close(self) -> None: ...


class Host(Protocol):
    """Where launches run: this machine, or a cluster."""

    def allocate(self, case: Case, oversubscribe: bool) -> Allocation:
        """Raises AbsentHardware if the case can't run here."""

    def reserve(self, case: Case, on_wait: Callable[[], None]) -> AbstractContextManager[list[str]]:
        """Hold a case's devices, and watch them. Launches run on what is held."""

    def preload(self, sides: list[Side], *, wait: bool = True, afresh: bool = False) -> None:
        """Start each side's fork server. `afresh` replaces one that is running."""

    def launch(self, side: Side, name: str) -> RunningLaunch:
        """`name` is what errors call its workers."""

    def telemetry(self, launched: RunningLaunch, turns: int) -> Telemetry | None:
        """What the devices reported during a launch's latest turns."""

    def close(self) -> None: ...


class LocalHost:
    """This machine, with its fork servers and the devices that it holds."""

    def __init__(self, machine: Machine, simulated: SimulatedGpus | None = None) -> None:
        self.machine = machine
        self._simulated = simulated
        self._servers = ServerPool()
        self._devices: tuple[str, ...] = ()
        self._host_cores: tuple[int, ...] = ()
        self._monitor: Monitor | None = None
        self._launches: list[Workers] = []

    def allocate(self, case: Case, oversubscribe: bool) -> Allocation:
        if self._simulated and case.nodes > 1:
            raise AbsentHardware("simulated GPUs are all on one node")
        pool = self.machine.pool_for(case, oversubscribe=oversubscribe)
        per_rank = self.machine.devices_needed(case) // case.local_world_size
        return Allocation(
            device=pool.name,
            memory_bytes=pool.memory_bytes
            // (1 if case.traits.is_accelerator else case.local_world_size),
            cpu=self.machine.cpu_model,
            driver=pool.driver,
            kernel=platform.release(),
            hosts=(platform.node(),),
            most_ranks=max(1, len(pool.ids) // per_rank),
            oversubscribed=self.machine.is_oversubscribed(case),
            simulated=pool.driver == SIMULATED_DRIVER,
            peak_flops=pool.card.peak_flops(case.precision) if pool.card else None,
        )

    @contextmanager
    def reserve(self, case: Case, on_wait: Callable[[], None]) -> Iterator[list[str]]:
        pool = self.machine.pool_for(case, oversubscribe=True)
        needed = self.machine.devices_needed(case)
        with ExitStack() as stack:
            devices = stack.enter_context(lease(pool, min(needed, len(pool.ids)), on_wait))
            self._devices = tuple(islice(cycle(devices), needed))
            self._host_cores, self._monitor = (), None
            if driver := case.traits.driver:
                self._host_cores = pool.cores_by_rank(devices)
                monitor = Monitor(driver, devices, self.machine.environ)
                self._monitor = stack.enter_context(closing(monitor))
            yield list(devices)

    def preload(self, sides: list[Side], *, wait: bool = True, afresh: bool = False) -> None:
        forked = [side for side in sides if not side.job.command]
        for server in [self._server_for(side, afresh=afresh) for side in forked]:
            if wait:
                server.wait_until_ready()

    def launch(self, side: Side, name: str) -> Workers:
        job = side.job  # One that names its devices has been given them by its caller.
        if not job.devices:
            job = replace(job, devices=self._devices, host_cores=self._host_cores)
        workers: Workers
        if job.command:
            workers = CommandWorkers(self._with_own_variables(replace(side, job=job)), name)
        else:
            job = replace(job, factory=None, arguments={}) if side.probes else job
            workers = ForkedWorkers(self._server_for(side), job, name)
        self._launches = [*(each for each in self._launches if not each.closed), workers]
        return workers

    def telemetry(self, launched: RunningLaunch, turns: int) -> Telemetry | None:
        if self._monitor is None:
            return None
        resident = [each for each in self._launches if not each.closed]
        [windows] = [each.windows[-turns:] for each in resident if each is launched]
        ours = {pid for each in resident for pid in each.pids}
        return self._monitor.summarize(windows, ours, len(resident) * len(self._devices))

    def close(self) -> None:
        self._servers.close()

    def _server_for(self, side: Side, *, afresh: bool = False) -> ForkServer:
        return self._servers.server_for(self._with_own_variables(side), afresh=afresh)

    def _with_own_variables(self, side: Side) -> Side:
        environ, traits = side.interpreter.environ, side.job.case.traits
        if side.job.command is None:  # A script chooses its own precision.
            environ = {k: v for k, v in environ.items() if k not in traits.precision_overrides}
        if self._simulated and traits.can_be_simulated:
            environ = self._simulated.cuda_environ(environ)
        return replace(side, interpreter=replace(side.interpreter, environ=environ))
