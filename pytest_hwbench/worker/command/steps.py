"""Finding a job's steps, by watching its optimizers, its loaders and its backward passes.

Every process of a command that imports torch is watched. Those that take steps become its ranks.
"""

import faulthandler
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, wraps
from pkgutil import resolve_name
from time import perf_counter
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.recording import start_recording
from pytest_hwbench.worker import batches
from pytest_hwbench.worker.backend import Backend
from pytest_hwbench.worker.clock import Step, StepClock
from pytest_hwbench.worker.command import graph
from pytest_hwbench.worker.command.hand_updates import HandUpdates
from pytest_hwbench.worker.command.loaders import Fetched
from pytest_hwbench.worker.counting.counter import WorkCounter
from pytest_hwbench.worker.private.imports import when_imported
from pytest_hwbench.worker.protocol import SOCKET, STACK_SIGNAL, Channel, Facts, Job, Started
from pytest_hwbench.worker.stack import describe_switches
from pytest_hwbench.worker.watchdog import outlast_pauses

# The second step shows what every step is like: the first may fetch batches ahead.
_SET_UP_STEPS = 2
_SAVERS = {
    "torch": ["save"],
    "safetensors.torch": ["save_file"],
    "torch.distributed.checkpoint": ["save", "async_save"],
}


def watch(job: Job) -> None:
    start_recording()
    if job.case.traits.has_watchdog:
        outlast_pauses()
    watcher = _Watcher(job)
    register_optimizer_step_pre_hook(watcher.before_step)
    register_optimizer_step_post_hook(watcher.after_step)
    _wrap(torch.optim.Optimizer, "__init__", watcher.make_optimizer)
    _wrap(torch.autograd, "backward", watcher.backward)
    _wrap(torch.autograd, "grad", watcher.grad)
    _wrap(_BaseDataLoaderIter, "__next__", watcher.fetch)
    _wrap(torch.cuda.CUDAGraph, "capture_begin", watcher.begin_capture)
    _wrap(torch.cuda.CUDAGraph, "capture_end", watcher.end_capture)
    _wrap(torch.cuda.CUDAGraph, "replay", watcher.replay)
    _wrap(os, "_exit", watcher.exit_at_once)

    def watch_scaler(scaler: Any) -> None:
        _wrap(scaler, "scale", watcher.scale)
        _wrap(scaler, "update", watcher.update_scale)

    watch_scaler(torch.amp.GradScaler)
    when_imported(
        "torch.distributed.fsdp.sharded_grad_scaler",
        lambda module: watch_scaler(module.ShardedGradScaler),
    )
    when_imported(
        "deepspeed.runtime.engine",
        lambda module: _wrap(module.DeepSpeedEngine, "backward", watcher.engine_backward),
    )

    def watch_saving(module: Any) -> None:
        for name in _SAVERS[module.__name__]:
            _wrap(module, name, watcher.save)

    for name in _SAVERS:
        when_imported(name, watch_saving)
    os.register_at_fork(after_in_child=watcher.forget_parent)


