"""The fork server: imports the libraries once, then starts each launch with a fork.

    python -m pytest_hwbench.worker.server DESCRIPTOR FACTORY_JSON

It touches no device. The probes and whole jobs come from a copy of it, made before it imports the
project's libraries. When its connection closes, which also happens if pytest is killed, it ends
every process that descends from it.
"""

import gc
import json
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from pytest_hwbench.worker import processes
from pytest_hwbench.worker.preload import preload
from pytest_hwbench.worker.protocol import MAX_JOB_BYTES, TORCH_ONLY, Factory, Job

_MAX_DESCRIPTORS = 250
_PRELOADED_PACKAGES = [f"pytest_hwbench.{name}" for name in ("devices", "strategies", "tasks")]


def main() -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    fields = json.loads(sys.argv[2])
    start = Path.cwd()
    _import_torch()
    probes = None
    if fields and TORCH_ONLY not in sys.argv:  # A command's server is only for the probes.
        probes = _fork_probe_server(connection, start)
        _import_libraries(Factory(**fields))
        if _has_opened_gpu():
            connection.send(TORCH_ONLY.encode())
            os._exit(0)
    _freeze()
    connection.set_inheritable(False)
    processes.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        with suppress(ConnectionError):
            connection.send(b"ready")
            _serve(connection, start, probes)
    finally:
        processes.Tree(os.getpid()).end_descendants()
    os._exit(0)  # Unloading torch takes a second and achieves nothing.


def _import_torch() -> None:
    gc.disable()
    import torch._dynamo  # noqa: F401 - Every optimizer imports it on first use.

    import pytest_hwbench.worker.keeper  # noqa: F401

    # Or each launch would import them, and a CPU case would count them in its memory.
    for package in map(import_module, _PRELOADED_PACKAGES):
        for module in iter_modules(package.__path__, f"{package.__name__}."):
            import_module(module.name)


def _freeze() -> None:
    """Otherwise a worker's first full collection would copy every preloaded page, mid-step."""
    gc.freeze()
    gc.enable()


def _fork_probe_server(connection: socket.socket, start: Path) -> socket.socket:
    """Start a server that has only torch, since a library can change its settings or patch it."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork() == 0:
        try:
            processes.die_with_parent()
            connection.close()
            ours.close()
            _freeze()
            _serve(theirs, start, None)
        finally:
            os._exit(0)
    theirs.close()
    return ours


def _import_libraries(factory: Factory) -> None:
    if "DS_ACCELERATOR" in os.environ:
        with suppress(Exception):  # The engine would import this, and inductor with it.
            import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    preload(factory)


def _has_opened_gpu() -> bool:
    """Whether a library did so on import. A fork can't use the GPU after that."""
    import torch

    if (child := os.fork()) == 0:
        os._exit(torch.cuda._is_in_bad_fork())
    return bool(os.waitpid(child, 0)[1])


def _serve(connection: socket.socket, start: Path, probes: socket.socket | None) -> None:
    from pytest_hwbench.worker.keeper import keep

    while True:
        request, descriptors, _, _ = socket.recv_fds(connection, MAX_JOB_BYTES, _MAX_DESCRIPTORS)
        if not request:
            return
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        job = json.loads(request)
        if probes and (job["factory"] is None or job["whole"]):
            socket.send_fds(probes, [request], descriptors)
        elif os.fork() == 0:
            try:
                connection.close()
                if probes:
                    probes.close()
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                keep(Job.from_json(request), descriptors, start)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    main()
