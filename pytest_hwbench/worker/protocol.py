"""What the pytest process and the workers say to each other: JSON, one message a line.

A rank is sent `{"steps": n}`, and answers with messages whose `kind` is:

started    its `pid`
ready      set-up is over
turn       the steps it was asked for (see `Turn`)
compiling  `active` says whether a compilation began or ended
error      `message`, and `crowded` if the device had no room for it

A launch's keeper sends `started` with its `pid`, and `exited` with a `rank` and its `code`.
"""

import json
import socket
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict

from pytest_hwbench.case import Case

VERSION = 1
MAX_JOB_BYTES = 64 * 1024


@dataclass(frozen=True, kw_only=True)
class Factory:
    """Where to find a module-level function."""

    module: str
    name: str
    file: str


@dataclass(frozen=True, kw_only=True)
class Job:
    """One launch's work: a factory's training or, with no factory, the machine probes."""

    case: Case
    factory: Factory | None
    arguments: dict[str, Any] = field(default_factory=dict)
    threads: int = 1
    devices: tuple[str, ...] = ()
    """GPU UUIDs, or `threads` CPU core numbers for each rank."""
    added_work: int = 0
    """Matrix products added to each step, by `hwbench calibrate`."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Job":
        fields = json.loads(text)
        fields["case"] = Case(**fields["case"])
        fields["factory"] = fields["factory"] and Factory(**fields["factory"])
        fields["devices"] = tuple(fields["devices"])
        return cls(**fields)


class Turn(TypedDict):
    """One rank's account of a turn. Each list has an entry a step."""

    ends: list[float]
    """Seconds from the start of the turn to the end of the step."""
    losses: list[float]
    samples: list[int]
    tokens: list[int | None]
    flops: list[float | None]
    skipped: list[bool]
    peak_memory_bytes: int
    threads: int


class Channel:
    """A worker's end of its connection to the pytest process."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._lines = self._socket.makefile("rb")

    def send(self, kind: str, /, **fields: Any) -> None:
        self._socket.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def next_turn(self) -> int:
        """Wait for the next turn, and return its number of steps."""
        return int(json.loads(self._lines.readline())["steps"])
