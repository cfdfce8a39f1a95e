"""Several nodes as one host. They need the same paths, as on a shared file system."""

import copy
import itertools
import json
import math
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar, get_type_hints

from pydantic import TypeAdapter

from pytest_hwbench.case import Case
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.hardware.machine import AbsentHardware
from pytest_hwbench.hardware.telemetry import combine
from pytest_hwbench.processes import agent
from pytest_hwbench.processes.host import Allocation, RunningLaunch
from pytest_hwbench.processes.inspection import HostMemory
from pytest_hwbench.processes.nodes import Node, ask, launcher_command
from pytest_hwbench.processes.samples import Samples, merged
from pytest_hwbench.processes.workers import PREPARATION_TIMEOUT_SECONDS, Progress, of_kind
from pytest_hwbench.records.measurement import Telemetry
from pytest_hwbench.worker.protocol import Order, Ready, Turn
from pytest_hwbench.workspace.side import Side

DEFAULT_LAUNCHER = "ssh -o BatchMode=yes -o ServerAliveInterval=5 {host} {command}"
_TIMEOUT_SECONDS = 120

T = TypeVar("T")


class Cluster:
    """The nodes of `--hw-hosts`, each reached through its agent."""

    def __init__(
        self,
        hosts: Sequence[str],
        launcher: str | None,
        threads: int,
        *,
        patience: float = _TIMEOUT_SECONDS,
    ) -> None:
        """`patience` is the seconds that a node has to start its agent."""
        self._patience = patience
        self._hosts = hosts
        self._launcher = launcher or DEFAULT_LAUNCHER
        variables = {k: v for k, v in os.environ.items() if k in agent.SHARED_VARIABLES}
        caller = json.dumps({"host": platform.node(), "variables": variables})
        self._command = [sys.executable, "-P", "-m", agent.__name__, str(threads), caller]
        self._agents: dict[str, Node] = {}
        self._held: list[Node] = []
        self._launches = itertools.count()

    def among(self, *hosts: str) -> "Cluster":
        """Some of the nodes, through the same agents. Parts that share no node can work at once."""
        part = copy.copy(self)
        part._hosts = hosts
        return part

    def call(self, function: Callable[..., T], timeout: float, **arguments: Any) -> T:
        """Run `function(host, check_in, **arguments)` on the first node, which imports it by name.

        `host` is that node's `LocalHost`. `check_in()` raises once the caller has given up. The
        arguments and the result travel as JSON, and are rebuilt from the function's annotations.
        """
        request = {"function": f"{function.__module__}:{function.__name__}", "arguments": arguments}
        [result] = ask("call", {self._nodes(1)[0]: request}, timeout)
        adapter: TypeAdapter[T] = TypeAdapter(get_type_hints(function)["return"])
        return adapter.validate_python(result)

    def hang_up(self) -> None:
        """Tell every agent to end, without waiting for any."""
        for node in list(self._agents.values()):
            node.hang_up()

    def allocate(self, case: Case, oversubscribe: bool) -> Allocation:
        nodes = self._nodes(case.nodes)
        found, lacks = [], []
        for node in nodes:
            try:
                found += _ask_all([node], "allocate", case=case, oversubscribe=oversubscribe)
            except AbsentHardware as error:
                lacks.append(error)
        if lacks:  # If only some nodes lack a device, those are broken.
            raise HwbenchError(f"a case's nodes must be alike: {lacks[0]}") if found else lacks[0]
        hosts = tuple(node.host for node in nodes)
        allocations: list[Allocation] = [replace(each, hosts=hosts) for each in found]
        kinds = [f"{allocation.device} with {allocation.cpu}" for allocation in allocations]
        if len(set(kinds)) > 1:
            listed = "; ".join(
                f"{host} has {kind}" for host, kind in zip(hosts, kinds, strict=True)
            )
            raise HwbenchError(f"a case's nodes must be alike: {listed}")
        return replace(
            allocations[0],
            oversubscribed=any(allocation.oversubscribed for allocation in allocations),
        )

    @contextmanager
    def reserve(self, case: Case, on_wait: Callable[[], None]) -> Iterator[list[str]]:
        self._held = self._nodes(case.nodes)
        try:
            on_wait()
            devices = {}
            # In one order for every run, so that two never hold half of each other's nodes.
            for node in sorted(self._held, key=lambda node: node.host):
                [devices[node]] = ask("reserve", {node: {"case": case}}, None, on_wait)
            yield [device for node in self._held for device in devices[node]]
        finally:
            _tell_living(self._held, "release")

    def preload(self, sides: list[Side], *, wait: bool = True, afresh: bool = False) -> None:
        nodes = self._nodes(sides[0].job.case.nodes)
        request = {"sides": sides, "wait": wait, "afresh": afresh}
        ask("preload", dict.fromkeys(nodes, request), PREPARATION_TIMEOUT_SECONDS)

    def launch(self, side: Side, name: str) -> "_ClusterLaunch":
        first = self._held[0]
        [port] = _ask_all([first], "free_port")
        launched = _ClusterLaunch(self._held, next(self._launches))
        job = replace(side.job, rendezvous=f"{first.host.rpartition('@')[2]}:{port}")
        requests = {
            node: {
                "launch": launched.number,
                "side": replace(side, job=replace(job, node=index)),
                "name": name,
            }
            for index, node in enumerate(self._held)
        }
        ask("launch", requests, _TIMEOUT_SECONDS)
        return launched

    def telemetry(self, launched: RunningLaunch, turns: int) -> Telemetry | None:
        assert isinstance(launched, _ClusterLaunch)
        found = _ask_all(self._held, "telemetry", launch=launched.number, turns=turns)
        return combine(found)

    def close(self) -> None:
        self.hang_up()
        while self._agents:
            self._agents.popitem()[1].close()

    def _nodes(self, count: int) -> list[Node]:
        """The first hosts' agents. A lost one is started again, so the next case can run."""
        if count > len(self._hosts):
            named = f"only {len(self._hosts)}" if self._hosts else "no"
            raise AbsentHardware(f"--hw-hosts names {named} nodes")
        started = []
        for host in self._hosts[:count]:
            if host in self._agents and self._agents[host].lost:
                self._agents.pop(host).close()
            if host not in self._agents:
                command = launcher_command(self._launcher, host, self._command)
                started.append(self._agents.setdefault(host, Node(host, command)))
        versions = ask("version", {node: {} for node in started}, self._patience)
        for node, version in zip(started, versions, strict=True):
            if version != agent.VERSION:
                node.lost = True
                raise HwbenchError(f"node {node.host} has another release of pytest-hwbench")
        return [self._agents[host] for host in self._hosts[:count]]


