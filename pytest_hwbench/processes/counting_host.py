"""This machine as a place to count work: it holds no device, and simulates any GPU."""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from pytest_hwbench.case import Case
from pytest_hwbench.hardware.machine import AbsentHardware, Machine, check_support
from pytest_hwbench.processes.host import Allocation, LocalHost
from pytest_hwbench.processes.servers import ServerPool
from pytest_hwbench.records.counts import ANY_HOST
from pytest_hwbench.simulator.gpus import SIMULATED_DRIVER, SimulatedGpus
from pytest_hwbench.workspace.side import Side

_CARDS_IN_A_NODE = 8
_VARIABLES = {
    "HWBENCH_COUNTING": "1",
    # Or inductor would choose between ways to compute by their simulated times.
    "TORCHINDUCTOR_DETERMINISTIC": "1",
}


class CountingHost(LocalHost):
    """Runs counted launches on the CPU, or on one model of simulated card."""

    def __init__(self, machine: Machine, servers: ServerPool, cards: SimulatedGpus | None) -> None:
        super().__init__(machine, cards)
        self._servers = servers

    def allocate(self, case: Case, oversubscribe: bool) -> Allocation:
        gpu = self._simulated and self._simulated.gpus[0]
        on_cpu = case.traits.computes_in_caller
        if not gpu and (not on_cpu or case.nodes > 1):
            what = "CPU cases on several nodes" if on_cpu else case.device
            raise AbsentHardware(f"--hw-count can't count {what}")
        check_support(case, gpu.card if gpu else None)
        memory = gpu.card.memory_gib << 30 if gpu else self.machine.cores.memory_bytes
        if not gpu:  # Each of its ranks really computes.
            self.machine.pool_for(case, oversubscribe=oversubscribe)
        return Allocation(
            device=gpu.name if gpu else "cpu",
            memory_bytes=memory,
            cpu=ANY_HOST,
            driver=SIMULATED_DRIVER if gpu else None,
            kernel=platform.release(),
            hosts=(platform.node(),),
            oversubscribed=False,
            most_ranks=_CARDS_IN_A_NODE if gpu else 1,
            simulated=bool(gpu),
        )

    @contextmanager
    def reserve(self, case: Case, on_wait: Callable[[], None]) -> Iterator[list[str]]:
        self._devices = tuple(self._simulated.uuids if self._simulated else ())
        self._devices = self._devices[: case.local_world_size]
        yield []

    def _with_own_variables(self, side: Side) -> Side:
        interpreter = replace(side.interpreter, environ=side.interpreter.environ | _VARIABLES)
        return super()._with_own_variables(replace(side, interpreter=interpreter))
