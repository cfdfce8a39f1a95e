"""The fork server: imports the libraries once, then starts each launch with a fork.

    python -m pytest_hwbench.worker.server DESCRIPTOR FACTORY_JSON

It touches no device. When its connection closes, which also happens if pytest is killed, it ends
every process that descends from it and removes their temporary files.
"""

import gc
import json
import os
import shutil
import signal
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from pytest_hwbench.scratch import scratch_folder
from pytest_hwbench.worker import processes
from pytest_hwbench.worker.preload import preload
from pytest_hwbench.worker.protocol import MAX_JOB_BYTES, TORCH_ONLY, Factory, Job

_MAX_DESCRIPTORS = 250


def main() -> None:
    connection = socket.socket(fileno=int(sys.argv[1]))
    _import_libraries(Factory(**json.loads(sys.argv[2])))
    connection.set_inheritable(False)
    processes.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with scratch_folder() as scratch:
        try:
            with suppress(ConnectionError):
                connection.send(b"ready")
                _serve(connection, scratch)
        finally:
            processes.Tree(os.getpid()).end_descendants()
    os._exit(0)  # Unloading torch takes a second and achieves nothing.


def _import_libraries(factory: Factory) -> None:
    gc.disable()
    import torch
    import torch._dynamo  # Every optimizer imports it on first use.

    import pytest_hwbench.worker.keeper  # noqa: F401

    if not factory.name:  # A script's own modules come before installed ones.
        sys.path.insert(0, str(Path(factory.file).parent))
    if TORCH_ONLY not in sys.argv:
        if "DS_ACCELERATOR" in os.environ:
            with suppress(Exception):  # The engine would import this, and inductor with it.
                import_module("deepspeed.runtime.zero.muon.muon_optimizer")
        preload(factory)
        if (child := os.fork()) == 0:
            os._exit(torch.cuda._is_in_bad_fork())
        if os.waitpid(child, 0)[1]:
            # A library opened the GPU on import, and a fork can't use it after that.
            os.execv(sys.executable, [*sys.orig_argv, TORCH_ONLY])
    # Otherwise a worker's first full collection would copy every preloaded page, mid-step.
    gc.freeze()
    gc.enable()


def _serve(connection: socket.socket, scratch: Path) -> None:
    from pytest_hwbench.worker.keeper import keep

    while True:
        request, descriptors, _, _ = socket.recv_fds(connection, MAX_JOB_BYTES, _MAX_DESCRIPTORS)
        if not request:
            return
        with suppress(ChildProcessError):
            while ended := os.waitpid(-1, os.WNOHANG)[0]:
                shutil.rmtree(scratch / str(ended), ignore_errors=True)
        if os.fork() == 0:
            try:
                connection.close()
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                keep(Job.from_json(request), descriptors, scratch / str(os.getpid()))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    main()