class _ClusterLaunch:
    """One launch's ranks, on all its nodes."""

    def __init__(self, nodes: list[Node], number: int) -> None:
        self.number = number
        self._nodes = nodes
        self._latest: dict[Node, Progress] = {}

    def run(self, order: Order | None, timeout: float, seconds: float = math.inf) -> Progress:
        # A node that has answered waits for the others. Each agent times its own ranks.
        due = [node for node in self._nodes if order or not self._has_answered(node)]
        request = {"launch": self.number, "order": order, "timeout": timeout, "seconds": seconds}
        self._latest.update(zip(due, ask("run", dict.fromkeys(due, request), None), strict=True))
        found = list(self._latest.values())
        answers = []
        if all(map(self._has_answered, self._nodes)):
            answers = [answer for node in self._nodes for answer in self._latest[node].answers]
            self._latest = {}
        endings = [each.ending_seconds for each in found if each.ending_seconds is not None]
        return Progress(
            answers=answers,
            seconds=max(each.seconds for each in found),
            ending_seconds=max(endings, default=None),
            is_over=all(each.is_over for each in found),
            is_idle=all(each.is_idle for each in found),
            waits_outside=any(each.waits_outside for each in found),
            has_outsiders=any(each.has_outsiders for each in found),
            compilations=max(each.compilations for each in found),
        )

    def pause(self) -> None:
        self._ask("pause")

    def collect(self, timeout: float) -> list[Ready]:
        return of_kind(Ready, self._paused_after(None, timeout), "a node")

    def take_turn(self, order: Order, timeout: float) -> list[Turn]:
        return of_kind(Turn, self._paused_after(order, timeout), "a node")

    def memory(self) -> HostMemory:
        found: list[HostMemory] = self._ask("memory")
        return max(found, key=lambda each: each.bytes)

    def take_samples(self) -> Samples:
        found: list[Samples] = self._ask("take_samples")
        ranks = [rank for node in found for rank in node.ranks]
        return Samples(ranks, merged(stack for node in found for stack in node.others))

    def held_back(self) -> list[str]:
        return [address for node in self._ask("held_back") for address in node]

    def last_output(self) -> str:
        return "\n".join(filter(None, self._ask("last_output")))

    def close(self) -> None:
        _tell_living(self._nodes, "end", launch=self.number)

    def _has_answered(self, node: Node) -> bool:
        return node in self._latest and bool(self._latest[node].answers)

    def _paused_after(self, order: Order | None, timeout: float) -> list[Ready | Turn]:
        answers = self.run(order, timeout).answers
        self.pause()  # Only now, since one node's ranks may need another's to finish.
        return answers

    def _ask(self, name: str) -> list[Any]:
        return _ask_all(self._nodes, name, launch=self.number)


def _ask_all(nodes: list[Node], name: str, **arguments: Any) -> list[Any]:
    return ask(name, dict.fromkeys(nodes, arguments), _TIMEOUT_SECONDS)


def _tell_living(nodes: list[Node], name: str, **arguments: Any) -> None:
    with suppress(HwbenchError):
        _ask_all([node for node in nodes if not node.lost], name, **arguments)
