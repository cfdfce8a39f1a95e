"""The host's handle on fork servers."""

import json
import os
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import asdict, replace

from pytest_hwbench.cache import cache_folder
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.scratch import check_room, lifeline
from pytest_hwbench.worker.private.view import Entry
from pytest_hwbench.worker.protocol import MAX_JOB_BYTES, TORCH_ONLY, Job
from pytest_hwbench.workspace.private_files import PrivateFiles
from pytest_hwbench.workspace.side import Side

_IMPORT_TIMEOUT_SECONDS = 600
_EXIT_TIMEOUT_SECONDS = 90

# With glibc's moving thresholds, each process settles on its own rate of page faults.
STEADY_MALLOC = {
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_MMAP_THRESHOLD_": "33554432",
    "MALLOC_TOP_PAD_": "268435456",
}


class ForkServer:
    """A side's fork server. It starts importing at once, and the first launch waits for that."""

    def __init__(self, side: Side) -> None:
        self.identity = _identity(side)
        self._python = side.interpreter.python
        self._ready = False
        self._job = side.job
        interpreter = replace(side.interpreter, environ=worker_environ(side))
        self.files = PrivateFiles(replace(side, interpreter=interpreter))
        self.files.renew()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._start(torch_only=side.job.case.traits.claimed_on_import)

    def _start(self, *, torch_only: bool) -> None:
        files, factory = self.files, self._job.factory
        interpreter = files.interpreter
        store = files.folder / ("torch-only" if torch_only else "server")
        entry = Entry(view=files.view, folder=str(store), role="server")
        self._connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        arguments = [str(theirs.fileno()), json.dumps(factory and asdict(files.moved(factory)))]
        arguments += [TORCH_ONLY] if torch_only else []
        with theirs:
            self._process = subprocess.Popen(
                interpreter.command("pytest_hwbench.worker.server", *arguments, entry=entry),
                cwd=interpreter.cwd,
                env=interpreter.environ,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno(), lifeline()],
                start_new_session=True,  # Ctrl-C reaches pytest alone, which then cleans up.
            )

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        if self._ready:
            return
        self._connection.settimeout(_IMPORT_TIMEOUT_SECONDS)
        answer = b""
        with suppress(OSError):
            answer = self._connection.recv(16)
        if answer == TORCH_ONLY.encode():
            self._connection.close()
            self._process.wait()
            self._start(torch_only=True)
            self.wait_until_ready()
            return
        self._ready = bool(answer)
        if not self._ready:
            self._process.kill()
            self._process.wait()
            self._output.seek(0)
            output = self._output.read().decode(errors="replace").strip()[-4000:]
            check_room(self.files.folder, output)
            cure = ""
            if output.endswith("No module named 'torch'"):
                cure = "\nInstall torch there; pytest-hwbench's `torch` extra brings it."
            raise HwbenchError(f"{self._python} could not start a worker:\n{output}{cure}")

    def fork(self, job: Job, descriptors: list[int]) -> None:
        request = job.to_json().encode()
        if len(request) > MAX_JOB_BYTES:
            raise HwbenchError(f"a factory's arguments are limited to {MAX_JOB_BYTES >> 10} KiB")
        try:
            socket.send_fds(self._connection, [request], descriptors)
        except OSError as error:
            raise HwbenchError(f"the fork server is gone: {error}") from error

    def close(self) -> None:
        self._connection.close()
        if not self._ready:
            self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_SECONDS)
        if self._process.returncode != 0:  # It had no chance to end its descendants.
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._output.close()
        self.files.close()


class ServerPool:
    """One server a side, kept for as long as the following cases would preload the same."""

    def __init__(self) -> None:
        self._servers: dict[str | None, ForkServer] = {}

    def server_for(self, side: Side, *, afresh: bool = False) -> ForkServer:
        server = self._servers.get(side.label)
        if server and not afresh and server.running and server.identity == _identity(side):
            return server
        if server:
            self._servers.pop(side.label).close()
        self._servers[side.label] = ForkServer(side)
        return self._servers[side.label]

    def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()


def _identity(side: Side) -> object:
    return side.interpreter, side.job.factory, side.job.case.data, worker_environ(side)


def worker_environ(side: Side) -> dict[str, str]:
    given = side.interpreter.environ
    defaults = {
        **STEADY_MALLOC,
        "PYTHONHASHSEED": "0",
        "TOKENIZERS_PARALLELISM": "false",
        # Inductor's default is under TMPDIR, which each launch gets afresh.
        "TORCHINDUCTOR_CACHE_DIR": str(cache_folder() / "inductor"),
    }
    threads = str(side.job.threads)
    required = {
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": threads,
        # Lets a library ask whether there is a GPU without spoiling later forks.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }
    if side.job.case.layout.engine == "deepspeed":
        required["DS_ACCELERATOR"] = side.job.case.backend  # The server then preloads it.
    return defaults | given | required | dict(side.job.case.traits.variables)
