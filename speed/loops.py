"""The loops that the harness is held against. They run in workers, and answer on a socket."""

import itertools
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from time import perf_counter
from typing import Any

import torch
from torch import nn
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from pytest_hwbench import Case, Training, workloads
from pytest_hwbench.worker.own_time import OwnClock

_HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def workload(case: Case, name: str) -> Training:
    training: Training = _mlp(case) if name == "mlp" else getattr(workloads, name)(case)
    return training


def rival(
    case: Case, name: str, loop: str, address: str, lead: int, turn: int, shared: bool
) -> Training:
    """A factory that never returns: it trains by itself, a turn each time that it is asked.

    A turn's `lead` steps are not timed. They warm the caches, as if the loop had never rested.
    """
    training = workload(case, name)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        stopwatch = _Stopwatch(connection, case, lead, turn, shared)
        _LOOPS[loop](training, case, _schedule(training, lead, turn), stopwatch.tick)
    raise AssertionError("the batches are endless")


def _mlp(case: Case) -> Training:
    """About 2 ms a step on a CPU core."""
    batches = [
        {"x": torch.randn(case.batch_size, 256), "y": torch.randint(10, (case.batch_size,))}
        for _ in range(10)
    ]
    return Training(
        model=nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10)),
        batches=itertools.cycle(batches),
        loss=lambda model, batch: nn.functional.cross_entropy(model(batch["x"]), batch["y"]),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.001),
    )


def _schedule(training: Training, lead: int, turn: int) -> Iterator[Any]:
    """The harness's batches after its first, so that each turn times the same ones."""
    batches = itertools.islice(training.batches, 1, None)
    while timed := list(itertools.islice(batches, turn)):
        yield from itertools.islice(itertools.cycle(timed), lead)
        yield from timed


class _Stopwatch:
    """Times a loop's turns, and waits between them."""

    def __init__(
        self, connection: socket.socket, case: Case, lead: int, turn: int, shared: bool
    ) -> None:
        self._connection = connection
        self._wait: Callable[[], None] = torch.cuda.synchronize if case.backend == "cuda" else bool  # type: ignore[assignment]
        self._now = OwnClock() if shared else perf_counter
        self._lead, self._period = lead, lead + turn
        self._await_turn()

    def tick(self) -> None:
        self._taken += 1
        if self._taken == self._lead:
            self._wait()
            self._start = self._now()
        elif self._taken == self._period:
            self._wait()
            self._connection.sendall(b"%r\n" % (self._now() - self._start))
            self._await_turn()

    def _await_turn(self) -> None:
        self._connection.recv(1)
        self._taken, self._start = 0, self._now()


def _bare(training: Training, case: Case, batches: Iterator[Any], tick: Callable[[], None]) -> None:
    model = training.model.to(case.backend).train()
    parameters = list(model.parameters())
    optimizer = training.optimizer(parameters)
    half, on_gpu = _HALF_TYPES.get(case.precision), case.backend == "cuda"
    scaler = torch.amp.GradScaler(case.backend) if case.precision == "fp16" else None
    for batch in batches:
        if on_gpu:
            batch = {name: tensor.cuda(non_blocking=True) for name, tensor in batch.items()}
        with torch.autocast(case.backend, half) if half else nullcontext():
            loss = training.loss(model, batch)
        (scaler.scale(loss) if scaler else loss).backward()
        if training.max_grad_norm:
            if scaler:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters, training.max_grad_norm)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.zero_grad()
        del loss  # Its graph would otherwise live through the next forward pass.
        tick()


def _trainer(
    training: Training, case: Case, batches: Iterator[Any], tick: Callable[[], None]
) -> None:
    class Model(nn.Module):
        """The workload's model and loss, in the form that Trainer calls."""

        def __init__(self) -> None:
            super().__init__()
            self.inner = training.model

        def forward(self, batch: Any) -> dict[str, torch.Tensor]:
            return {"loss": training.loss(self.inner, batch)}

    class Batches(torch.utils.data.IterableDataset[Any]):
        """The workload's batches, already collated."""

        def __iter__(self) -> Iterator[Any]:
            return batches

    class Ticks(TrainerCallback):
        """Tells the stopwatch when a step ends."""

        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # Or Trainer would wrap the model in DDP.
        del os.environ[name]
    model = Model().to(case.backend)
    arguments = TrainingArguments(
        tempfile.mkdtemp(),
        max_steps=10**9,
        per_device_train_batch_size=1,  # Each item is a whole batch, already collated.
        accelerator_config={"dispatch_batches": False, "non_blocking": case.backend == "cuda"},
        max_grad_norm=training.max_grad_norm or 0,
        lr_scheduler_type="constant",
        use_cpu=case.backend == "cpu",
        fp16=case.precision == "fp16",
        bf16=case.precision == "bf16",
        remove_unused_columns=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(
        model,
        arguments,
        data_collator=lambda items: {"batch": items[0]},
        train_dataset=Batches(),
        optimizers=(training.optimizer(list(model.parameters())), None),
        callbacks=[Ticks()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()


_LOOPS = {"bare": _bare, "trainer": _trainer}
