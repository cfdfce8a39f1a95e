"""Timing forward passes after some untimed training, with the model's quality beside them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from pytest_hwbench.case import Case, Evaluation
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.strategies.base import Outcome, autocast, prepare
from pytest_hwbench.tasks.feed import Feed
from pytest_hwbench.tasks.training import described, take_steps
from pytest_hwbench.worker.backend import Backend
from pytest_hwbench.worker.batches import count_parameters
from pytest_hwbench.worker.clock import StepClock
from pytest_hwbench.worker.protocol import Job


def evaluate(evaluation: Evaluation, job: Job, backend: Backend, clock: StepClock) -> None:
    case, training = job.case, evaluation.training
    size = count_parameters(training.model.parameters())
    prepared = prepare(training, case, backend)
    if job.epochs or evaluation.training_steps:
        _train_untimed(prepared.step, evaluation, job, backend, clock)
    prepared.model.eval()

    def score(batch: Any) -> dict[str, torch.Tensor]:
        with torch.no_grad(), autocast(case, backend.device):
            scores = dict(evaluation.score(prepared.model, batch))
        if "loss" not in scores:
            raise HwbenchError(f"Evaluation.score must return a `loss`; it gave {list(scores)}")
        backend.end_step()
        return scores

    metrics = _metrics(evaluation, score, case, backend, clock) if job.scored else {}
    facts = replace(described(training, evaluation), metrics=metrics)
    feed = Feed(evaluation, case, 1)
    take_steps(lambda batches: (score(batches[0])["loss"], None), feed, backend, clock, size, facts)


def _train_untimed(
    step: Callable[[Sequence[Any]], Outcome],
    evaluation: Evaluation,
    job: Job,
    backend: Backend,
    clock: StepClock,
) -> None:
    feed = Feed(evaluation.training, job.case, job.case.layout.accumulation)
    if job.epochs and feed.epoch_samples is None:
        raise HwbenchError("--hw-epochs needs an epoch's size: set Training.epoch_samples")
    samples_a_step = feed.first_samples * job.case.data_parallel_size * job.case.layout.accumulation
    steps = evaluation.training_steps
    if job.epochs and feed.epoch_samples:
        steps = math.ceil(job.epochs * feed.epoch_samples / samples_a_step)
    for _ in range(steps):
        step(feed.take(backend.move)[0])
        clock.keep_alive()


def _metrics(
    evaluation: Evaluation,
    score: Callable[[Any], dict[str, torch.Tensor]],
    case: Case,
    backend: Backend,
    clock: StepClock,
) -> dict[str, float]:
    if isinstance(evaluation.batches, itertools.cycle | itertools.repeat):
        raise HwbenchError("Evaluation.batches must end: pass a list or a DataLoader")
    totals: dict[str, float] = defaultdict(float)
    for batch in evaluation.batches:
        for name, value in score(backend.move(batch)).items():
            totals[name] += float(value.cpu())
        clock.keep_alive()
    if not totals:
        raise HwbenchError("Evaluation.batches is empty")
    sums = list(totals.values())
    if case.world_size > 1:
        summed = torch.tensor(sums, device=backend.device)
        torch.distributed.all_reduce(summed)
        sums = [total / case.layout.group_size for total in summed.tolist()]
    metrics = evaluation.metrics(dict(zip(totals, sums, strict=True)))
    if faulty := [f"{name} is {x}" for name, x in metrics.items() if not math.isfinite(x)]:
        raise HwbenchError(f"the evaluation's {' and '.join(faulty)}")
    return {name: float(value) for name, value in metrics.items()}
