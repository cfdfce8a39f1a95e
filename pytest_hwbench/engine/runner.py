"""One side's launch: its workers, and the steps that they have taken so far."""

import itertools
import math
import time
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import cast

from pytest_hwbench.case import Case
from pytest_hwbench.engine.recorded import RecordedValues
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.processes.host import Host
from pytest_hwbench.processes.workers import PREPARATION_TIMEOUT_SECONDS, Workers, with_output
from pytest_hwbench.records.measurement import Launch, Telemetry, Work
from pytest_hwbench.records.profile import Recompilation
from pytest_hwbench.worker.protocol import Order, Turn
from pytest_hwbench.workspace.side import Side

_COMPILING_STEPS = 2
_CAPTURING_STEPS = 3
"""A CUDA graph is captured within these, and another thread's call would spoil the capture."""
_KEPT_LOSSES = 200
KEPT_RECOMPILATIONS = 8


class ScriptEnded(HwbenchError):
    """A watched script came to its end in the middle of a turn."""


class Diverged(HwbenchError):
    """The code under test gave a loss that is not finite."""


@dataclass(frozen=True, slots=True)
class Step:
    """A step of all the ranks together."""

    seconds: float
    loss: float | None
    samples: int
    tokens: int | None
    flops: float | None
    skipped: bool
    input_seconds: float | None = None


def merge_ranks(turns: list[Turn]) -> list[Step]:
    """Join the ranks' accounts of a turn. A step ends when the slowest rank ends it."""

    def by_step(field: str) -> list[tuple[float, ...]]:
        return list(zip(*(getattr(turn, field) for turn in turns), strict=True))

    ends = [0.0, *map(max, by_step("ends"))]
    return [
        Step(
            seconds=max(end - start, 1e-9),
            loss=None if None in losses else sum(losses) / len(losses),
            samples=int(sum(samples)),
            tokens=None if None in tokens else int(sum(tokens)),
            flops=None if None in flops else sum(flops),
            skipped=any(skipped),
            input_seconds=None if None in waits else max(waits),
        )
        for (start, end), losses, samples, tokens, flops, skipped, waits in zip(
            itertools.pairwise(ends),
            *map(by_step, ("losses", "samples", "tokens", "flops", "skipped", "input_seconds")),
            strict=True,
        )
    ]


def set_up_timeout(case: Case, timeout: float) -> float:
    large = case.shape is not None and case.scale == "full"
    prepares = case.compile or case.static_shapes or large or case.data != "synthetic"
    return PREPARATION_TIMEOUT_SECONDS if prepares else timeout


def recompilations(turns: list[Turn]) -> list[Recompilation]:
    """Those of the rank that had most."""
    found = max((turn.recompilations for turn in turns), key=len)
    return [Recompilation(**asdict(each)) for each in found]


