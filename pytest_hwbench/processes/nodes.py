"""The host's connections to the agents on a cluster's nodes."""

import itertools
import json
import math
import os
import selectors
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, get_type_hints

from pydantic import TypeAdapter

from pytest_hwbench.debug import log
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.hardware.machine import AbsentHardware
from pytest_hwbench.processes.agent import PREFIX, Agent, Fault, Reply, Request, encoded
from pytest_hwbench.processes.workers import WorkerError

_NUMBERS = itertools.count()
_EXIT_TIMEOUT_SECONDS = 30
_GRACE_SECONDS = 1.5
_POLL_SECONDS = 1
_REPLY = TypeAdapter(Reply)


def launcher_command(template: str, host: str, command: list[str]) -> list[str]:
    """`{command}` is the command as one word, for a shell. Without it, its words are appended."""
    words = [word.replace("{host}", host) for word in shlex.split(template)]
    if "{command}" not in template:
        return [*words, *command]
    return [word.replace("{command}", shlex.join(command)) for word in words]


class Node:
    """The launcher's process that runs one node's agent."""

    def __init__(self, host: str, command: list[str]) -> None:
        self.host = host
        self.lost = False
        self._pending = b""
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                bufsize=0,
                start_new_session=True,  # Ctrl-C reaches pytest alone, which then cleans up.
            )
        except OSError as error:
            self._errors.close()
            raise HwbenchError(f"--hw-launcher: can't run {command[0]}: {error.strerror}") from None
        self._input: Any = self._process.stdin
        self._output: Any = self._process.stdout

    def fileno(self) -> int:
        return int(self._output.fileno())

    def send(self, request: Request) -> None:
        # A side holds its environment, which may hold secrets.
        shown = {k: v for k, v in request.arguments.items() if k not in ("side", "sides")}
        log.debug("asks node %s: %s %s", self.host, request.name, shown)
        with suppress(OSError, ValueError):  # Reading tells of the loss.
            self._input.write(encoded(request))

    def read(self, number: int) -> Reply | None:
        """Read what has come, and return the answer to a request if it is among it."""
        chunk = os.read(self.fileno(), 2**16)
        if not chunk:
            return self.loss("was lost")
        *lines, self._pending = (self._pending + chunk).split(b"\n")
        texts = [line.partition(PREFIX)[2].decode() for line in lines if PREFIX in line]
        for text in texts:
            log.debug("hears node %s: %s", self.host, text)
        replies = (_REPLY.validate_python(json.loads(text)) for text in texts)
        return next((reply for reply in replies if reply.number == number), None)

    def loss(self, how: str, silent_seconds: float | None = None) -> Reply:
        self.lost = True
        self._errors.seek(0)
        said = self._errors.read().decode(errors="replace").strip()[-2000:]
        output = f"\n--- its launcher's last output ---\n{said}" if said else ""
        summary = f"it {how}: {said.splitlines()[-1]}" if said else f"it {how}"
        fault = Fault(
            message=f"it {how}{output}",
            lost=True,
            stalled_seconds=silent_seconds,
            summary=summary,
            output=said,
        )
        return Reply(error=fault)

    def hang_up(self) -> None:
        self._input.close()

    def close(self) -> None:
        self.hang_up()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1 if self.lost else _EXIT_TIMEOUT_SECONDS)
        self._process.kill()
        self._process.wait()
        self._output.close()
        self._errors.close()


def ask(
    name: str,
    requests: Mapping[Node, dict[str, Any]],
    timeout: float | None,
    on_wait: Callable[[], None] = lambda: None,
) -> list[Any]:
    """Ask the nodes at once. The first failure ends the wait, and names its node.

    `on_wait` is called now and then, and can raise to give up.
    """
    number = next(_NUMBERS)
    answers: dict[Node, Reply] = {}
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    failed = False
    with selectors.DefaultSelector() as selector:
        for node, arguments in requests.items():
            node.send(Request(number=number, name=name, arguments=arguments))
            selector.register(node, selectors.EVENT_READ, node)
        while selector.get_map() and (left := deadline - time.monotonic()) > 0:
            if not (ready := selector.select(min(left, _POLL_SECONDS))):
                on_wait()
            for key, _ in ready:
                if answer := key.data.read(number):
                    answers[key.data] = answer
                    selector.unregister(key.data)
                    if answer.error and not failed:
                        # This node may only be complaining of another, whose own word is better.
                        failed, deadline = True, time.monotonic() + _GRACE_SECONDS
    silent = [node for node in requests if node not in answers]
    if not failed:
        answers |= {
            node: node.loss(f"did not answer in {timeout:.0f} s", timeout) for node in silent
        }
    if errors := [(node, answer.error) for node, answer in answers.items() if answer.error]:
        node, error = max(errors, key=lambda each: (each[1].lost, each[1].died))
        message = f"node {node.host}: {error.message}"
        if failed and silent and not (error.lost or error.died):
            message += f"\nno word yet from {', '.join(each.host for each in silent)}"
        if error.absent:
            raise AbsentHardware(message)
        raise WorkerError(
            message,
            crowded=error.crowded,
            stalled_seconds=error.stalled_seconds,
            of_files=error.of_files,
            summary=f"node {node.host}: {error.summary or error.message}",
            output=error.output,
        )
    return [_result_of(name).validate_python(answers[node].value) for node in requests]


@cache
def _result_of(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(getattr(Agent, name))["return"])