class _Watcher:
    """A step ends when the first optimizer that ever stepped steps again, after new gradients.

    With no optimizer, it ends at the first backward pass after an update of the weights.
    """

    def __init__(self, job: Job) -> None:
        local_rank = int(os.environ.get("LOCAL_RANK") or 0)
        self._job = replace(job, case=replace(job.case, rank=local_rank))
        self._counter = WorkCounter(self._job, self._backend) if job.counted else None
        if job.follows_allocations:
            self._backend.follow_allocations()
        self._reset()

    def _reset(self) -> None:
        self._steps = 0
        self._step = Step(None, 0)
        self._fetched = Fetched(self._job.case.batch_size)
        self._facts = Facts()
        self._optimizers: list[torch.optim.Optimizer] = []
        self._parameters: set[torch.Tensor] = set()
        self._depth = 0
        self._usual_size: tuple[int, int | None] = 0, None
        values = self._counter and self._counter.values
        self._by_hand: HandUpdates | None = HandUpdates(values.writes if values else None)
        self._uses_gradients = False
        self._has_gradients = False
        self._steps_at_update = 0
        self._unscaled: Any = None
        self._captured: list[Step] | None = None
        """While a CUDA graph is being captured, the steps that it holds."""

    def forget_parent(self) -> None:
        """A fork is a loader's worker, or a rank of its own."""
        vars(self).pop("_clock", None)
        self._reset()

    @cached_property
    def _backend(self) -> Backend:
        backend: Backend = resolve_name(self._job.case.traits.worker)(self._job)
        return backend

    @cached_property
    def _clock(self) -> StepClock:
        """Made at the first sign of training, so that a launcher never connects to the host."""
        connection = socket.socket(socket.AF_UNIX)
        folder = os.open(self._job.folder, os.O_PATH)  # A socket's path must be short.
        connection.connect(f"/proc/self/fd/{folder}/{SOCKET}")
        os.close(folder)
        channel = Channel(connection.detach())
        faulthandler.register(STACK_SIGNAL, sys.__stderr__ or 2, all_threads=False)
        channel.send(Started(pid=os.getpid()))
        try:
            clock = StepClock(self._job, self._backend, channel, self._counter)
        except HwbenchError as error:
            channel.fail(error)
        if self._counter:
            self._counter.count_in_fork()
        # Before Python waits for the job's threads, and also in multiprocessing's children.
        threading._register_atexit(self._end_job)  # type: ignore[attr-defined]
        return clock

    @property
    def _is_connected(self) -> bool:
        return "_clock" in vars(self)

    def _end_job(self) -> None:
        if self._is_connected:
            self._clock.end_job()

    def exit_at_once(self, exit_: Callable[[int], None], status: int) -> None:
        try:
            self._end_job()
        finally:
            exit_(status)

    def make_optimizer(self, make: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        make(*arguments, **keywords)
        if self._by_hand:
            self._by_hand.optimizers.append(arguments[0])
        self._clock.keep_alive()

    @_disable_dynamo
    def before_step(self, *_: Any) -> None:
        if self._by_hand and self._steps < _SET_UP_STEPS:
            self._by_hand, self._steps = None, 0
        self._depth += 1  # One optimizer may wrap or extend another.

    @_disable_dynamo
    def after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        if self._steps < _SET_UP_STEPS:
            # DeepSpeed shows its optimizer one parameter group at a time.
            self._parameters.update(x for group in optimizer.param_groups for x in group["params"])
            if optimizer not in self._optimizers:
                self._optimizers.append(optimizer)
        if not self._optimizers or optimizer is not self._optimizers[0]:
            return
        if self._uses_gradients and not self._has_gradients:
            self._facts.steps_in_several_calls = True
            return
        # A fused optimizer is told of an overflow on the device, and then changes nothing.
        if isinstance(overflow := getattr(optimizer, "found_inf", None), torch.Tensor):
            self._step.skipped = overflow if self._captured is not None else overflow.clone()
        self._end_step()

    def _end_step(self) -> None:
        step, self._step, self._has_gradients = self._step, Step(None, 0), False
        if self._captured is not None:
            self._captured.append(step)  # Nothing has run, and the device can't be asked.
            return
        self._steps += 1
        if self._steps == 1:
            self._clock.inputs.follow(counts_samples=True)  # The next may read no DataLoader.
            self._clock.keep_alive(steps=1)
        elif self._steps == _SET_UP_STEPS:
            self._start(step)
        elif not self._clock.is_released:
            self._tick(step)

    def _tick(self, step: Step) -> None:
        declared = self._job.case.batch_size
        if self._facts.samples_from_model:
            # A CUDA graph's replay calls no module.
            counted = self._clock.inputs.count(declared)
            self._usual_size = counted if counted[0] else self._usual_size
            step.samples, step.tokens = self._usual_size
        elif self._facts.samples_declared:
            step.samples = declared
        self._backend.end_step()
        self._clock.tick(step)

    def _start(self, step: Step) -> None:
        clock, facts, distributed = self._clock, self._facts, torch.distributed
        rank, world_size = 0, 1
        if distributed.is_available() and distributed.is_initialized():
            rank, world_size = distributed.get_rank(), distributed.get_world_size()
        parameters = self._parameters.union(self._by_hand.parameters if self._by_hand else ())
        try:
            self._backend.attach_to({parameter.device for parameter in parameters})
        except HwbenchError as error:
            clock.channel.fail(error)
        seen = torch.tensor(float(step.samples), device=self._backend.device)
        if world_size > 1:  # One rank may read for all.
            distributed.all_reduce(seen)
        reads_no_loader = not seen.item()
        self._usual_size = clock.inputs.count(self._job.case.batch_size)
        facts.samples_from_model = reads_no_loader and self._usual_size[0] > 0
        clock.inputs.counts_samples = facts.samples_from_model
        facts.samples_declared = reads_no_loader and not facts.samples_from_model
        clock.inputs.end_step()
        loader = self._fetched.loader
        if loader.batches and not reads_no_loader:
            facts.epoch_samples = loader.batches * loader.batch_size * world_size
        clock.rank, clock.world_size = rank, world_size
        clock.ignores = ["scale", "data"]
        size = replace(batches.count_parameters(parameters), input_shapes=loader.input_shapes)
        clock.start(size, facts, batches.in_flight(()), _SET_UP_STEPS)

    def backward(self, backward: Callable[..., Any], tensors: Any, *rest: Any, **more: Any) -> Any:
        is_compiling = torch.compiler.is_compiling()
        by_hand = None if is_compiling or self._captured is not None else self._by_hand
        if by_hand and by_hand.step_has_ended(tensors):
            self._end_step()
        if self._steps == _SET_UP_STEPS - 1 and not is_compiling:
            self._backend.ran_in, self._backend.has_convolutions = graph.products(tensors)
            self._facts.precision = self._backend.ran_in
            self._clock.switches = describe_switches()
        self._add_backward_pass(tensors if self._unscaled is None else self._unscaled)
        self._unscaled = None
        return backward(tensors, *rest, **more)

    def _add_backward_pass(self, loss: Any) -> None:
        self._uses_gradients = self._has_gradients = True
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            # A copy, since the script or a graph's next replay may go on to change its own.
            before = self._step.loss
            self._step.loss = loss.detach().clone() if before is None else before + loss.detach()
        if self._captured is None:
            self._fetched.move_to(self._step)

    def grad(self, grad: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._has_gradients = True
        return grad(*arguments, **keywords)

    def engine_backward(
        self, backward: Callable[..., Any], engine: Any, loss: Any, *rest: Any, **more: Any
    ) -> Any:
        """DeepSpeed scales an fp16 loss itself."""
        if engine.fp16_enabled():
            shares = engine.gradient_accumulation_steps() if more.get("scale_wrt_gas", True) else 1
            self._unscaled, self._facts.has_own_loss_scaler = loss / shares, True
        return backward(engine, loss, *rest, **more)

    def scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        self._unscaled = outputs
        if scaler.is_enabled() and type(scaler).scale is not torch.amp.GradScaler.scale:
            self._facts.has_own_loss_scaler = True
        return scale(scaler, outputs)

    def update_scale(
        self, update: Callable[..., Any], scaler: Any, *rest: Any, **more: Any
    ) -> None:
        update(scaler, *rest, **more)
        was_skipped = self._steps == self._steps_at_update and self._has_gradients
        if scaler.is_enabled() and was_skipped and self._captured is None:
            skipped, self._step, self._has_gradients = self._step, Step(None, 0), False
            if self._steps >= _SET_UP_STEPS and not self._clock.is_released:
                skipped.loss, skipped.skipped = None, torch.tensor(True)
                self._tick(skipped)
        self._steps_at_update = self._steps

    def fetch(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        in_main = threading.current_thread() is threading.main_thread()
        profiler = self._clock.profiler if in_main and self._is_connected else None
        start = perf_counter()
        with profiler.phase("input") if profiler else nullcontext():
            batch = fetch(iterator)
        if in_main:
            self._step.input_seconds = (self._step.input_seconds or 0) + perf_counter() - start
        self._fetched.add(iterator, batch)
        return batch

    def save(self, save: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._is_connected:
            self._clock.note_checkpoint()
        return save(*arguments, **keywords)

    def begin_capture(self, begin: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        if self._is_connected:
            self._clock.stop_watching_queue()  # Its thread's calls would spoil the capture.
        begin(*arguments, **keywords)
        self._outside_capture = self._step, self._has_gradients
        self._captured, self._step, self._has_gradients = [], Step(None, 0), False

    def end_capture(self, end: Callable[..., None], cuda_graph: Any) -> None:
        # A graph may hold whole steps, or a backward pass whose optimizer is outside it.
        unfinished = self._step if self._has_gradients else None
        cuda_graph.hwbench_contents = self._captured, unfinished
        self._captured = None
        self._step, self._has_gradients = self._outside_capture
        end(cuda_graph)

    def replay(self, replay: Callable[..., None], cuda_graph: Any) -> None:
        replay(cuda_graph)
        steps, unfinished = getattr(cuda_graph, "hwbench_contents", ([], None))
        for step in steps:
            self._add_replayed(step)
            self._end_step()
        if unfinished:
            self._add_replayed(unfinished)

    def _add_replayed(self, captured: Step) -> None:
        self._add_backward_pass(captured.loss)
        if captured.skipped is not None:
            self._step.skipped = captured.skipped.clone()


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, wrapped)
