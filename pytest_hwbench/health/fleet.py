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
    case_for,
    checking,
    examine_node,
    schedule,
)
from pytest_hwbench.health.records import HealthReport, HostSamples, PastStore, Sampled
from pytest_hwbench.health.slowness import rounds_needed
from pytest_hwbench.processes.cluster import Cluster
from pytest_hwbench.processes.workers import WorkerError
from pytest_hwbench.registry.devices import DEVICES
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
    quick: bool = False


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
        quick=request.quick,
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
    # Simulated speeds never mix with measured ones.
    if request.past and not (simulated or request.quick):
        store = PastStore(request.past)
        if not request.forget_past:
            past = store.load({part.host for part in parts})
    report = diagnose_fleet(parts, past, request.threshold)
    notes = report.notes
    if request.quick:
        notes = [*notes, "Nothing was timed, so only what a driver knows could be found."]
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
            name: host
            for name, host in zip(self._names, found, strict=True)
            if not (self._asked.quick or any(part.error for part in host.parts))
        }
        names, links = list(working), []
        rounds = schedule(len(names))
        for index, pairs in enumerate(rounds, 1):
            jobs = []
            for first, second in pairs:
                one, other = names[first], names[second]
                jobs.append((one, other, *_in_common(working[one], working[other])))
            what = f"pairs tested in round {index} of {len(rounds)}"
            links += [link for each in self._at_once(what, self._links, jobs) for link in each]
        return found, links, len(rounds)

    def _at_once(
        self, what: str, work: Callable[..., T], jobs: Sequence[tuple[Any, ...]]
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

    def _links(self, one: str, other: str, backend: str, devices: int) -> list[Sampled]:
        """One for each device of a host, since each may have a network card of its own."""
        pair = self._cluster.among(one, other)
        case = case_for(backend, world_size=2 * devices, nodes=2)
        side = checking(case, "link")
        speeds: list[list[float]] = [[] for _ in range(devices)]
        failure = {}
        try:
            with ExitStack() as stack:
                stack.enter_context(pair.reserve(case, lambda: None))
                pair.preload([side])
                launched = stack.enter_context(closing(pair.launch(side, "their worker")))
                launched.collect(self._asked.timeout)
                for _ in range(self._asked.rounds):
                    turns = launched.take_turn(Order(steps=1), self._asked.timeout)
                    for index, own in enumerate(speeds):
                        ends = turns[index::devices]
                        own.append(min(x.recorded[f"pair_{index}"].last for x in ends))
        except HwbenchError as error:
            speeds, failure = [[]], _failure(error)
        return [
            Sampled(
                kind="link",
                host="",
                name=f"{one} <-> {other}",
                model=f"between two hosts, for {backend}",
                ends=(one, other),
                through=f"{backend}:{index}" if speeds[1:] else None,
                samples={"all_reduce": own} if own else {},
                units={"all_reduce": "B/s"},
                **failure,
            )
            for index, own in enumerate(speeds)
        ]


def _in_common(one: HostSamples, other: HostSamples) -> tuple[str, int]:
    """The back end that two hosts can talk through, and how many of its devices to test."""
    if one.backend != other.backend:
        return "cpu", 1
    counts = [sum(part.is_device for part in host.parts) for host in (one, other)]
    return one.backend, min(counts) if DEVICES[one.backend].has_peer_links else 1


def _failure(error: HwbenchError) -> dict[str, Any]:
    if isinstance(error, WorkerError):
        return {"error": error.summary, "hung": bool(error.stalled_seconds)}
    return {"error": str(error)}
