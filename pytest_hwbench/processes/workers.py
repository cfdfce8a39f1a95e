"""The host's handle on one launch's processes."""

import json
import os
import selectors
import shutil
import signal
import socket
import time
from collections import Counter, deque
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from pytest_hwbench.debug import log
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.processes.servers import ForkServer
from pytest_hwbench.redaction import redact
from pytest_hwbench.scratch import DiskFull, check_room
from pytest_hwbench.worker import processes
from pytest_hwbench.worker.private import denials
from pytest_hwbench.worker.protocol import (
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
)

PREPARATION_TIMEOUT_SECONDS = 3600
"""The longest wait for a compilation, or for real data to be fetched and prepared."""

_OUTPUT_BYTES = 6000
_TRACE = "hwbench-trace"
_SHOWN_STACKS = 8
_SHOWN_FRAMES = 8
_GIVE_UP, _OUTPUT, _KEEPER = -3, -2, -1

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
        script_steps: int | None = None,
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
        self.script_steps = script_steps
        """If a script ended too early, how many steps it had."""
        self.of_files = of_files
        """Whether its private files were the cause, and not the job: a full disk, or a refusal."""


class Workers:
    """One launch's keeper and ranks, on this machine."""

    def __init__(self, server: ForkServer, job: Job, name: str) -> None:
        """Start a launch. `name` is what errors call its workers."""
        self._compilations: Counter[int] = Counter()
        self.closed = False
        self.windows: list[tuple[float, float]] = []
        """When each turn began and ended."""
        self._name = name
        server.wait_until_ready()  # Its imports read the files that a launch makes anew.
        self._files = ExitStack()
        self._job = job = self._files.enter_context(server.files.launch(job))
        self._trace: str | None = None
        self._world_size = job.local_ranks
        self._first_rank = job.node * self._world_size
        self._sent_at = time.monotonic()
        self._alive = False
        self._give_up: int | None = None
        self._tree: processes.Tree | None = None
        self._pids: dict[int, int] = {}
        self._paused: set[int] = set()
        self._output = b""
        self._compiling: set[int] = set()
        self._errors: list[tuple[int, Failed]] = []
        self._exit: Exited | None = None
        self._replies: list[deque[Ready | Turn]] = [deque() for _ in range(self._world_size)]
        self._selector = selectors.DefaultSelector()
        self._ranks: list[socket.socket] = []
        # A pipe for the output, since /dev/stdout can't be opened on a socket.
        output, their_output = os.pipe()
        self._selector.register(os.fdopen(output, "rb", 0), selectors.EVENT_READ, (_OUTPUT, None))
        descriptors = [their_output]
        try:
            for source in range(_KEEPER, self._world_size):
                ours, theirs = socket.socketpair()
                descriptors.append(theirs.detach())
                self._selector.register(ours, selectors.EVENT_READ, (source, bytearray()))
                if source != _KEEPER:
                    self._ranks.append(ours)
            log.debug("forks %s: %s", name, job.to_json())
            server.fork(job, descriptors)
        except BaseException:
            self._close_streams()
            self._files.close()
            raise
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    @property
    def compilations(self) -> int:
        """By torch.compile, on the rank that had most."""
        return max(self._compilations.values(), default=0)

    @property
    def pids(self) -> set[int]:
        return self._tree.descendants() if self._tree else set()

    def last_output(self) -> str:
        return self._output.decode(errors="replace").strip()

    def give_up_on(self, descriptor: int) -> None:
        """End any wait for answers when a descriptor can be read."""
        self._give_up = descriptor

    def take_turn(self, order: Order, timeout: float) -> list[Turn]:
        self.send(order)
        return self.end_turn(timeout)

    def end_turn(self, timeout: float) -> list[Turn]:
        return self._paused_after(Turn, timeout)

    def collect(self, timeout: float) -> list[Ready]:
        return self._paused_after(Ready, timeout)

    def _paused_after(self, kind: type[Answer], timeout: float) -> list[Answer]:
        answers = self.answers(timeout)
        self.pause()
        if not all(isinstance(answer, kind) for answer in answers):
            raise WorkerError(f"{self._name} answered out of turn: a task starts its clock once")
        return [answer for answer in answers if isinstance(answer, kind)]

    def send(self, order: Order) -> None:
        processes.send(self._paused, signal.SIGCONT)
        self._trace = order.trace
        if order.trace:  # A rank's write to the real place would be private.
            order = replace(order, trace=f"{self._job.folder}/{_TRACE}")
        self._sent_at, text = time.monotonic(), order.to_json()
        log.debug("tells %s: %s", self._name, text)
        for rank in self._ranks:
            with suppress(OSError):  # The keeper says why a rank is gone.
                rank.sendall(text.encode() + b"\n")

    def answers(self, timeout: float) -> list[Ready | Turn]:
        """Wait for every rank's next answer."""
        with ExitStack() as stack:
            if self._give_up is not None:
                self._selector.register(self._give_up, selectors.EVENT_READ, (_GIVE_UP, None))
                stack.callback(self._selector.unregister, self._give_up)
            try:
                self._wait(timeout)
            except WorkerError as error:
                self._blame_files(error)
                raise
        self.windows.append((self._sent_at, time.monotonic()))
        self._check_room()  # A job may go on after a write has failed, and be faster for it.
        for file in Path(self._job.folder).glob(f"{_TRACE}.*") if self._trace else ():
            shutil.move(file, f"{self._trace}{file.name.removeprefix(_TRACE)}")
        return [replies.popleft() for replies in self._replies]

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

    def _wait(self, timeout: float) -> None:
        self._alive = True
        while not all(self._replies):
            if self._alive:
                remaining, compile_time = timeout, float(PREPARATION_TIMEOUT_SECONDS)
                self._alive = False
            if self._errors or self._exit:
                raise self._failure()
            if remaining <= 0 or compile_time <= 0:
                raise self._hang(timeout if remaining <= 0 else PREPARATION_TIMEOUT_SECONDS)
            compiling, start = bool(self._compiling), time.monotonic()
            self._read(compile_time if compiling else remaining)
            if compiling:
                compile_time -= time.monotonic() - start
            else:
                remaining -= time.monotonic() - start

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
        processes.remove_leftovers(self._pids.values())  # Those that crashed were not in the tree.
        self._close_streams()
        self._files.close()

    def _close_streams(self) -> None:
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        for rank in self._ranks:
            rank.close()
        self._selector.close()

    def pause(self) -> None:
        """Stop the whole tree: resting threads would spin, and loaders would work ahead."""
        while self._tree is None:
            if self._exit:
                raise self._failure()
            self._read(1)
        self._paused = set()
        while running := ({self._tree.root} | self._tree.descendants()) - self._paused:
            processes.send(running, signal.SIGSTOP)
            self._paused |= running

    def _read(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            source, pending = key.data
            if source == _GIVE_UP:
                raise WorkerError("the launch was called off")
            try:
                chunk = os.read(key.fd, 2**16)
            except ConnectionError:
                chunk = b""
            if not chunk:
                self._selector.unregister(key.fileobj).fileobj.close()  # type: ignore[union-attr]
                if source == _KEEPER:
                    self._tree = None
                    self._exit = self._exit or Exited(rank=self._first_rank, code=None)
            elif source == _OUTPUT:
                self._output = (self._output + chunk)[-_OUTPUT_BYTES:]
            else:
                *lines, pending[:] = (pending + chunk).split(b"\n")
                for line in lines:
                    self._receive(source, line)

    def _receive(self, source: int, line: bytearray) -> None:
        sender = "keeper" if source == _KEEPER else f"rank {self._first_rank + source}"
        log.debug("hears %s, %s: %s", self._name, sender, line.decode())
        try:
            message = _MESSAGE.validate_python(json.loads(line))
        except ValidationError as error:
            message = Failed(message=f"it sent a wrong message: {error}", crowded=False)
        match message:
            case Started() if source != _KEEPER:
                self._pids[source] = message.pid
            case Started():
                self._tree = processes.Tree(message.pid)
            case Exited():
                self._exit = message
            case Alive():
                self._alive = True
            case Failed():
                self._errors.append((max(source, 0), message))
            case Compiling(active=True):
                self._compiling.add(source)
                self._compilations[source] += 1
            case Compiling():
                self._compiling.discard(source)
            case _:
                self._replies[source].append(message)

    def _drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (remaining := deadline - time.monotonic()) > 0:
            self._read(remaining)

    def _failure(self) -> WorkerError:
        # When a rank dies, the others complain of it before the keeper can report the death.
        self._drain(1.0 if self._world_size > 1 and not self._exit else 0.05)
        if not self._exit and (gone := self._pids.keys() - self._living_ranks()):
            # torchrun reports only other statuses.
            self._exit = Exited(rank=self._first_rank + min(gone), code=0)
        output = self.last_output()
        if self._exit:
            who = self._who([self._exit.rank - self._first_rank])
            message = f"{who} {_ending(self._exit.code)}"
            return WorkerError(
                with_output(message, output), died=True, summary=message, output=output
            )
        rank, error = self._errors[0]
        how = "ran out of room on its device" if error.crowded else "failed"
        message = f"{self._who([rank])} {how}: {error.message}"
        return WorkerError(
            with_output(message, output),
            crowded=error.crowded,
            script_steps=error.script_steps,
            of_files=error.refused,
            summary=message,
            output=output,
        )

    def _hang(self, timeout: float) -> WorkerError:
        silent = [rank for rank, replies in enumerate(self._replies) if not replies]
        step = "step" if self._job.script_arguments is None else "optimizer step"
        summary = f"{self._who(silent)} hung: no {step} ended in {timeout:.3g} s (see --hw-timeout)"
        output = self.last_output()
        message = with_output(summary, output)
        for rank in sorted(self._living_ranks() & set(silent))[:_SHOWN_STACKS]:
            self._output = b""
            processes.send([self._pids[rank]], signal.SIGUSR1)  # It prints its stack.
            self._drain(0.2)
            frames = self._output.decode(errors="replace").splitlines()[:_SHOWN_FRAMES]
            message += "\n".join([f"\n--- where rank {self._first_rank + rank} is ---", *frames])
        return WorkerError(message, stalled_seconds=timeout, summary=summary, output=output)

    def _living_ranks(self) -> set[int]:
        living = self.pids
        return {rank for rank, pid in self._pids.items() if pid in living}

    def _who(self, ranks: list[int]) -> str:
        if self._job.case.world_size == 1:
            return self._name
        return f"{self._name} (rank {', '.join(str(self._first_rank + rank) for rank in ranks)})"


def with_output(message: str, output: str) -> str:
    return f"{message}\n--- its last output ---\n{output}" if output else message


def _one_line(text: str) -> str:
    """The first line and the last, which in a traceback is the exception."""
    first, *rest = text.strip().split("\n")
    return f"{first} ... {rest[-1]}" if rest else first


def _ending(code: int | None) -> str:
    if code is None:
        return "lost its launcher"
    if code >= 0:
        return f"exited with status {code} before its steps were over"
    hint = ", as happens when the host runs out of memory" if code == -signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"
