"""The step clock: every timed loop tells it about each optimizer step."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from itertools import pairwise, starmap
from pathlib import Path
from typing import Any, Literal

import torch
from torch._dynamo.callback import on_compile_end, on_compile_start

from pytest_hwbench.recording import take_recorded
from pytest_hwbench.worker.added_work import added_work
from pytest_hwbench.worker.backend import Backend
from pytest_hwbench.worker.counting.counter import WorkCounter
from pytest_hwbench.worker.model_inputs import ModelInputs
from pytest_hwbench.worker.own_time import LoneThread, OwnClock
from pytest_hwbench.worker.preload import torch_import_seconds
from pytest_hwbench.worker.private import uploads
from pytest_hwbench.worker.profiler import Profiler
from pytest_hwbench.worker.protocol import (
    Alive,
    Channel,
    Compiling,
    Facts,
    Job,
    Order,
    Ready,
    StartUp,
    StepSize,
    Turn,
)
from pytest_hwbench.worker.recompilations import Recompilations
from pytest_hwbench.worker.sampler import Sampler
from pytest_hwbench.worker.stack import describe_stack, describe_variables

_TUNING_STEPS = 2
_IDLE_SECONDS = 0.3


@dataclass(slots=True)
class Step:
    """What a loop knows about a step. Tensors stay on the device until the turn ends."""

    loss: torch.Tensor | None = None
    samples: int = 1
    tokens: int | None = None
    flops: float | None = None
    skipped: torch.Tensor | None = None
    """Whether the gradient scaler left the weights as they were."""
    input_seconds: float | None = None
    token_marks: Sequence[Any] = ()
    """A generation's start, and the end of each of its tokens."""


