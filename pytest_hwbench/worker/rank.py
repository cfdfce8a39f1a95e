"""One rank, from its fork to its first step."""

import faulthandler
import importlib
import importlib.util
import os
import random
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal
from unittest.mock import patch

import torch

from pytest_hwbench.case import Case
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.recording import start_recording
from pytest_hwbench.registry.tasks import TASKS, task_for
from pytest_hwbench.worker import reads, sampler
from pytest_hwbench.worker.backend import Backend
from pytest_hwbench.worker.clock import StepClock
from pytest_hwbench.worker.private import denials
from pytest_hwbench.worker.private.view import View
from pytest_hwbench.worker.probes import serve_probes
from pytest_hwbench.worker.protocol import (
    STACK_SIGNAL,
    Channel,
    Checks,
    Factory,
    Failed,
    Job,
    Started,
    shows_no_room,
)
from pytest_hwbench.worker.sampler import SAMPLES
from pytest_hwbench.worker.source_lines import place_of
from pytest_hwbench.worker.watchdog import outlast_pauses

_WORKLOAD_OPTIONS: tuple[Literal["scale", "data"], ...] = ("scale", "data")


def run_rank(job: Job, rank: int, channel: Channel, store_url: str) -> None:
    """Work until ended from outside."""
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, all_threads=False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    channel.send(Started(pid=os.getpid()))
    job = replace(job, case=replace(job.case, rank=rank))
    _padding = None if job.counted else _shift_heap()
    if job.view:
        _report_refused_writes_of_threads(job.view, channel)
    try:
        torch.set_num_threads(job.threads)
        if job.case.traits.has_watchdog:
            outlast_pauses()
        _work(job, resolve_name(job.case.traits.worker)(job), channel, store_url)
    except BaseException as error:
        message = str(error) if isinstance(error, HwbenchError) else traceback.format_exc()
        crowded = shows_no_room(str(error))
        failure = Failed(message=message.rstrip(), crowded=crowded)
        channel.send((job.view and _refusal(error, job.view)) or failure)
    # Exiting would break the other ranks' collectives, and their errors would bury this one.
    while True:
        signal.pause()


def _refusal(error: BaseException, view: View) -> Failed | None:
    message = denials.refused_write(error, view)
    if message is None:
        return None
    return Failed(message=message + place_of(error), crowded=False, refused=True)


def _report_refused_writes_of_threads(view: View, channel: Channel) -> None:
    """A job that saves in the background would go on without its checkpoints, and seem fast."""
    usual = threading.excepthook

    def report(failure: threading.ExceptHookArgs) -> None:
        usual(failure)
        if failure.exc_value and (refusal := _refusal(failure.exc_value, view)):
            channel.send(refusal)

    threading.excepthook = report


def _work(job: Job, backend: Backend, channel: Channel, store_url: str) -> None:
    case, factory = job.case, job.factory
    if job.sampled:
        period = sampler.JOB_PERIOD if job.whole else sampler.PROFILE_PERIOD
        sampler.start(f"{job.folder}/{SAMPLES}", period)
    if case.world_size > 1 or case.layout.engine == "deepspeed":
        _form_world(job, backend, store_url)
    if factory is None:
        serve_probes(case, backend, channel)
        return
    start_recording()
    reads.start()
    if job.follows_allocations:
        backend.follow_allocations()
    clock = StepClock(job, backend, channel)
    with _fields_read() as read:
        built = _build(job, factory)
    clock.ignores = [name for name in _WORKLOAD_OPTIONS if name not in read]
    if (task := task_for(built)) is None:
        public = [x.returns for x in TASKS.all.values() if x.returns is not Checks]
        *kinds, last = (each.__name__ for each in public)
        raise HwbenchError(
            f"{factory.name} must return a {', '.join(kinds)} or {last}, not {type(built).__name__}"
        )
    clock.task = task.name
    resolve_name(task.run)(built, job, backend, clock)
    raise HwbenchError(f"the {task.name} task returned before its steps were over")


def _shift_heap() -> list[bytearray]:
    """Give each launch other addresses, so that the luck of one layout averages out."""
    sizes = random.SystemRandom()
    return [bytearray(sizes.randrange(2**power)) for power in range(5, 17) for _ in range(4)]


def _form_world(job: Job, backend: Backend, store_url: str) -> None:
    size = job.case.world_size
    backend.join_group(store_url, job.case.rank, size)
    count = torch.tensor([1.0], device=backend.device)
    torch.distributed.all_reduce(count)
    if count.item() != size and not job.compile_only:
        raise HwbenchError(f"a world of {size} ranks did not form: {count.item():g} answered")


def _build(job: Job, factory: Factory) -> object:
    _seed(job.case)  # for what the module draws on import
    function = getattr(_import(factory), factory.name)
    _seed(job.case)
    return function(job.case, **job.arguments)


@contextmanager
def _fields_read() -> Iterator[set[str]]:
    """The names that are read of any `Case` during the block."""
    names: set[str] = set()

    def noting(case: Case, name: str) -> Any:
        names.add(name)
        return object.__getattribute__(case, name)

    with patch.object(Case, "__getattribute__", noting):
        yield names


def _seed(case: Case) -> None:
    seed = case.seed + case.data_parallel_rank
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
