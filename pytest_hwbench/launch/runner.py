"""One side's launch: its workers, and the steps that they have taken so far."""

import itertools
import math
import time
from dataclasses import dataclass
from statistics import fmean

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.launch.servers import ForkServer
from pytest_hwbench.launch.side import Side
from pytest_hwbench.launch.workers import PREPARATION_TIMEOUT_SECONDS, Message, Workers
from pytest_hwbench.records.measurement import Launch, Work

_KEPT_LOSSES = 200


class Diverged(HwbenchError):
    """The code under test gave a loss that is not finite."""


@dataclass(frozen=True, slots=True)
class Step:
    """A step of all the ranks together."""

    seconds: float
    loss: float
    samples: int
    tokens: int | None
    flops: float | None
    skipped: bool


def merge_ranks(turns: list[Message]) -> list[Step]:
    """Join the ranks' accounts of a turn. A step ends when the slowest rank ends it."""

    def by_step(field: str) -> list[tuple[float, ...]]:
        return list(zip(*(turn[field] for turn in turns), strict=True))

    ends = [0.0, *map(max, by_step("ends"))]
    return [
        Step(
            seconds=max(end - start, 1e-9),
            loss=sum(losses) / len(losses),
            samples=int(sum(samples)),
            tokens=None if None in tokens else int(sum(tokens)),
            flops=None if None in flops else sum(flops),
            skipped=any(skipped),
        )
        for (start, end), losses, samples, tokens, flops, skipped in zip(
            itertools.pairwise(ends),
            *map(by_step, ("losses", "samples", "tokens", "flops", "skipped")),
            strict=True,
        )
    ]


class Runner:
    def __init__(self, side: Side, server: ForkServer, timeout: float) -> None:
        self.steps: list[Step] = []
        self.peak_memory_bytes = 0
        self.most_memory_bytes = 0
        """The peak with the first steps' autotuning counted in."""
        self.threads = side.job.threads
        self.settled = False
        self._side = side
        self._timeout = timeout
        self._warmup_steps = 0
        self._warmup_compilations = 0
        server.wait_until_ready()
        self._started = time.monotonic()
        self._name = f"the worker for {side.label}" if side.label else "the worker"
        self._workers = Workers(server, side.job, self._name)

    def take_first_step(self) -> None:
        case = self._side.job.case
        prepares = case.compile or case.data != "synthetic"
        ready = self._workers.collect(PREPARATION_TIMEOUT_SECONDS if prepares else self._timeout)
        self.run(1)
        self._seconds_to_first_step = time.monotonic() - self._started
        self.work = Work(**ready[0]["work"], samples_per_step=self.steps[0].samples)
        self.stack: dict[str, str] = ready[0]["stack"]
        self.batches_in_flight: int = ready[0]["batches_in_flight"]

    @property
    def step_seconds(self) -> float:
        """What a step takes now."""
        recent = self.steps[max(1, len(self.steps) // 2) :] or self.steps
        return fmean(step.seconds for step in recent)

    def run(self, count: int) -> None:
        expected = 2 * (count - 1) * self.step_seconds if self.steps else 0
        turns = self._workers.take_turn(count, self._timeout + expected)
        for step in merge_ranks(turns):
            self.steps.append(step)
            if not math.isfinite(step.loss):
                error = HwbenchError if self._side.label else Diverged
                raise error(f"{self._name}'s loss is {step.loss} at step {len(self.steps)}")
        self.peak_memory_bytes = max(turn["peak_memory_bytes"] for turn in turns)
        self.most_memory_bytes = max(self.most_memory_bytes, self.peak_memory_bytes)
        self.threads = turns[0]["threads"]

    def end_warmup(self) -> None:
        self._warmup_steps = len(self.steps)
        self._warmup_compilations = self._workers.compilations

    def record(self, probes: dict[str, float], probed_apart: bool) -> Launch:
        warmup, after = self.steps[: self._warmup_steps], self.steps[self._warmup_steps :]
        timed = [step for step in after if not step.skipped]
        if not timed:
            raise HwbenchError(
                f"{self._name}'s gradient scaler skipped all {len(after)} timed steps: "
                "the gradients overflow in fp16"
            )
        samples = sum(step.samples for step in timed)
        if samples <= 0:
            raise HwbenchError(f"{self._name}'s batches hold no samples")
        tokens, flops = [step.tokens for step in timed], [step.flops for step in timed]
        return Launch(
            seconds_to_first_step=_rounded(self._seconds_to_first_step),
            warmup_seconds=[_rounded(step.seconds) for step in warmup],
            settled=self.settled,
            step_seconds=[_rounded(step.seconds) for step in timed],
            skipped_seconds=[_rounded(step.seconds) for step in after if step.skipped],
            compilations=self._workers.compilations - self._warmup_compilations,
            samples=samples,
            tokens=None if None in tokens else sum(filter(None, tokens)),
            flops=None if None in flops else sum(filter(None, flops)),
            peak_memory_bytes=self.peak_memory_bytes,
            losses=[_rounded(step.loss, 7) for step in self.steps[:_KEPT_LOSSES]],
            probes={name: _rounded(seconds) for name, seconds in probes.items()},
            probed_apart=probed_apart,
        )

    def close(self) -> None:
        self._workers.close()


def _rounded(value: float, digits: int = 5) -> float:
    return float(f"{value:.{digits}g}")
