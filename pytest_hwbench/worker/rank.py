"""One rank, from its fork to its first step."""

import faulthandler
import importlib
import importlib.util
import os
import random
import signal
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pytest_hwbench.case import Training
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.worker.added_work import add_work
from pytest_hwbench.worker.backends import Backend, open_backend
from pytest_hwbench.worker.clock import StepClock
from pytest_hwbench.worker.loop import train
from pytest_hwbench.worker.probes import serve_probes
from pytest_hwbench.worker.protocol import Channel, Factory, Job

_NO_ROOM = ("out of memory", "busy or unavailable", "ALLOC_FAILED", "can't allocate memory")


def run_rank(job: Job, rank: int, channel: Channel, store: Path) -> None:
    """Work until ended from outside."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    channel.send("started", pid=os.getpid())
    job = replace(job, case=replace(job.case, rank=rank))
    try:
        torch.set_num_threads(job.threads)
        backend = open_backend(job)
        if job.case.world_size > 1:
            _form_world(job, backend, store)
        if job.factory is None:
            serve_probes(job.case, backend, channel)
        else:
            clock = StepClock(job.case, backend, channel)
            training = _build(job, job.factory)
            train(add_work(training, job.added_work, backend), job.case, backend, clock)
    except BaseException as error:
        message = str(error) if isinstance(error, HwbenchError) else traceback.format_exc()
        crowded = any(sign in str(error) for sign in _NO_ROOM)
        channel.send("error", message=message.rstrip(), crowded=crowded)
    # Exiting would break the other ranks' collectives, and their errors would bury this one.
    while True:
        signal.pause()


def _form_world(job: Job, backend: Backend, store: Path) -> None:
    size = job.case.world_size
    backend.join_group(store.as_uri(), job.case.rank, size)
    count = torch.ones(1, device=backend.device)
    torch.distributed.all_reduce(count)
    if count.item() != size:
        raise HwbenchError(f"a world of {size} ranks did not form: {count.item():g} answered")


def _build(job: Job, factory: Factory) -> Training:
    seed = job.case.seed + job.case.rank
    _seed(seed)  # for what the module draws on import
    function = getattr(_import(factory), factory.name)
    _seed(seed)
    training = function(job.case, **job.arguments)
    if not isinstance(training, Training):
        raise HwbenchError(f"{factory.name} must return a Training, not {type(training).__name__}")
    return training


def _seed(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def _import(factory: Factory) -> Any:
    """Import a module by name, or by file where pytest gave it a name that Python can't find."""
    try:
        found = importlib.util.find_spec(factory.module)
    except ImportError:
        found = None
    if found and found.origin and Path(found.origin).samefile(factory.file):
        return importlib.import_module(factory.module)
    spec = importlib.util.spec_from_file_location(factory.module, factory.file)
    if spec is None or spec.loader is None:
        raise HwbenchError(f"{factory.file} can't be imported")
    module = sys.modules[factory.module] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
