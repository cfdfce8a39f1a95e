"""The machines that a run's cases go to."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property

from pytest_hwbench.case import Case
from pytest_hwbench.devices.cuda.declared import parse_card
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.hardware.catalogue import models_of
from pytest_hwbench.hardware.machine import Machine
from pytest_hwbench.processes.cluster import Cluster
from pytest_hwbench.processes.counting_host import CountingHost
from pytest_hwbench.processes.host import Host, LocalHost
from pytest_hwbench.processes.servers import ServerPool
from pytest_hwbench.registry.devices import Card
from pytest_hwbench.scratch import scratch_folder
from pytest_hwbench.simulator.gpus import MAX_GPUS, SimulatedGpu, SimulatedGpus, parse_gpus

_GENERIC_COUNTS_ON = "a100"


@dataclass(frozen=True, kw_only=True)
class HostSettings:
    """What a run says of its machines."""

    threads: int = 1
    cards: tuple[str, ...] = ()
    simulate: str | None = None
    nodes: tuple[str, ...] = ()
    launcher: str | None = None
    count: bool = False
    """Whether work is counted, and nothing is timed."""
    launches: bool = True
    """If not, only the drivers are read, and a simulated card needs no torch."""


class Hosts(ExitStack):
    """This machine and the cluster. Each is opened on first use, and closed with this."""

    def __init__(self, settings: HostSettings | None = None) -> None:
        super().__init__()
        self.settings = settings or HostSettings()
        self.probe_errors: defaultdict[str, list[float]] = defaultdict(list)
        """By the kind of device, those of the cases that showed the machine to be slower."""
        self._counting_cards: dict[str, SimulatedGpus] = {}
        self._servers = ServerPool()

    def __exit__(self, *failure: object) -> bool | None:
        self._servers.close()  # Before the simulated cards' folders go.
        return super().__exit__(*failure)  # type: ignore[arg-type]

    def host_for(self, case: Case, memory_gib: int | None = None) -> Host:
        """A count takes a card with at least `memory_gib`, if its family has one."""
        if self.settings.count:
            cards = self._cards_to_count_on(case, memory_gib or 0)
            return CountingHost(Machine(self.settings.threads), self._servers, cards)
        return self._cluster if case.nodes > 1 and not self.settings.simulate else self.local

    @property
    def machine(self) -> Machine:
        return self.local.machine

    def models_for(self, case: Case) -> dict[str, Card]:
        """The cards that a GPU case can be counted on, in the order of preference."""
        generic = case.traits.is_generic
        chosen = {x.name: x.card for x in self._gpus if generic or x.card.family == case.device}
        family = next(iter(chosen.values())).family if chosen else case.device
        return chosen | models_of(_GENERIC_COUNTS_ON if generic and not chosen else family)

    def _cards_to_count_on(self, case: Case, memory_gib: int) -> SimulatedGpus | None:
        if not case.traits.can_be_simulated:
            return None
        models = self.models_for(case)
        name = next((x for x in models if models[x].memory_gib >= memory_gib), list(models)[-1])
        if name not in self._counting_cards:
            gpus = [SimulatedGpu(name=name, card=models[name])] * MAX_GPUS
            with _blaming("--hw-count"):
                self._counting_cards[name] = self._simulated(gpus)
        return self._counting_cards[name]

    def _simulated(self, gpus: list[SimulatedGpu]) -> SimulatedGpus:
        simulated = SimulatedGpus(gpus, self.enter_context(scratch_folder()))
        if self.settings.launches:
            simulated.build()
        return simulated

    @cached_property
    def _declared(self) -> dict[str, Card]:
        with _blaming("--hw-card"):
            return dict(map(parse_card, self.settings.cards))

    @cached_property
    def _gpus(self) -> list[SimulatedGpu]:
        declared, text = self._declared, self.settings.simulate
        with _blaming("--hw-simulate"):
            return parse_gpus(text, declared) if text else []

    @cached_property
    def local(self) -> LocalHost:
        simulated = environ = None
        if self._gpus:
            with _blaming("--hw-simulate"):
                simulated = self._simulated(self._gpus)
            environ = simulated.nvml_environ(os.environ)
            environ.pop("CUDA_VISIBLE_DEVICES", None)  # It speaks of the real cards.
        machine = Machine(self.settings.threads, cards=self._declared, environ=environ)
        return self.enter_context(closing(LocalHost(machine, simulated)))

    @cached_property
    def _cluster(self) -> Host:
        cluster = Cluster(self.settings.nodes, self.settings.launcher, self.settings.threads)
        return self.enter_context(closing(cluster))


@contextmanager
def _blaming(flag: str) -> Iterator[None]:
    try:
        yield
    except HwbenchError as error:
        raise HwbenchError(f"{flag}: {error}") from None