class Runner:
    """Drives one launch, and gathers what it reports."""

    def __init__(self, side: Side, host: Host, timeout: float) -> None:
        self.steps: list[Step] = []
        self.peak_memory_bytes: int | None = None
        self.most_memory_bytes = 0
        """The peak with the first steps' autotuning counted in."""
        self.settled = False
        self.lone_thread = True
        """Whether one thread did all the work of the timed steps."""
        self.model_inputs: list[int] = []
        self._model_input_shape: list[int] = []
        self.recorded = RecordedValues()
        self.held_back: set[str] = set()
        self._side = side
        self._host = host
        self._timeout = timeout
        self._warmup_steps = 0
        self._compilations = 0
        self._warmup_compilations = 0
        self._recompilations: list[Recompilation] = []
        self._token_seconds: list[list[float]] = []
        self._timed_turns = 0
        self._fallbacks: set[str] = set()
        self._host_shares: list[tuple[float, float]] = []
        """Each watched turn's share, and its length."""
        self._telemetry: Telemetry | None = None
        self._started = time.monotonic()
        self._name = side.worker_name
        self._workers = host.launch(side, self._name)

    @classmethod
    def started(cls, side: Side, host: Host, timeout: float) -> "Runner":
        """A launch that has taken its first step."""
        runner = cls(side, host, timeout)
        try:
            runner._take_first_step()
        except BaseException:
            runner.close()
            raise
        return runner

    def _take_first_step(self) -> None:
        ready = self._workers.collect(set_up_timeout(self._side.job.case, self._timeout))[0]
        self.ready, self.facts, self.batches_in_flight = ready, ready.facts, ready.batches_in_flight
        self.run(1)
        self._seconds_to_first_step = time.monotonic() - self._started
        self.work = Work(**vars(ready.work), samples_per_step=self.steps[0].samples)

    @property
    def step_seconds(self) -> float:
        """What a step takes now."""
        recent = self.steps[max(1, len(self.steps) // 2, len(self.steps) - 1000) :] or self.steps
        return fmean(step.seconds for step in recent)

    @property
    def compilations(self) -> int:
        """By torch.compile, so far."""
        return self._workers.compilations

    def run(self, count: int) -> None:
        warming_up = not self._warmup_steps
        order = Order(
            steps=count,
            # The first step is not watched, so that a compiler never sees the watching.
            watch=warming_up and bool(self.steps),
            watch_queue=warming_up and len(self.steps) >= _CAPTURING_STEPS,
        )
        self._note(self._take_turn(order, self._timeout))

    @staticmethod
    def run_at_once(runners: "list[Runner]", count: int) -> None:
        """Have launches on this machine share their core for one turn."""
        order, launches = Order(steps=count, shared=True), [x._workers for x in runners]
        expected = 2 * count * sum(runner.step_seconds for runner in runners)
        for workers in launches:
            cast(Workers, workers).send(order)
        for runner, workers in zip(runners, launches, strict=True):
            runner._note(cast(Workers, workers).end_turn(runner._timeout + expected))

    def _note(self, turns: list[Turn]) -> None:
        warming_up = not self._warmup_steps
        self._check_running(turns)
        if not warming_up:
            self.lone_thread &= all(turn.lone_thread for turn in turns)
            self._recompilations += recompilations(turns)
            self._token_seconds += [step for turn in turns for step in turn.token_seconds]
        # The ranks wait for the one whose host is slowest.
        if shares := [x.host_share for x in turns if x.host_share is not None]:
            self._host_shares.append((max(shares), max(x.ends[-1] for x in turns)))
        self.facts.notes = list(dict.fromkeys([*self.facts.notes, *turns[0].notes]))
        self.model_inputs, self._model_input_shape = turns[0].model_inputs
        self.recorded.add([turn.recorded for turn in turns], timed=not warming_up)
        for step in merge_ranks(turns):
            self.steps.append(step)
            if not (math.isfinite(step.loss or 0) or self._side.job.compile_only):
                error = HwbenchError if self._side.label else Diverged
                message = f"{self._name}'s loss is {step.loss} at step {len(self.steps)}"
                raise error(with_output(message, self._workers.last_output()))
        peaks = [turn.peak_memory_bytes for turn in turns]
        self.peak_memory_bytes = None if None in peaks else max(peak or 0 for peak in peaks)
        self.most_memory_bytes = max(self.most_memory_bytes, self.peak_memory_bytes or 0)
        self.threads = turns[0].threads
        self._compilations = self._workers.compilations + max(x.compilations for x in turns)
        self._fallbacks.update(name for turn in turns for name in turn.fallbacks)
        self._timed_turns += 1

    def ask(self, order: Order) -> list[Turn]:
        """Take a turn that is no part of the measurement."""
        turns = self._take_turn(order, 2 * self._timeout)
        self._check_running(turns)
        return turns

    def _check_running(self, turns: list[Turn]) -> None:
        if any(turn.ending_seconds is not None for turn in turns):
            raise ScriptEnded(f"{self._name}'s script ended before its steps were over")

    def _take_turn(self, order: Order, timeout: float) -> list[Turn]:
        if self._side.job.case.static_shapes and len(self.steps) < _COMPILING_STEPS:
            timeout = PREPARATION_TIMEOUT_SECONDS  # XLA doesn't say when it compiles.
        expected = 2 * max(0, order.steps - 1) * self.step_seconds if self.steps else 0
        turns = self._workers.take_turn(order, timeout + expected)
        self.held_back.update(address for turn in turns for address in turn.held_back)
        return turns

    def prepare_to_wait(self) -> None:
        """Let NCCL's watchdog see the last collective end, or a long pause would time it out."""
        case = self._side.job.case
        if case.traits.has_watchdog and case.world_size > 1:
            self._workers.take_turn(Order(steps=0), self._timeout)

    def end_warmup(self) -> None:
        self._warmup_steps = len(self.steps)
        self._warmup_compilations = self._compilations
        self._timed_turns = 0
        self._fallbacks.clear()

    def end_timing(self) -> None:
        self._telemetry = self._host.telemetry(self._workers, self._timed_turns)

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
        waits = [step.input_seconds for step in timed if step.input_seconds is not None]
        losses = [rounded(step.loss, 7) for step in self.steps if step.loss is not None]
        shares = [*zip(*self._host_shares, strict=True)]
        each_call = self.work.declared_bytes
        return Launch(
            seconds_to_first_step=rounded(self._seconds_to_first_step),
            warmup_seconds=[rounded(step.seconds) for step in warmup],
            settled=self.settled,
            step_seconds=[rounded(step.seconds) for step in timed],
            skipped_seconds=[rounded(step.seconds) for step in after if step.skipped],
            compilations=self._compilations - self._warmup_compilations,
            recompilations=self._recompilations[:KEPT_RECOMPILATIONS],
            samples=samples,
            tokens=None if None in tokens else sum(filter(None, tokens)),
            model_inputs=self.model_inputs,
            model_input_shape=self._model_input_shape,
            flops=None if None in flops else sum(filter(None, flops)),
            bytes=each_call and each_call * samples,
            first_token_seconds=[rounded(step[0]) for step in self._token_seconds],
            token_seconds=[rounded(x) for step in self._token_seconds for x in step[1:]],
            recorded=self.recorded.values(),
            peak_memory_bytes=self.peak_memory_bytes,
            losses=losses[:_KEPT_LOSSES],
            last_loss=losses[-1] if losses else None,
            input_seconds=rounded(sum(waits)) if waits else None,
            fallbacks=sorted(self._fallbacks),
            telemetry=self._telemetry,
            host_share=round(fmean(*shares), 3) if shares else None,
            probes={name: rounded(seconds) for name, seconds in probes.items()},
            probed_apart=probed_apart,
        )

    def close(self) -> None:
        self._workers.close()


def rounded(value: float, digits: int = 5) -> float:
    return float(f"{value:.{digits}g}")
