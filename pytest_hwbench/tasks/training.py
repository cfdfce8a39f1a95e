"""The built-in training loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pytest_hwbench.case import Evaluation, Training
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.strategies.base import Outcome, prepare
from pytest_hwbench.tasks.feed import Feed
from pytest_hwbench.worker.backend import Backend
from pytest_hwbench.worker.batches import count_parameters
from pytest_hwbench.worker.clock import StepClock
from pytest_hwbench.worker.protocol import Facts, Job, StepSize


def train(training: Training, job: Job, backend: Backend, clock: StepClock) -> None:
    """Take steps for as long as the clock returns."""
    size = count_parameters(training.model.parameters())
    prepared = prepare(training, job.case, backend)
    feed = Feed(training, job.case, job.case.layout.accumulation)
    take_steps(prepared.step, feed, backend, clock, size, described(training))


def described(training: Training, evaluation: Evaluation | None = None) -> Facts:
    """What the factory says of its recipe and its data."""
    notes = [*notes_of(training), *notes_of(evaluation)]
    if not isinstance(training.recipe, str | None):
        raise HwbenchError(f"Training.recipe must be a string, not {training.recipe!r}")
    return Facts(recipe=training.recipe, notes=list(dict.fromkeys(notes)))


def notes_of(built: object) -> list[str]:
    said = getattr(built, "notes", ())
    return [said] if isinstance(said, str) else list(map(str, said))


def take_steps(
    step: Callable[[Sequence[Any]], Outcome],
    feed: Feed,
    backend: Backend,
    clock: StepClock,
    size: StepSize,
    facts: Facts,
) -> None:
    clock.start(
        replace(size, input_shapes=feed.input_shapes),
        replace(facts, epoch_samples=feed.epoch_samples),
        feed.in_flight,
    )
    while True:
        if clock.profiler:
            with clock.profiler.phase("input"):
                batches, account = feed.take(backend.move)
        else:
            batches, account = feed.take(backend.move)
        account.loss, account.skipped = step(batches)
        clock.tick(account)
