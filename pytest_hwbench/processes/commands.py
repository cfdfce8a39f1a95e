"""A command's launch. It is started as it was typed, and its ranks are found as they step."""

import os
import re
import selectors
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from pytest_hwbench.debug import log
from pytest_hwbench.processes import inspection
from pytest_hwbench.processes.servers import worker_environ
from pytest_hwbench.processes.workers import Peer, WorkerError, Workers, how_it_ended
from pytest_hwbench.scratch import lifeline
from pytest_hwbench.worker.command import outsiders
from pytest_hwbench.worker.private.view import Entry
from pytest_hwbench.worker.protocol import (
    FAILURE,
    JOB_FILE,
    REFUSAL,
    SOCKET,
    Alive,
    Message,
    Order,
    Ready,
)
from pytest_hwbench.workspace.private_files import PrivateFiles
from pytest_hwbench.workspace.side import Interpreter, Side

_OPEN_INPUT_SECONDS = 5
_EXCEPTION = re.compile(
    r"^(?:\[rank\d+\]: )?((?!\S*ChildFailedError)[\w.]*(?:Error|Exception)\b.*)", re.M
)


class CommandWorkers(Workers):
    """A command's processes, from a cold start to the exit of the last."""

    def __init__(self, side: Side, name: str) -> None:
        with ExitStack() as stack, ExitStack() as theirs:
            given = replace(side.interpreter, environ=worker_environ(side))
            files = stack.enter_context(PrivateFiles(replace(side, interpreter=given)))
            job = stack.enter_context(files.launch(side.job))
            super().__init__(job, name, stack)
            self._folder = Path(job.folder)
            self._most_steps = 0
            self._has_read_input = False
            self._next_look_at_input = 0.0
            (self._folder / JOB_FILE).write_text(job.to_json())
            (self._folder / outsiders.OUTSIDERS).mkdir()
            self._listen()
            their_input, ours = os.pipe()
            self._input = stack.enter_context(os.fdopen(ours, "wb"))
            for descriptor in (their_input, self._their_output, self._their_keeper):
                theirs.callback(os.close, descriptor)
            log.debug("starts %s: %s", name, job.to_json())
            keeper = self._start_keeper(files.interpreter, their_input)
            stack.callback(keeper.wait)
            stack.callback(keeper.kill)
            self._resources = stack.pop_all()

    def _start_keeper(self, interpreter: Interpreter, stdin: int) -> "subprocess.Popen[bytes]":
        job = self._job
        assert job.view
        entry = Entry(view=job.view, folder=f"{job.folder}/.view", role="keeper")
        arguments = [str(self._their_keeper), job.folder]
        environ = dict(interpreter.environ)
        if interpreter.path:
            entries = [*interpreter.path, *filter(None, [environ.get("PYTHONPATH")])]
            environ["PYTHONPATH"] = os.pathsep.join(entries)
        # The environment need not be activated for its own torchrun to be found.
        programs = str(Path(interpreter.python).parent)
        environ["PATH"] = os.pathsep.join([*os.get_exec_path(environ), programs])
        return subprocess.Popen(
            interpreter.command("pytest_hwbench.worker.command.keeper", *arguments, entry=entry),
            cwd=interpreter.cwd,
            env=environ,
            stdin=stdin,
            stdout=self._their_output,
            stderr=self._their_output,
            pass_fds=[self._their_keeper, lifeline()],
            start_new_session=True,  # Ctrl-C reaches the host alone, which then cleans up.
        )

    def _listen(self) -> None:
        listener = self._resources.enter_context(socket.socket(socket.AF_UNIX))
        folder = os.open(self._folder, os.O_PATH)  # A socket's path must be short.
        self._resources.callback(os.close, folder)
        listener.bind(f"/proc/self/fd/{folder}/{SOCKET}")
        listener.listen(socket.SOMAXCONN)
        self._selector.register(
            listener, selectors.EVENT_READ, lambda _: self._add_peer(listener.accept()[0])
        )

    @property
    def pids(self) -> set[int]:
        return super().pids | outsiders.living(self._folder)

    def close(self) -> None:
        outsiders.end(self._folder)
        super().close()

    def _processes_to_pause(self) -> set[int]:
        """Not the keeper, which must be awake to end the others if the host is killed."""
        return super().pids

    @property
    def _is_over(self) -> bool:
        return self._exit is not None and self._exit.code == 0

    @property
    def _has_outsiders(self) -> bool:
        return any((self._folder / outsiders.OUTSIDERS).iterdir())

    def _receive(self, peer: Peer, message: Message) -> None:
        super()._receive(peer, message)
        if isinstance(message, Alive):
            self._most_steps = max(self._most_steps, message.steps)
        elif isinstance(message, Ready):
            self._enlist(peer, message)

    def _enlist(self, peer: Peer, ready: Ready) -> None:
        """The first processes that step are the ranks. A later stage only adds time."""
        waiting = [each for each in self._peers if each.rank is not None]
        if self._ranks or any(each.rank == ready.rank for each in waiting):
            peer.replies.clear()
            self._tell(peer, Order(steps=0, release=True))
            return
        peer.rank = ready.rank
        self._most_steps = ready.set_up_steps
        local_ranks = 1 if self._job.runs_alone else ready.world_size // self._job.case.nodes
        if len(waiting) + 1 >= local_ranks:
            self._ranks = sorted([*waiting, peer], key=lambda each: each.rank or 0)
            self._pin()

    def _pin(self) -> None:
        """Give each rank, with its loader's workers, the cores that a factory's rank would have."""
        job, ranks = self._job, self._rank_pids
        share = job.threads
        if job.case.traits.is_accelerator:
            share = len(job.cores) // max(1, len(job.devices))
        if not share or share * len(ranks) > len(job.cores):
            return
        parents = inspection.parents_of(self.pids)
        for pid in parents:
            line = [pid, *inspection.ancestors_of(pid, parents)]
            owner = next((each for each in line if each in ranks), None)
            if owner is None:
                continue
            first = ranks.index(owner) * share
            for thread in inspection.thread_ids(pid):
                with suppress(OSError):  # It has ended, or Slurm has given it other cores.
                    os.sched_setaffinity(thread, job.cores[first : first + share])

    def _failure(self) -> WorkerError | None:
        self._end_input_if_read()
        for name in (REFUSAL, FAILURE):
            with suppress(FileNotFoundError):
                if cause := (self._folder / name).read_text():
                    summary = f"{self._name} failed: {cause}"
                    return WorkerError(summary, of_files=name == REFUSAL)
        if self._errors:
            return self._reported_failure()
        if self._exit is None or self._has_answered:
            return None
        self._drain(0.02)  # What its ranks said last may still be on its way.
        if self._has_answered or (self._is_over and self._ranks):
            return None
        if self._is_over:
            return self._error(f"{self._name} ended {self._why_no_ranks()}{self._input_hint}")
        summary = f"{self._name} {how_it_ended(self._exit.code)}{self._input_hint}"
        output = self.last_output()
        if outsiders.was_stopped_elsewhere(output):
            summary = outsiders.OTHER_HOST
        elif exceptions := _EXCEPTION.findall(output):
            summary += f": {exceptions[-1]}"
        return self._error(summary, died=True, crowded=self._shows_no_room)

    def _why_no_ranks(self) -> str:
        if not any(self._samples.folder.iterdir()):
            return (
                "and started no Python that hwbench could attach to. It must not hand the job to "
                "another machine or a container, as `sbatch` and `docker run` do: run hwbench "
                "there instead. Nor may it clear the environment, as `env -i` and `python -I` do"
            )
        if self._most_steps:
            return f"too early, after {self._most_steps} optimizer steps: let it run longer"
        return (
            "and never stepped: a step is a torch.optim.Optimizer's step(), or else a change of "
            "the weights between backward passes"
        )

    def _end_input_if_read(self) -> None:
        """The command gets an empty input, but only after a reader has been seen to wait for it."""
        if self._input.closed or self._tree is None:
            return
        pipe = f"pipe:[{os.fstat(self._input.fileno()).st_ino}]"
        now = self._pauses.own_seconds(time.monotonic())
        if now < self._next_look_at_input:
            return
        self._next_look_at_input = now + 0.2
        mains = [inspection.Thread(pid, pid, "S") for pid in self.pids]
        self._has_read_input = any(thread.reads(pipe) for thread in mains)
        if self._has_read_input or self._ranks or now > _OPEN_INPUT_SECONDS:
            self._input.close()

    @property
    def _input_hint(self) -> str:
        if self._has_read_input or "EOFError: EOF when reading a line" in self.last_output():
            return " (it waited for standard input, and a launch has none)"
        return ""