class StepClock:
    """Runs a loop in the turns that the host asks for, with one device sync per turn."""

    def __init__(
        self, job: Job, backend: Backend, channel: Channel, began: float | None = None
    ) -> None:
        """`began` is when the rank started, by `time.perf_counter`."""
        self.profiler: Profiler | None = None
        self.task = "train"
        """The name that the measurement gives to its task."""
        self.ignores: list[Literal["scale", "data"]] = []
        self.inputs = ModelInputs()
        self._began = began or time.perf_counter()
        self._watched = job.watched
        self._checkpoints = 0
        if job.watched:
            self._count_checkpoints()
        self._sampler = Sampler.for_rank() if job.sampled else None
        self._set_up_steps = 0
        self._recompilations = Recompilations(
            lambda: self._set_up_steps + self._taken + len(self._steps) + 1
        )
        self._case = job.case
        self._backend = backend
        self._channel = channel
        self.counter = WorkCounter(job, backend) if job.counted else None
        self._job = job
        self._counting = False
        self._lone_thread = LoneThread()
        self._added_work = None
        if job.added_work:
            on_accelerator = job.case.traits.is_accelerator
            self._added_work = added_work(
                job.added_work, backend.device, on_accelerator=on_accelerator
            )
        self._taken = 0
        self._wanted = 0
        self._steps: list[Step] = []
        self._marks: list[Any] = []
        self._end_watch: Callable[[], float | None] | None = None
        on_compile_start(lambda _: channel.send(Compiling(active=True)))
        on_compile_end(lambda _: channel.send(Compiling(active=False)))
        if self._sampler:
            self._sampler.start()

    def keep_alive(self) -> None:
        """Restart the wait for set-up, after an untimed step."""
        self._channel.send(Alive())

    def start(
        self, work: StepSize, facts: Facts | None = None, batches_in_flight: int = 0, steps: int = 0
    ) -> None:
        """Report that set-up, which took some `steps`, is over, and wait for the first turn."""
        self._stop_sampling()
        self._set_up_steps = steps
        seconds = time.perf_counter() - self._began
        ready = Ready(
            work=work,
            facts=replace(facts or Facts(), task=self.task),
            batches_in_flight=batches_in_flight,
            stack=describe_stack(self._backend),
            variables=describe_variables(),
            ignores=self.ignores,
            start_up=StartUp(torch_seconds=torch_import_seconds(), seconds=seconds, steps=steps),
        )
        self._channel.send(ready)
        self._await_turn()

    def tick(self, step: Step) -> None:
        """End a step. After a turn's last step, this returns when the next turn begins."""
        if self._added_work:
            self._added_work()
        self._marks.append(self._backend.mark())
        self._steps.append(step)
        if self.counter:
            self.counter.end_step()
        if self.inputs.watching:
            self.inputs.end_step()
        if len(self._steps) == self._wanted:
            self._channel.send(self._account())
            if self._taken < _TUNING_STEPS <= self._taken + self._wanted:
                self._backend.forget_autotuning()
            self._taken += self._wanted
            if self._watched:
                self.inputs.follow(True)
            self._await_turn()

    def end_job(self) -> None:
        """In a watched job, report that the work is over, and never return."""
        if not (self._watched and self._wanted):
            return
        if self.profiler:
            self.profiler.stop()
            self.profiler = None
        self._marks.append(self._backend.mark())
        self.inputs.end_job()
        turn = self._account()
        turn.ending_seconds = turn.ends.pop() - (turn.ends[-1] if turn.ends else 0.0)
        while True:
            self._channel.send(turn)
            self._next_steps()
            turn = Turn(ending_seconds=turn.ending_seconds)

    def _count_checkpoints(self) -> None:
        save = torch.save

        @wraps(save)
        def counted(*arguments: Any, **keywords: Any) -> None:
            self._checkpoints += 1
            save(*arguments, **keywords)

        torch.save = counted

    def _stop_sampling(self) -> None:
        if self._sampler:
            self._sampler.stop()

    def _next_steps(self) -> Order:
        while not (order := self._channel.next_turn()).steps:
            if not order.report:
                time.sleep(_IDLE_SECONDS)
            stacks = self._sampler.take() if self._sampler and order.report else []
            self._channel.send(Turn(stacks=stacks))
        return order

    def _await_turn(self) -> None:
        order = self._next_steps()
        self._wanted = order.steps
        self.inputs.watch(order.watch)
        if order.profile:
            path = order.trace and f"{order.trace}.rank{self._case.rank}.json.gz"
            # Compiled code would be compiled again under the mode that finds origins.
            origins = order.origins and not self._recompilations.any_compiled
            self.profiler = Profiler(self._backend, path, origins=origins)
        if self._case.world_size > 1:
            self._backend.barrier()
        self._backend.synchronize()
        self._backend.take_fallbacks()
        if self.profiler:
            self.profiler.begin()
        self._end_watch = self._backend.watch_queue() if order.watch_queue else None
        self._steps = []
        if self._sampler and order.sample:
            self._sampler.start()
        if order.count:
            self.counter = self.counter or WorkCounter(self._job, self._backend)
            self.counter.begin()
        self._counting = order.count
        self._lone_thread = LoneThread()
        if order.shared:
            self._backend.now = OwnClock()
        self._marks = [self._backend.mark()]

    def _account(self) -> Turn:
        backend, steps = self._backend, self._steps
        self._stop_sampling()
        counts = None
        if self.counter and self._counting:
            counts = self.counter.finish(
                len(steps) or 1, compiled=self._recompilations.any_compiled
            )
        backend.synchronize()
        host_share = self._end_watch() if self._end_watch else None
        profile = self.profiler.finish(len(steps)) if self.profiler else None
        self.profiler = None
        start, *ends = self._marks
        turn = Turn(
            ends=[backend.seconds_between(start, end) for end in ends],
            fallbacks=backend.take_fallbacks(),
            losses=[None if step.loss is None else float(step.loss.cpu()) for step in steps],
            samples=[step.samples for step in steps],
            tokens=[step.tokens for step in steps],
            flops=[step.flops for step in steps],
            skipped=[bool(step.skipped) for step in steps],
            input_seconds=[step.input_seconds for step in steps],
            token_seconds=[
                list(starmap(backend.seconds_between, pairwise(step.token_marks)))
                for step in steps
                if step.token_marks
            ],
            peak_memory_bytes=backend.peak_memory_bytes(),
            model_inputs=(self.inputs.elements, self.inputs.shape),
            threads=torch.get_num_threads(),
            lone_thread=self._lone_thread.did_all(),
            compilations=backend.compilations(),
            host_share=host_share,
            notes=backend.notes(),
            recorded=take_recorded(),
            profile=profile,
            counts=counts,
            recompilations=self._recompilations.take(),
        )
        if self._job.held_back_folder:
            turn.held_back = uploads.held_back(Path(self._job.held_back_folder))
        if self._watched:
            turn.memory_bytes, turn.evaluations = backend.memory_bytes(), self.inputs.evaluations
            turn.checkpoints = self._checkpoints
        return turn
