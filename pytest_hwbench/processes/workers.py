"""The host's handle on one launch's processes on this machine, whoever started them."""

import json
import math
import os
import selectors
import shutil
import signal
import socket
import time
from abc import ABC, abstractmethod
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from pytest_hwbench.debug import log
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.processes import inspection
from pytest_hwbench.processes.inspection import HostMemory, Thread
from pytest_hwbench.processes.pauses import Pauses
from pytest_hwbench.processes.samples import SampleFiles, Samples
from pytest_hwbench.redaction import redact
from pytest_hwbench.scratch import DiskFull, check_room
from pytest_hwbench.worker import processes
from pytest_hwbench.worker.private import denials, uploads
from pytest_hwbench.worker.protocol import (
    STACK_SIGNAL,
    Alive,
    Compiling,
    Exited,
    Failed,
    Job,
    Message,
    Order,
    Ready,
    Started,
    Turn,
    shows_no_room,
)
from pytest_hwbench.worker.sampler import SAMPLES

PREPARATION_TIMEOUT_SECONDS = 3600
"""The longest wait for a compilation, or for real data to be fetched and prepared."""

_OUTPUT_BYTES = 6000
_TRACE = "hwbench-trace"
_SHOWN_STACKS = 8
_SHOWN_FRAMES = 8
_LONGEST_READ_SECONDS = 0.25

_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])

Answer = TypeVar("Answer", Ready, Turn)


class WorkerError(HwbenchError):
    """A launch failed, died or hung."""

    def __init__(
        self,
        message: str,
        *,
        crowded: bool = False,
        died: bool = False,
        stalled_seconds: float | None = None,
        of_files: bool = False,
        summary: str = "",
        output: str = "",
    ) -> None:
        super().__init__(message)
        self.summary = _one_line(redact(summary or message))
        """One line: who failed, and the last line of the cause."""
        self.output = redact(output)
        """The end of what the workers or their launcher printed."""
        self.crowded = crowded
        """Whether it might have worked with the device to itself."""
        self.died = died
        self.stalled_seconds = stalled_seconds
        """If it hung, how long it was waited for."""
        self.of_files = of_files
        """Whether its private files were the cause, and not the job: a full disk, or a refusal."""


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where a launch stands after it has run for a while. Its times leave out its pauses."""

    answers: list[Ready | Turn]
    """Every rank's, or none if some rank has yet to answer."""
    seconds: float
    """Since the launch began."""
    ending_seconds: float | None = None
    """Once the script has come to its end, the time since its last step."""
    is_over: bool = False
    """Whether a command's last process has exited."""
    is_idle: bool = False
    """Whether none of its threads can run, in the middle of its work."""
    waits_outside: bool = False
    """Whether a thread waits for something that would go on during a pause."""
    has_outsiders: bool = False
    """Whether some of its processes are not ours to pause, as srun's tasks are not."""
    compilations: int = 0
    """By torch.compile so far, on the rank that had most."""


@dataclass(eq=False)
class Peer:
    """The connection to a keeper, or to a process that is a rank or may become one."""

    connection: socket.socket
    rank: int | None = None
    pid: int | None = None
    pending: bytes = b""
    replies: deque[Ready | Turn] = field(default_factory=deque)
    is_compiling: bool = False
    compilations: int = 0


