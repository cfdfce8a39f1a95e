"""`hwbench health`: every host examines itself, and then pairs of hosts test their links."""

import platform
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pytest_hwbench.engine.hosts import Hosts, HostSettings
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.health.blame import diagnose_fleet
from pytest_hwbench.health.examination import (
    LOAD_SECONDS,
    Examination,
    Examiner,
    Speeds,
    case_for,
    checking,
    examine_node,
    schedule,
)
from pytest_hwbench.health.records import HealthReport, HostSamples, PastStore, Sampled
from pytest_hwbench.health.slowness import rounds_needed
from pytest_hwbench.processes.cluster import Cluster
from pytest_hwbench.processes.workers import WorkerError
from pytest_hwbench.worker.protocol import Order

_PARTS_PER_HOST = 64
"""More than most hosts have. A host with more only gets wider intervals."""
_STAGES = 4
"""A host's import, devices, collectives and disk may each take as long as the timeout."""

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class HealthRequest:
    """What to examine, and for how long."""

    hosts: HostSettings
    backend: str | None = None
    seconds: float | None = None
    timeout: float = 120.0
    threshold: float | None = None
    data: str = "synthetic"
    past: Path | None = None
    """The folder that keeps each host's earlier speeds."""
    forget_past: bool = False


def examine(
    request: HealthRequest, show: Callable[[str], None] = lambda text: None
) -> HealthReport:
    names = request.hosts.nodes
    asked = Examination(
        name=platform.node(),
        backend=request.backend,
        seconds=request.seconds,
        rounds=rounds_needed(_PARTS_PER_HOST * max(1, len(names))),
        timeout=request.timeout,
        data=request.data,
    )
    if names:
        with closing(_Fleet(request, asked, show)) as fleet:
            found, links, rounds = fleet.run()
    else:
        with Hosts(request.hosts) as hosts:
            found, links, rounds = [Examiner(hosts.local, asked, show).run()], [], 0
    parts = [part for host in found for part in host.parts] + links
    simulated = any(host.simulated for host in found)
    store = None
    past = {}
    if request.past and not simulated:  # Simulated speeds never mix with measured ones.
        store = PastStore(request.past)
        if not request.forget_past:
            past = store.load({part.host for part in parts})
    report = diagnose_fleet(parts, past, request.threshold)
    notes = report.notes
    if store:
        try:
            store.add(report, past)
        except HwbenchError as error:  # As in a prolog that has no home to write in.
            notes = [*notes, f"These speeds were not kept for the next run: {error}."]
    return report.model_copy(update={"simulated": simulated, "link_rounds": rounds, "notes": notes})


class _Fleet:
    """The hosts of `--hw-hosts`. One that fails is reported, and the others go on."""

    def __init__(
        self, request: HealthRequest, asked: Examination, show: Callable[[str], None]
    ) -> None:
        self._names = request.hosts.nodes
        self._asked = asked
        self._show = show
        self._cluster = Cluster(self._names, request.hosts.launcher, 1, patience=request.timeout)
        self._threads = ThreadPoolExecutor(len(self._names))

    def close(self) -> None:
        self._cluster.hang_up()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._cluster.close()

    def run(self) -> tuple[list[HostSamples], list[Sampled], int]:
        """Each host's samples, those of the links, and how many rounds the links took."""
        found = self._at_once("hosts examined", self._host, [(name,) for name in self._names])
        working = {
            name: host.backend
            for name, host in zip(self._names, found, strict=True)
            if not any(part.error for part in host.parts)
        }
        names, links = list(working), []
        rounds = schedule(len(names))
        for index, pairs in enumerate(rounds, 1):
            jobs = []
            for first, second in pairs:
                one, other = names[first], names[second]
                # Hosts with different kinds of device share only their CPUs.
                backend = working[one] if working[one] == working[other] else "cpu"
                jobs.append((one, other, backend))
            what = f"pairs tested in round {index} of {len(rounds)}"
            links += self._at_once(what, self._link, jobs)
        return found, links, len(rounds)

    def _at_once(
        self, what: str, work: Callable[..., T], jobs: Sequence[tuple[str, ...]]
    ) -> list[T]:
        futures = [self._threads.submit(work, *job) for job in jobs]
        self._show(f"0 of {len(jobs):,} {what}")
        for done, _ in enumerate(as_completed(futures), 1):
            self._show(f"{done:,} of {len(jobs):,} {what}")
        return [future.result() for future in futures]

    def _host(self, name: str) -> HostSamples:
        asked = replace(self._asked, name=name)
        seconds = (asked.seconds or max(LOAD_SECONDS.values())) + _STAGES * asked.timeout
        try:
            return self._cluster.among(name).call(examine_node, seconds, asked=asked)
        except HwbenchError as error:
            part = Sampled(kind="host", host=name, name=name, model="", **_failure(error))
            return HostSamples(backend="", parts=[part])

    def _link(self, one: str, other: str, backend: str) -> Sampled:
        pair = self._cluster.among(one, other)
        case = case_for(backend, world_size=2, nodes=2)
        side = checking(case, "link")
        speeds = Speeds()
        failure = {}
        try:
            with ExitStack() as stack:
                stack.enter_context(pair.reserve(case, lambda: None))
                pair.preload([side])
                launched = stack.enter_context(closing(pair.launch(side, "their worker")))
                launched.collect(self._asked.timeout)
                for _ in range(self._asked.rounds):
                    turns = launched.take_turn(Order(steps=1), self._asked.timeout)
                    slower = min(turns, key=lambda turn: turn.recorded["all_reduce"].last)
                    speeds.add(slower, scale=2)  # A rank records its own share, of two.
        except HwbenchError as error:
            speeds, failure = Speeds(), _failure(error)
        return Sampled(
            kind="link",
            host="",
            name=f"{one} <-> {other}",
            model=f"between two hosts, for {backend}",
            ends=(one, other),
            samples=speeds.samples,
            units=speeds.units,
            **failure,
        )


def _failure(error: HwbenchError) -> dict[str, Any]:
    if isinstance(error, WorkerError):
        return {"error": error.summary, "hung": bool(error.stalled_seconds)}
    return {"error": str(error)}
