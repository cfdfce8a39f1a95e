"""Having a second pytest run a test as far as its `hwbench(...)` call, and describe that call.

Another ref may call another factory, or pass other arguments, so its own test must run. That
pytest then waits at the call, so that its fixtures stay alive while the case is measured.
"""

import json
import re
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, NoReturn

import pytest
from pydantic import BaseModel

from pytest_hwbench import redaction
from pytest_hwbench.debug import log
from pytest_hwbench.engine.hosts import HostSettings
from pytest_hwbench.engine.request import Request
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.processes.workers import PREPARATION_TIMEOUT_SECONDS
from pytest_hwbench.scratch import lifeline, scratch_folder
from pytest_hwbench.worker import protocol
from pytest_hwbench.worker.private.paths import MIRROR_VARIABLE
from pytest_hwbench.worker.private.relocation import Relocation
from pytest_hwbench.worker.private.view import Entry, View
from pytest_hwbench.worker.processes import die_with_parent
from pytest_hwbench.workspace.side import Interpreter, Side

ABSENT = b'{"absent": true}\n'
_TEARDOWN_SECONDS = 30


class Description(BaseModel):
    """A test's `hwbench(...)` call."""

    version: int
    request: Request
    hosts: HostSettings

    def side(self, started_as: Interpreter, label: str | None) -> Side:
        side = self.request.side
        return replace(side, interpreter=replace(side.interpreter, ref=started_as.ref), label=label)


def describe(request: Request, hosts: HostSettings, descriptor: int) -> NoReturn:
    """In the second pytest: report the call, and wait until the case has been measured."""
    description = Description(version=protocol.VERSION, request=request, hosts=hosts)
    with socket.socket(fileno=descriptor) as connection:
        # json escapes the lone surrogates of a path that is not UTF-8, which pydantic refuses.
        connection.sendall(json.dumps(description.model_dump(), default=str).encode() + b"\n")
        connection.recv(1)
    pytest.exit("described", returncode=0)


@contextmanager
def described(
    interpreter: Interpreter, arguments: Sequence[str], name: str, label: str
) -> Iterator[Description | None]:
    """Describe the test that has this name in its file, or give None if there is none."""
    connection, theirs = socket.socketpair()
    flags = [f"--hw-describe-to={theirs.fileno()}", f"--hw-describe-case={name}", "-rfEs"]
    with connection, theirs, started(interpreter, [*arguments, *flags], theirs.fileno()) as run:
        theirs.close()
        connection.settimeout(PREPARATION_TIMEOUT_SECONDS)
        with connection.makefile("rb") as lines:
            line = lines.readline()
        try:
            if not line:
                run.process.wait()
                raise HwbenchError(f"{label} did not reach its hwbench(...) call{run.failure()}")
            yield _parsed(line, label)
        finally:
            connection.close()
            with suppress(subprocess.TimeoutExpired):
                run.process.wait(_TEARDOWN_SECONDS)


def _parsed(line: bytes, label: str) -> Description | None:
    if line == ABSENT:
        log.debug("hears %s: it has no such case", label)
        return None
    message = json.loads(line)
    if message["version"] != protocol.VERSION:
        raise HwbenchError(
            f"{label} has its own pytest-hwbench, whose workers speak protocol "
            f"{message['version']}, and this one speaks {protocol.VERSION}. Compare with a ref "
            "that has this release, or with a baseline that was saved there"
        )
    description = Description.model_validate(message)
    side = description.request.side
    # Its test may have other secrets than ours.
    redaction.learn(
        side.interpreter.environ, side.job.arguments, side.job.command and side.job.command.words
    )
    log.debug("hears %s: %s", label, side.job.to_json())
    return description


class RunningPytest:
    """A second pytest's process, and what it has printed."""

    def __init__(self, process: "subprocess.Popen[bytes]", output: IO[bytes]) -> None:
        self.process = process
        self._output = output

    def output(self) -> str:
        self._output.seek(0)
        return self._output.read().decode(errors="replace").strip()[-4000:]

    def failure(self) -> str:
        """The end of a message: pytest's last error on the same line, and then its output."""
        output = self.output()
        errors = re.findall(r"^(?:E|ERROR:) +(.+)", output, re.MULTILINE)
        return f": {''.join(errors[-1:])}\n{output}"


@contextmanager
def started(
    interpreter: Interpreter, arguments: Sequence[str], *descriptors: int
) -> Iterator[RunningPytest]:
    """Start pytest. It is interrupted if this block ends first, or this process does."""
    with ExitStack() as stack:
        output = stack.enter_context(tempfile.TemporaryFile())
        entry = None
        if interpreter.ref:
            folder = stack.enter_context(scratch_folder("", Path(interpreter.ref.folder)))
            interpreter, arguments, entry = _among_refs_files(interpreter, arguments, folder)
        process = subprocess.Popen(
            interpreter.command("pytest", *arguments, entry=entry),
            cwd=interpreter.cwd,
            env=interpreter.environ,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=[*descriptors, lifeline()],
            start_new_session=True,  # The terminal's SIGINT as well would cut its teardown short.
            preexec_fn=_follow_parent,
        )
        try:
            yield RunningPytest(process, output)
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_TEARDOWN_SECONDS)
            process.kill()
            process.wait()


def _among_refs_files(
    interpreter: Interpreter, arguments: Sequence[str], folder: Path
) -> tuple[Interpreter, list[str], Entry]:
    ref = interpreter.ref
    assert ref
    view = View(method=ref.method, project=ref.project, checkout=ref.folder, real=(ref.folder,))
    entry = Entry(view=view, folder=str(folder), role="tests")
    if ref.method == "overlay":
        return interpreter, list(arguments), entry
    project = Path(ref.project)
    move = Relocation({project: Path(f"{view.layer}{project}")})
    # Landlock can't allow new files in a temporary folder that has the project in it.
    variables = {MIRROR_VARIABLE: str(view.layer), "TMPDIR": str(folder)}
    interpreter = replace(
        interpreter,
        cwd=move(interpreter.cwd),
        environ=move(interpreter.environ) | variables,
        path=move(interpreter.path),
    )
    # Prepared data is cached by its files' paths, which must not change with each checkout.
    words = [word if word.startswith("--hw-data=") else move(word) for word in arguments]
    return interpreter, words, entry


def _follow_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores it.
    die_with_parent(signal.SIGINT)
