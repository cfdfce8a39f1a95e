"""One node of a cluster: does what the host asks, in JSON lines on stdin and stdout.

The cluster's launcher starts it. When stdin ends, so does all that it started.
"""

import json
import os
import platform
import select
import signal
import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any

from pydantic import validate_call
from pydantic_core import to_jsonable_python

from pytest_hwbench import debug, redaction
from pytest_hwbench.case import Case
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.hardware.machine import AbsentHardware, Machine
from pytest_hwbench.processes.host import Allocation, LocalHost
from pytest_hwbench.processes.inspection import HostMemory
from pytest_hwbench.processes.samples import Samples
from pytest_hwbench.processes.workers import Progress, WorkerError, Workers
from pytest_hwbench.records.measurement import Telemetry
from pytest_hwbench.worker.protocol import Order, free_port
from pytest_hwbench.workspace.side import Side

VERSION = 6
"""Of the requests and answers below."""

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


@dataclass(frozen=True, kw_only=True)
class Request:
    """A call of one of an agent's methods."""

    number: int
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Fault:
    """Why a node could not do as asked."""

    message: str
    absent: bool = False
    crowded: bool = False
    died: bool = False
    lost: bool = False
    of_files: bool = False
    stalled_seconds: float | None = None
    summary: str = ""
    output: str = ""


@dataclass(frozen=True, kw_only=True)
class Reply:
    """What came of a request."""

    number: int | None = None
    value: Any = None
    error: Fault | None = None


def encoded(message: Request | Reply) -> bytes:
    return json.dumps(to_jsonable_python(message, inf_nan_mode="constants")).encode() + b"\n"


class Agent:
    """One node's part of a cluster. Its public methods are the requests."""

    def __init__(self, host: LocalHost) -> None:
        self._host = host
        self._held = ExitStack()
        self._launches: dict[int, Workers] = {}

    def version(self) -> int:
        return VERSION

    def allocate(self, case: Case, oversubscribe: bool) -> Allocation:
        return self._host.allocate(case, oversubscribe)

    def reserve(self, case: Case) -> list[str]:
        return self._held.enter_context(self._host.reserve(case, _give_up_if_asked))

    def release(self) -> None:
        for launch in list(self._launches):
            self.end(launch)
        self._held.close()

    def preload(self, sides: list[Side], wait: bool, afresh: bool) -> None:
        self._host.preload(list(map(_side, sides)), wait=wait, afresh=afresh)

    def call(self, function: str, arguments: dict[str, Any]) -> Any:
        """Run a function, given as `module:name`. See `Cluster.call`."""
        checked = validate_call(config={"arbitrary_types_allowed": True})(resolve_name(function))
        return checked(self._host, _give_up_if_asked, **arguments)

    def free_port(self) -> int:
        return free_port()

    def launch(self, launch: int, side: Side, name: str) -> None:
        self._launches[launch] = self._host.launch(_side(side), name)
        self._launches[launch].give_up_on(sys.stdin.fileno())

    def run(self, launch: int, order: Order | None, timeout: float, seconds: float) -> Progress:
        return self._launches[launch].run(order, timeout, seconds)

    def memory(self, launch: int) -> HostMemory:
        return self._launches[launch].memory()

    def take_samples(self, launch: int) -> Samples:
        return self._launches[launch].take_samples()

    def held_back(self, launch: int) -> list[str]:
        return self._launches[launch].held_back()

    def pause(self, launch: int) -> None:
        self._launches[launch].pause()

    def last_output(self, launch: int) -> str:
        return self._launches[launch].last_output()

    def telemetry(self, launch: int, turns: int) -> Telemetry | None:
        return self._host.telemetry(self._launches[launch], turns)

    def end(self, launch: int) -> None:
        if launch in self._launches:
            self._launches.pop(launch).close()


def _side(side: Side) -> Side:
    redaction.learn(
        side.interpreter.environ, side.job.arguments, side.job.command and side.job.command.words
    )
    # A name that the launcher does not set here, such as an interface's, still comes from pytest.
    own = {k: v for k, v in os.environ.items() if k.startswith(_NODE_VARIABLES)}
    return replace(
        side, interpreter=replace(side.interpreter, environ=side.interpreter.environ | own)
    )


def _give_up_if_asked() -> None:
    if select.select([sys.stdin], [], [], 0)[0]:
        raise HwbenchError("the request was called off")


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    debug.start_if_asked()
    caller = json.loads(sys.argv[2])
    shared = SHARED_VARIABLES if caller["host"] == platform.node() else SHARED_VARIABLES[:1]
    for name in caller["variables"].keys() & shared:
        os.environ.setdefault(name, caller["variables"][name])
    # Unbuffered, so that a request that follows another still makes the descriptor readable.
    requests = os.fdopen(sys.stdin.fileno(), "rb", 0, closefd=False)
    with closing(LocalHost(Machine(int(sys.argv[1])))) as host, ExitStack() as stack:
        agent = Agent(host)
        stack.callback(agent.release)
        methods = {x: validate_call(getattr(agent, x)) for x in vars(Agent) if x[0] != "_"}
        for request in (Request(**json.loads(line)) for line in requests):
            try:
                reply = Reply(value=methods[request.name](**request.arguments))
            except HwbenchError as error:
                fault = Fault(
                    message=str(error),
                    absent=isinstance(error, AbsentHardware),
                    crowded=isinstance(error, WorkerError) and error.crowded,
                    died=isinstance(error, WorkerError) and error.died,
                    of_files=isinstance(error, WorkerError) and error.of_files,
                    stalled_seconds=getattr(error, "stalled_seconds", None),
                    summary=getattr(error, "summary", ""),
                    output=getattr(error, "output", ""),
                )
                reply = Reply(error=fault)
            sys.stdout.buffer.write(b"\n" + PREFIX + encoded(replace(reply, number=request.number)))
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
