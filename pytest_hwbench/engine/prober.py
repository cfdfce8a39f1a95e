"""The probes' processes, which show how fast the machine is at the moment."""

from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import fmean

from pytest_hwbench.processes.host import Host
from pytest_hwbench.processes.workers import PREPARATION_TIMEOUT_SECONDS
from pytest_hwbench.worker.protocol import Order
from pytest_hwbench.workspace.side import Side

_PROBE_TIMEOUT_SECONDS = 300
_PROBE_TURNS_APART = 20


class Prober:
    """The probes' processes, on the same devices as a side's."""

    def __init__(self, side: Side, host: Host) -> None:
        compiles = side.job.case.static_shapes
        self._timeout = PREPARATION_TIMEOUT_SECONDS if compiles else _PROBE_TIMEOUT_SECONDS
        job = replace(side.job, command=None, whole=False, sampled=False)
        self._workers = host.launch(replace(side, job=job, probes=True), "the probes' process")
        self._seconds: dict[str, list[float]] = defaultdict(list)

    @classmethod
    def started(cls, side: Side, host: Host, stack: ExitStack) -> "Prober":
        prober = stack.enter_context(closing(cls(side, host)))
        prober._workers.collect(prober._timeout)
        return prober

    @classmethod
    def run_apart(cls, side: Side, host: Host) -> "Prober":
        """Probe devices that a launch has just left."""
        with ExitStack() as stack:
            prober = cls.started(side, host, stack)
            for _ in range(_PROBE_TURNS_APART):
                prober.run()
        return prober

    def run(self) -> None:
        ranks = [turn.seconds for turn in self._workers.take_turn(Order(steps=1), self._timeout)]
        for name in ranks[0]:
            self._seconds[name].append(max(rank[name] for rank in ranks))

    def means(self) -> dict[str, float]:
        return {name: fmean(seconds) for name, seconds in self._seconds.items()}

    def close(self) -> None:
        self._workers.close()
