"""One node of a cluster: does what the pytest process asks, in JSON lines on stdin and stdout.

The cluster's launcher starts it. When stdin ends, so does all that it started.
"""

import json
import os
import platform
import select
import signal
import sys
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from typing import Any

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.hardware.machine import AbsentHardware, Machine
from pytest_hwbench.launch.side import Side
from pytest_hwbench.launch.station import LocalStation
from pytest_hwbench.launch.workers import WorkerError, Workers
from pytest_hwbench.worker.protocol import VERSION, Job, Order, free_port

PREFIX = b"hwbench-agent: "
"""Marks an answer among whatever a launcher or a login script prints."""

SHARED_VARIABLES = ("HWBENCH_LOCK_DIR", "CUDA_VISIBLE_DEVICES", "NEURON_RT_VISIBLE_CORES")
"""What ssh would drop. The visible devices hold only on pytest's own host."""

# Workers get the pytest process's environment, but for what describes the node.
_NODE_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "GLOO_SOCKET_IFNAME",
    "HOSTNAME",
    "NCCL_SOCKET_IFNAME",
    "OMPI_",
    "PMI",
    "SLURM_",
    "TMPDIR",
)


class Agent:
    """Its public methods are the requests."""

    def __init__(self, station: LocalStation) -> None:
        self._station = station
        self._held = ExitStack()
        self._launches: dict[int, Workers] = {}

    def version(self) -> int:
        return VERSION

    def seat(self, job: str, oversubscribe: bool) -> dict[str, Any]:
        return asdict(self._station.seat(Job.from_json(job).case, oversubscribe))

    def reserve(self, job: str) -> list[str]:
        case = Job.from_json(job).case
        return self._held.enter_context(self._station.reserve(case, _give_up_if_asked))

    def release(self) -> None:
        for launch in list(self._launches):
            self.end(launch)
        self._held.close()

    def preload(self, sides: list[dict[str, Any]], wait: bool) -> None:
        self._station.preload(list(map(_side, sides)), wait=wait)

    def free_port(self) -> int:
        return free_port()

    def launch(self, launch: int, side: dict[str, Any], name: str) -> None:
        self._launches[launch] = self._station.launch(_side(side), name)
        self._launches[launch].give_up_on(sys.stdin.fileno())

    def answers(self, launch: int, order: Order | None, timeout: float) -> dict[str, Any]:
        workers = self._launches[launch]
        if order:
            workers.send(order)
        return {"answers": workers.answers(timeout), "compilations": workers.compilations}

    def pause(self, launch: int) -> None:
        self._launches[launch].pause()

    def last_output(self, launch: int) -> str:
        return self._launches[launch].last_output()

    def telemetry(self, launch: int, turns: int) -> dict[str, Any] | None:
        found = self._station.telemetry(self._launches[launch], turns)
        return found.model_dump() if found else None

    def end(self, launch: int) -> None:
        if launch in self._launches:
            self._launches.pop(launch).close()


def _side(fields: dict[str, Any]) -> Side:
    side = Side.from_fields(fields)
    # A name that the launcher does not set here, such as an interface's, still comes from pytest.
    own = {k: v for k, v in os.environ.items() if k.startswith(_NODE_VARIABLES)}
    return replace(side, site=replace(side.site, environ=side.site.environ | own))


def _give_up_if_asked() -> None:
    if select.select([sys.stdin], [], [], 0)[0]:
        raise HwbenchError("the wait for devices was called off")


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    caller = json.loads(sys.argv[2])
    shared = SHARED_VARIABLES if caller["host"] == platform.node() else SHARED_VARIABLES[:1]
    for name in caller["variables"].keys() & shared:
        os.environ.setdefault(name, caller["variables"][name])
    # Unbuffered, so that a request that follows another still makes the descriptor readable.
    requests = os.fdopen(sys.stdin.fileno(), "rb", 0, closefd=False)
    with closing(LocalStation(Machine(int(sys.argv[1])))) as station, ExitStack() as stack:
        agent = Agent(station)
        stack.callback(agent.release)
        for request in map(json.loads, requests):
            answer = {"number": request["number"]}
            try:
                answer["value"] = getattr(agent, request["name"])(**request["arguments"])
            except HwbenchError as error:
                answer["error"] = {
                    "message": str(error),
                    "absent": isinstance(error, AbsentHardware),
                    "crowded": isinstance(error, WorkerError) and error.crowded,
                    "died": isinstance(error, WorkerError) and error.died,
                }
            sys.stdout.buffer.write(b"\n" + PREFIX + json.dumps(answer).encode() + b"\n")
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
