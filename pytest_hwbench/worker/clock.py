"""The step clock: every timed loop tells it about each optimizer step."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from typing import Any, Literal

import torch
from torch._dynamo.callback import on_compile_end, on_compile_start

from pytest_hwbench.recording import take_recorded
from pytest_hwbench.worker import reads, sampler
from pytest_hwbench.worker.added_work import added_work
from pytest_hwbench.worker.backend import Backend
from pytest_hwbench.worker.counting.counter import WorkCounter
from pytest_hwbench.worker.model_inputs import ModelInputs
from pytest_hwbench.worker.own_time import LoneThread, OwnClock
from pytest_hwbench.worker.profiler import Profiler
from pytest_hwbench.worker.protocol import (
    Alive,
    Channel,
    Compiling,
    Facts,
    Job,
    Ready,
    StepSize,
    Turn,
)
from pytest_hwbench.worker.recompilations import Recompilations
from pytest_hwbench.worker.source_lines import by_own_line
from pytest_hwbench.worker.stack import describe_loaded, describe_switches, describe_variables

_TUNING_STEPS = 2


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
        self, job: Job, backend: Backend, channel: Channel, counter: WorkCounter | None = None
    ) -> None:
        self.channel = channel
        self.profiler: Profiler | None = None
        self.task = "train"
        """The name that the measurement gives to its task."""
        self.ignores: list[Literal["scale", "data"]] = []
        self.rank, self.world_size = job.case.rank, job.case.world_size
        self.inputs = ModelInputs()
        self.switches: dict[str, str] = {}
        """As a backward pass found them, since a job may set some for that pass alone."""
        self._module_count = 0
        self.is_released = False
        """Whether the job runs on by itself, and no more of its steps are timed."""
        self._checkpoints: set[int] = set()
        """The steps after which something was saved."""
        self._began = self._cpu_at_start = 0.0
        self._set_up_steps = 0
        self._recompilations = Recompilations(
            lambda: self._set_up_steps + self._taken + len(self._steps) + 1
        )
        self._backend = backend
        self.counter = counter or (WorkCounter(job, backend) if job.counted else None)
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

    def keep_alive(self, steps: int = 0) -> None:
        """Restart the wait for set-up, which has taken some `steps`."""
        self.channel.send(Alive(steps=steps))

    def note_checkpoint(self) -> None:
        """A checkpoint is often several files, so all that is saved between two steps is one."""
        self._checkpoints.add(self._taken + len(self._steps))

    def stop_watching_queue(self) -> None:
        if self._end_watch:
            self._end_watch()
        self._end_watch = None

    def start(
        self, work: StepSize, facts: Facts | None = None, batches_in_flight: int = 0, steps: int = 0
    ) -> None:
        """Report that set-up, which took some `steps`, is over, and wait for the first turn."""
        self._stop_sampling()
        reads.stop()
        self._set_up_steps, self._module_count = steps, len(sys.modules)
        if self._job.whole:
            self.inputs.follow(counts_samples=self.inputs.counts_samples)
        ready = Ready(
            work=work,
            facts=replace(facts or Facts(), task=self.task),
            batches_in_flight=batches_in_flight,
            loaded=describe_loaded(self._backend),
            switches=self.switches or describe_switches(),
            allocations=by_own_line(self._backend.take_allocations())
            if self._job.follows_allocations
            else [],
            variables=describe_variables(),
            ignores=self.ignores,
            rank=self.rank,
            world_size=self.world_size,
            python=sys.prefix,
            set_up_steps=steps,
        )
        self.channel.send(ready)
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
            self.channel.send(self._account())
            if self._taken < _TUNING_STEPS <= self._taken + self._wanted:
                self._backend.forget_autotuning()
            self._taken += self._wanted
            self._steps = []
            self._await_turn()

    def end_job(self) -> None:
        """Report the steps so far, since the script has come to its end."""
        if self.is_released or not self._wanted:
            return
        if self.profiler:
            self.profiler.stop()
            self.profiler = None
        self.inputs.end_job()
        # On a device with no clock, the last mark would be moved to now.
        self._backend.mark()
        self.channel.send(replace(self._account(), is_last=True))
        self._release()

    def _release(self) -> None:
        self.is_released = True
        self.inputs.stop()
        if sampler.current:
            sampler.current.resume()

    def _stop_sampling(self) -> None:
        if sampler.current:
            sampler.current.suspend()

    def _await_turn(self) -> None:
        order = self.channel.next_turn()
        if order.release:
            self._release()
            return
        self._wanted = order.steps
        self.inputs.watch(order.watch)
        if order.profile:
            path = order.trace and f"{order.trace}.rank{self.rank}.json.gz"
            # Compiled code would be compiled again under the mode that finds origins.
            origins = order.origins and not self._recompilations.any_compiled
            self.profiler = Profiler(self._backend, path, origins=origins)
        # A command's ranks may end a step apart, and one that waited for another would hang.
        if self.world_size > 1 and not self._job.command:
            self._backend.barrier()
        self._backend.synchronize()
        self._backend.take_fallbacks()
        if self.profiler:
            self.profiler.begin()
        self._end_watch = self._backend.watch_queue() if order.watch_queue else None
        if sampler.current and order.sample:
            sampler.current.resume()
        if order.count:
            self.counter = self.counter or WorkCounter(self._job, self._backend)
            self.counter.begin()
        self._counting = order.count
        self._lone_thread = LoneThread()
        if order.shared:
            self._backend.now = OwnClock()
        self._began, self._cpu_at_start = time.monotonic(), time.process_time()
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
            held_bytes=backend.held_bytes(),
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
            cpu_seconds=time.process_time() - self._cpu_at_start,
            began=self._began,
        )
        if len(sys.modules) != self._module_count:
            turn.loaded, self._module_count = describe_loaded(backend), len(sys.modules)
        if self._job.whole:
            turn.device_memory_bytes = backend.device_memory_bytes()
            turn.evaluations, turn.checkpoints = self.inputs.evaluations, len(self._checkpoints)
        return turn