class Workers(ABC):
    """One launch's keeper and ranks. A subclass starts them, and says what their end means."""

    def __init__(self, job: Job, name: str, resources: ExitStack) -> None:
        """`name` is what errors call the workers. `resources` last until they are closed."""
        self.closed = False
        self.windows: list[tuple[float, float]] = []
        """When each turn began and ended."""
        self._job = job
        self._name = name
        self._resources = resources
        self._samples = SampleFiles(Path(job.folder, SAMPLES))
        self._selector = resources.enter_context(selectors.DefaultSelector())
        self._peers: list[Peer] = []
        self._ranks: list[Peer] = []
        """In their order. A command's are known only once they are all ready."""
        self._tree: processes.Tree | None = None
        self._pauses = Pauses()
        self._paused: set[int] = set()
        self._order: Order | None = None
        self._sent_at = time.monotonic()
        self._waited = self._waited_for_compiler = 0.0
        self._last_step_seconds: float | None = None
        self._give_up: int | None = None
        self._output = b""
        self._shows_no_room = False
        self._errors: list[tuple[Peer, Failed]] = []
        self._exit: Exited | None = None
        # A pipe, since /dev/stdout can't be opened on a socket.
        output, self._their_output = os.pipe()
        stream = resources.enter_context(os.fdopen(output, "rb", 0))
        self._selector.register(stream, selectors.EVENT_READ, self._read_output)
        self._keeper, self._their_keeper = self._connect()

    @property
    def pids(self) -> set[int]:
        """All the launch's processes but its keeper."""
        return self._tree.descendants() if self._tree else set()

    def last_output(self) -> str:
        return self._output.decode(errors="replace").strip()

    def give_up_on(self, descriptor: int) -> None:
        """End any wait for answers when a descriptor can be read."""
        self._give_up = descriptor

    def collect(self, timeout: float) -> list[Ready]:
        return self._paused_after(Ready, timeout)

    def take_turn(self, order: Order, timeout: float) -> list[Turn]:
        self.send(order)
        return self.end_turn(timeout)

    def end_turn(self, timeout: float) -> list[Turn]:
        return self._paused_after(Turn, timeout)

    def _paused_after(self, kind: type[Answer], timeout: float) -> list[Answer]:
        answers = self.run(None, timeout).answers
        self.pause()
        return of_kind(kind, answers, self._name)

    def send(self, order: Order) -> None:
        self._resume()
        self._order, self._sent_at = order, time.monotonic()
        self._waited = self._waited_for_compiler = 0.0
        self._pauses.forget_earlier()
        if order.trace:  # A rank's write to the real place would be private.
            order = replace(order, trace=f"{self._job.folder}/{_TRACE}")
        log.debug("tells %s: %s", self._name, order.to_json())
        for rank in self._ranks:
            self._tell(rank, order)

    def run(self, order: Order | None, timeout: float, seconds: float = math.inf) -> Progress:
        """Let the launch run until every rank has answered, but no longer than `seconds`.

        `timeout` is for the whole order, however many calls it takes. The next call wakes a
        launch that is paused, as one on a single node is once it has answered.
        """
        if order:
            self.send(order)
        self._resume()
        with ExitStack() as stack:
            if self._give_up is not None:
                self._selector.register(self._give_up, selectors.EVENT_READ, self._call_off)
                stack.callback(self._selector.unregister, self._give_up)
            try:
                self._wait(timeout, seconds)
            except WorkerError as error:
                self._blame_files(error)
                raise
        now = self._pauses.own_seconds(time.monotonic())
        answers = self._take_answers() if self._has_answered else []
        self._check_room()  # A job may go on after a write has failed, and be faster for it.
        is_at_rest = bool(answers) and self._last_step_seconds is None
        if is_at_rest and self._job.case.nodes == 1:
            self.pause()  # At once, or a loader would work ahead while its threads are looked at.
        pids = self._paused or self.pids
        threads = inspection.threads_of(pids, stopping=bool(self._paused))
        return Progress(
            answers=answers,
            seconds=now,
            ending_seconds=self._last_step_seconds and max(0.0, now - self._last_step_seconds),
            is_over=self._is_over,
            is_idle=not answers and all(thread.state != "R" for thread in threads),
            waits_outside=self._waits_outside(threads, pids, at_rest=is_at_rest),
            has_outsiders=self._has_outsiders,
            compilations=max((peer.compilations for peer in self._peers), default=0),
        )

    def pause(self) -> None:
        """Stop every process: resting threads would spin, and loaders would work ahead."""
        if self._paused:
            return
        while running := self._processes_to_pause() - self._paused:
            if not self._paused:
                self._pauses.begin()
            processes.send(running, signal.SIGSTOP)
            self._paused |= running

    def memory(self) -> HostMemory:
        return inspection.host_memory(self.pids, self._rank_pids)

    def take_samples(self) -> Samples:
        return self._samples.take(self._rank_pids)

    def held_back(self) -> list[str]:
        """The addresses that it has tried to upload to."""
        folder = self._job.held_back_folder
        return uploads.held_back(Path(folder)) if folder else []

    def close(self) -> None:
        """End every process of the launch."""
        self.closed = True
        deadline = time.monotonic() + 10
        while self._tree is None and not self._exit and time.monotonic() < deadline:
            self._read(0.1)
        if self._tree is not None:
            # Stopped, so that torchrun's agent doesn't react; alive, so that it adopts orphans.
            processes.send([self._tree.root], signal.SIGSTOP)
            self._tree.end_descendants()
            processes.send([self._tree.root], signal.SIGKILL)
        # Those that crashed were no longer in the tree.
        processes.remove_leftovers(peer.pid for peer in self._peers if peer.pid)
        self._resources.close()

    @abstractmethod
    def _failure(self) -> WorkerError | None:
        """What has gone wrong, if anything has."""

    @abstractmethod
    def _processes_to_pause(self) -> set[int]: ...

    @property
    def _is_over(self) -> bool:
        return False

    @property
    def _has_outsiders(self) -> bool:
        return False

    @property
    def _has_answered(self) -> bool:
        return bool(self._ranks) and all(rank.replies for rank in self._ranks)

    @property
    def _rank_pids(self) -> list[int]:
        return [rank.pid for rank in self._ranks if rank.pid]

    def _connect(self) -> tuple[Peer, int]:
        """A new peer, and the descriptor that its process is to get."""
        ours, theirs = socket.socketpair()
        return self._add_peer(ours), theirs.detach()

    def _add_peer(self, connection: socket.socket) -> Peer:
        peer = Peer(self._resources.enter_context(connection))
        self._peers.append(peer)
        self._selector.register(connection, selectors.EVENT_READ, lambda _: self._read_peer(peer))
        return peer

    def _tell(self, peer: Peer, order: Order) -> None:
        with suppress(OSError):  # The keeper says why a process is gone.
            peer.connection.sendall(order.to_json().encode() + b"\n")

    def _resume(self) -> None:
        if self._paused:
            self._pauses.end()
            processes.send(self._paused, signal.SIGCONT)
            self._paused = set()

    def _wait(self, timeout: float, seconds: float) -> None:
        while self._tree is None and not self._exit:  # Our own start is no time of the job's.
            self._read(_LONGEST_READ_SECONDS)
        deadline = time.monotonic() + seconds
        while True:
            if failure := self._failure():
                raise failure
            start = time.monotonic()
            if self._has_answered or self._is_over or start >= deadline:
                return
            if self._waited_for_compiler >= PREPARATION_TIMEOUT_SECONDS:
                raise self._hang(PREPARATION_TIMEOUT_SECONDS)
            if self._waited >= timeout and self._last_step_seconds is None:
                raise self._hang(timeout)
            is_compiling = any(peer.is_compiling for peer in self._peers)
            self._read(min(deadline - start, timeout, _LONGEST_READ_SECONDS))
            if is_compiling:
                self._waited_for_compiler += time.monotonic() - start
            else:
                self._waited += time.monotonic() - start

    def _take_answers(self) -> list[Ready | Turn]:
        answers = [rank.replies.popleft() for rank in self._ranks]
        turns = [answer for answer in answers if isinstance(answer, Turn)]
        own = self._pauses.own_seconds
        for turn in turns:  # A long turn may have been paused in the middle.
            turn.ends = [own(turn.began + end) - own(turn.began) for end in turn.ends]
        if any(turn.is_last for turn in turns):
            common = min(len(turn.ends) for turn in turns)  # Ranks may end a step apart.
            self._last_step_seconds = max(own(x.began) + [0, *x.ends][common] for x in turns)
        self.windows.append((self._sent_at, time.monotonic()))
        if self._order and self._order.trace:
            for file in Path(self._job.folder).glob(f"{_TRACE}.*"):
                shutil.move(file, self._order.trace + file.name.removeprefix(_TRACE))
        return answers

    def _waits_outside(self, threads: list[Thread], pids: set[int], *, at_rest: bool) -> bool:
        """`at_rest` is whether the ranks' main threads only wait for their next order."""
        parents, ranks = inspection.parents_of(pids), self._rank_pids
        # A launcher sleeps between looks at its ranks, and no step waits for that.
        launchers = set(parents.values())
        if ranks:
            above = {x for rank in ranks for x in inspection.ancestors_of(rank, parents)}
            launchers = above.difference(ranks)
        for thread in threads:
            is_resting = at_rest and thread.id in ranks
            if thread.pid not in launchers and not is_resting and thread.waits_outside():
                return True
        return False

    def _check_room(self, failure: str = "") -> None:
        try:
            check_room(Path(self._job.folder).parent, failure)
        except DiskFull as error:
            message = f"{error}\n{failure}".strip()
            raise WorkerError(
                message, of_files=True, summary=str(error), output=self.last_output()
            ) from None

    def _blame_files(self, error: WorkerError) -> None:
        if error.of_files:
            return
        self._check_room(str(error))
        if self._job.view and (hint := denials.hint(str(error), self._job.view)):
            error.args, error.of_files = (f"{error}\n{hint}",), True

    def _read(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            key.data(key)

    def _drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (remaining := deadline - time.monotonic()) > 0:
            self._read(remaining)

    def _call_off(self, _: selectors.SelectorKey) -> None:
        raise WorkerError("the launch was called off")

    def _read_output(self, key: selectors.SelectorKey) -> None:
        chunk = os.read(key.fd, 2**16)
        if not chunk:
            self._selector.unregister(key.fileobj)
        self._shows_no_room |= shows_no_room(chunk.decode(errors="replace"))
        self._output = (self._output + chunk)[-_OUTPUT_BYTES:]

    def _read_peer(self, peer: Peer) -> None:
        try:
            chunk = peer.connection.recv(2**16)
        except ConnectionError:
            chunk = b""
        if not chunk:
            self._selector.unregister(peer.connection)
            peer.is_compiling = False
            if peer is self._keeper:
                self._tree = None
                self._exit = self._exit or Exited(rank=self._first_rank, code=None)
        *lines, peer.pending = (peer.pending + chunk).split(b"\n")
        for line in lines:
            sender = "keeper" if peer is self._keeper else f"rank {peer.rank or 0}"
            log.debug("hears %s, %s: %s", self._name, sender, line.decode())
            try:
                message = _MESSAGE.validate_python(json.loads(line))
            except ValidationError as error:
                message = Failed(message=f"it sent a wrong message: {error}", crowded=False)
            self._receive(peer, message)

    def _receive(self, peer: Peer, message: Message) -> None:
        match message:
            case Started():
                peer.pid = message.pid
                if peer is self._keeper:
                    self._tree, self._pauses = processes.Tree(message.pid), Pauses()
            case Exited():
                self._exit = message
            case Alive():
                self._waited = self._waited_for_compiler = 0.0
            case Failed():
                self._errors.append((peer, message))
            case Compiling():
                peer.is_compiling = message.active
                peer.compilations += message.active
            case _:
                peer.replies.append(message)

    def _reported_failure(self) -> WorkerError:
        peer, error = self._errors[0]
        how = "ran out of room on its device" if error.crowded else "failed"
        summary = f"{self._who([peer.rank or self._first_rank])} {how}: {error.message}"
        return self._error(summary, crowded=error.crowded, of_files=error.refused)

    def _error(self, summary: str, **traits: bool) -> WorkerError:
        output = self.last_output()
        log.debug("finds that %s", summary)
        return WorkerError(with_output(summary, output), summary=summary, output=output, **traits)

    def _hang(self, timeout: float) -> WorkerError:
        peers = self._ranks or [peer for peer in self._peers if peer is not self._keeper]
        silent = [peer for peer in peers if not peer.replies]
        step = "optimizer step" if self._job.command else "step"
        who = self._who([peer.rank for peer in silent if peer.rank is not None])
        summary = f"{who} hung: no {step} ended in {timeout:.3g} s (see --hw-timeout)"
        output = self.last_output()
        message, living = with_output(summary, output), self.pids
        for peer in [peer for peer in silent if peer.pid in living][:_SHOWN_STACKS]:
            self._output = b""
            processes.send([peer.pid or 0], STACK_SIGNAL)
            self._drain(0.2)
            frames = self._output.decode(errors="replace").splitlines()[:_SHOWN_FRAMES]
            place = f"process {peer.pid}" if peer.rank is None else f"rank {peer.rank}"
            message += "\n".join([f"\n--- where {place} is ---", *frames])
        return WorkerError(message, stalled_seconds=timeout, summary=summary, output=output)

    @property
    def _first_rank(self) -> int:
        return self._job.node * self._job.local_ranks

    def _who(self, ranks: list[int]) -> str:
        if not ranks or (self._job.case.world_size == 1 and len(self._ranks) < 2):
            return self._name
        return f"{self._name} (rank {', '.join(map(str, ranks))})"


def of_kind(kind: type[Answer], answers: list[Ready | Turn], name: str) -> list[Answer]:
    if not all(isinstance(answer, kind) for answer in answers):
        raise WorkerError(f"{name} answered out of turn: a task starts its clock once")
    return [answer for answer in answers if isinstance(answer, kind)]


def with_output(message: str, output: str) -> str:
    return f"{message}\n--- its last output ---\n{output}" if output else message


def how_it_ended(code: int | None) -> str:
    if code is None:
        return "lost its launcher"
    if code >= 0:
        return f"exited with status {code}"
    hint = ", as happens when the host runs out of memory" if code == -signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"


def _one_line(text: str) -> str:
    """The first line and the last, which in a traceback is the exception."""
    first, *rest = text.strip().split("\n")
    return f"{first} ... {rest[-1]}" if rest else first
