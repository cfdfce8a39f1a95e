"""Timing an unmodified script, by watching its optimizers, its loader and its backward passes."""

import runpy
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import wraps
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

from pytest_hwbench.case import Case
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.tasks.hand_updates import HandUpdates
from pytest_hwbench.tasks.training import count_parameters
from pytest_hwbench.worker import batches
from pytest_hwbench.worker.backend import Backend
from pytest_hwbench.worker.clock import Step, StepClock
from pytest_hwbench.worker.protocol import Facts, Job, Script, ScriptTooShort

# The second step shows what every step is like: the first may fetch batches ahead.
_SET_UP_STEPS = 2


def run_script(script: Script, job: Job, backend: Backend, clock: StepClock) -> None:
    clock.task = "train"
    watcher, source = _Watcher(job.case, backend, clock), script.source
    file, name = Path(source.file), Path(source.file).name
    sys.argv[:] = [str(file), *script.arguments]
    try:
        if source.module == "__main__":
            sys.path.insert(0, str(file.parent))
            runpy.run_path(str(file), run_name="__main__")
        else:
            sys.path[:0] = [str(source.import_folder), str(Path.cwd())]
            runpy.run_module(source.module, run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        if ending.code:
            raise HwbenchError(f"{name} exited with {ending.code!r}") from None
    clock.end_job()
    if not watcher.steps:
        raise HwbenchError(
            f"{name} ended and never stepped: a step is a torch.optim.Optimizer's step(), or with "
            "no optimizer, a change of the weights between backward passes, in the script's own "
            "process"
        )
    raise ScriptTooShort(
        f"{name} ended too early, after {watcher.steps} optimizer steps, before the warm-up and "
        "the timed steps were over: let it run longer (it is stopped when there are enough), "
        "or lower --hw-steps",
        watcher.steps - _SET_UP_STEPS,
    )


class _Watcher:
    """A step ends when the first optimizer that ever stepped steps again.

    With no optimizer, it ends at the first backward pass after an update of the weights.
    """

    def __init__(self, case: Case, backend: Backend, clock: StepClock) -> None:
        self.steps = 0
        self._case = case
        self._backend = backend
        self._clock = clock
        self._optimizers: list[torch.optim.Optimizer] = []
        self._depth = 0
        self._step = Step(None, 0)
        self._declared = False
        self._from_model = False
        values = clock.counter and clock.counter.values
        self._by_hand: HandUpdates | None = HandUpdates(values.writes if values else None)
        self._loader: _Loader | None = None
        self._fetched: deque[tuple[int, int | None]] = deque()
        """The samples and tokens of batches that no backward pass has followed yet."""
        self._steps_at_update = 0
        self._unscaled: Any = None
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))
        _wrap(torch.optim.Optimizer, "__init__", self._make_optimizer)
        _wrap(torch.autograd, "backward", self._backward)
        _wrap(torch.amp.GradScaler, "scale", self._scale)
        _wrap(torch.amp.GradScaler, "update", self._update)
        _wrap(_BaseDataLoaderIter, "__next__", self._fetch)

    def _make_optimizer(self, make: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        self._expect_optimizer()
        make(*arguments, **keywords)

    def _expect_optimizer(self) -> None:
        if self._by_hand and self.steps < _SET_UP_STEPS:
            self._by_hand, self.steps = None, 0

    def _before_step(self, *_: Any) -> None:
        self._expect_optimizer()  # It may have been unpickled.
        self._depth += 1  # One optimizer may wrap or extend another.

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        if self.steps < _SET_UP_STEPS and optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        if self._optimizers and optimizer is self._optimizers[0]:
            self._end_step()

    def _end_step(self) -> None:
        self.steps += 1
        step, self._step = self._step, Step(None, 0)
        if self.steps == 1:
            self._clock.inputs.follow(True)  # In case the next step reads no DataLoader.
            self._clock.keep_alive()
        elif self.steps == _SET_UP_STEPS:
            self._start(step)
        else:
            self._tick(step)

    def _tick(self, step: Step) -> None:
        if self._from_model:
            step.samples, step.tokens = self._clock.inputs.count(self._case.batch_size)
        elif self._declared:
            step.samples = self._case.batch_size
        self._backend.end_step()
        self._clock.tick(step)

    def _start(self, step: Step) -> None:
        case, distributed = self._case, torch.distributed
        formed = distributed.get_world_size() if distributed.is_initialized() else 1
        if formed != case.world_size:
            raise HwbenchError(
                f"a world of {case.world_size} ranks did not form: the script trains in a world "
                f"of {formed}. It must call init_process_group, as it would under torchrun"
            )
        groups = [group for each in self._optimizers for group in each.param_groups]
        parameters = {parameter for group in groups for parameter in group["params"]}
        parameters.update(self._by_hand.parameters if self._by_hand else ())
        wanted = self._backend.device.type
        if wanted not in (found := {parameter.device.type for parameter in parameters}):
            raise HwbenchError(f"the script trains on {', '.join(sorted(found))}, not on {wanted}")
        self._backend.attach()
        seen = torch.tensor(float(step.samples), device=self._backend.device)
        if case.world_size > 1:  # One rank may read for all.
            distributed.all_reduce(seen)
        inputs, unseen = self._clock.inputs, not seen.item()
        self._from_model = unseen and bool(inputs.count(case.batch_size)[0])
        self._declared = unseen and not self._from_model
        inputs.end_step()
        inputs.follow(self._from_model)
        loader = self._loader or _Loader()
        epoch = None if unseen else loader.batches and loader.batches * loader.batch_size
        self._clock.start(
            replace(count_parameters(parameters), input_shapes=loader.input_shapes),
            Facts(
                epoch_samples=epoch * case.world_size if epoch else None,
                samples_declared=self._declared,
                samples_from_model=self._from_model,
            ),
            batches.in_flight(()),
            _SET_UP_STEPS,
        )

    def _backward(self, backward: Callable[..., Any], tensors: Any, *rest: Any, **more: Any) -> Any:
        by_hand = None if torch.compiler.is_compiling() else self._by_hand
        if by_hand and by_hand.step_has_ended(tensors):
            self._end_step()
        step, loss = self._step, tensors if self._unscaled is None else self._unscaled
        self._unscaled = None
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            # A copy, since the script may go on to change its own.
            step.loss = loss.detach().clone() if step.loss is None else step.loss + loss.detach()
        # A thread that reads ahead has fetched later steps' batches too.
        ahead = self._loader is not None and self._loader.in_thread
        for _ in range(min(1, len(self._fetched)) if ahead else len(self._fetched)):
            samples, tokens = self._fetched.popleft()
            step.samples += samples
            step.tokens = None if tokens is None else (step.tokens or 0) + tokens
        return backward(tensors, *rest, **more)

    def _scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        self._unscaled = outputs
        return scale(scaler, outputs)

    def _update(self, update: Callable[..., Any], scaler: Any, *rest: Any, **more: Any) -> None:
        update(scaler, *rest, **more)
        if scaler.is_enabled() and not self._by_hand and self.steps == self._steps_at_update:
            skipped, self._step = self._step, Step(None, 0)
            if self.steps >= _SET_UP_STEPS:
                skipped.loss, skipped.skipped = None, torch.tensor(True)
                self._tick(skipped)
        self._steps_at_update = self.steps

    def _fetch(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        in_thread = threading.current_thread() is not threading.main_thread()
        profiler, start = self._clock.profiler, perf_counter()
        with profiler.phase("input") if profiler and not in_thread else nullcontext():
            batch = fetch(iterator)
        if not in_thread:
            self._step.input_seconds = (self._step.input_seconds or 0) + perf_counter() - start
        if self._loader is None or self._loader.sampler is not iterator._index_sampler:
            self._loader = _Loader.of(iterator, batch, self._case.batch_size, in_thread)
            self._fetched.clear()  # Those were not for training.
        self._fetched.append((self._loader.samples(iterator, batch), batches.count_tokens(batch)))
        return batch


@dataclass(frozen=True)
class _Loader:
    """The DataLoader that was read last."""

    sampler: object = None
    batch_size: int = 0
    batches: int | None = None
    input_shapes: dict[str, list[int]] = field(default_factory=dict)
    in_thread: bool = False

    @classmethod
    def of(cls, iterator: Any, batch: Any, declared: int, in_thread: bool) -> "_Loader":
        sampler = iterator._index_sampler
        size = getattr(sampler, "batch_size", None) or batches.count_samples(batch, declared)
        count = None
        with suppress(TypeError):  # An iterable data set has no length.
            count = len(sampler)
        return cls(sampler, size, count, batches.shapes(batch), in_thread)

    def samples(self, iterator: Any, batch: Any) -> int:
        """The sampler's word holds for any layout of a batch, but the last may be short."""
        if not getattr(self.sampler, "batch_size", None):
            return batches.count_samples(batch, self.batch_size)
        if iterator._num_yielded != self.batches:
            return self.batch_size
        return min(self.batch_size, batches.count_samples(batch, self.batch_size))


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, wrapped)
