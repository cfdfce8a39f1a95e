"""The driver of one side's launch: it asks for steps, and gathers all that the launch reports."""

import itertools
import math
import time
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Literal, cast

from pytest_hwbench.engine import pacing
from pytest_hwbench.engine.pacing import Pace, Plan
from pytest_hwbench.engine.recorded import RecordedValues
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.processes.host import Host, RunningLaunch
from pytest_hwbench.processes.samples import Samples
from pytest_hwbench.processes.workers import (
    PREPARATION_TIMEOUT_SECONDS,
    Progress,
    Workers,
    of_kind,
    with_output,
)
from pytest_hwbench.records.measurement import Telemetry, Work
from pytest_hwbench.records.profile import Recompilation
from pytest_hwbench.records.watch import SETTLING_STEPS
from pytest_hwbench.worker.protocol import Order, Ready, Turn
from pytest_hwbench.workspace.side import Side

Part = Literal["start_up", "steps", "ending"]

_COMPILING_STEPS = 2
_CAPTURING_STEPS = 3
"""A CUDA graph is captured within these, and another thread's call would spoil the capture."""
_MEMORY_READING_SHARE = 0.02
"""Of the time. A thread that waits for a disk gains whatever a reading takes."""
_IDLE_WEIGHT = 0.1
"""How much a wait adds to a stretch. It takes as long on a slow machine as on a fast one."""
_EXIT_SECONDS = 15
_STEP_FIELDS = ("ends", "losses", "samples", "tokens", "flops", "skipped", "input_seconds")


class ScriptEnded(HwbenchError):
    """A script came to its end in the middle of a turn that needed all its steps."""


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
    # As a script comes to its end, its ranks may be a step apart.
    columns = [zip(*(getattr(turn, name) for turn in turns), strict=False) for name in _STEP_FIELDS]
    steps, start = [], 0.0
    for ends, losses, samples, tokens, flops, skipped, waits in zip(*columns, strict=True):
        steps.append(
            Step(
                seconds=max(max(ends) - start, 1e-9),
                loss=None if None in losses else fmean(losses),
                samples=sum(samples),
                tokens=None if None in tokens else sum(tokens),
                flops=None if None in flops else sum(flops),
                skipped=any(skipped),
                input_seconds=None if None in waits else max(waits),
            )
        )
        start = max(ends)
    return steps


class Runner:
    """Drives one launch. Its processes start when it is first advanced."""

    def __init__(self, side: Side, host: Host, timeout: float) -> None:
        self.side = side
        self.steps: list[Step] = []
        self.warmup_steps = 0
        """How many of the steps were its warm-up, once that is over."""
        self.settled = False
        self.progress = Progress(answers=[], seconds=0)
        self.start_up_seconds = 0.0
        self.error: HwbenchError | None = None
        """What ended a whole job after it had taken enough steps."""

        self.last_turns: list[Turn] = []
        self.recorded = RecordedValues()
        self.recompilations: list[Recompilation] = []
        self.token_seconds: list[list[float]] = []
        self.fallbacks: list[set[str]] = []
        """For the warm-up's last turn, and for each timed one."""
        self.held_back: set[str] = set()
        self.host_shares: list[tuple[float, float]] = []
        """Each watched turn's share, and its length."""
        self.telemetry: Telemetry | None = None
        self.lone_thread = True
        """Whether one thread did all the work of the timed steps."""
        self.timed_seconds = self.computed_seconds = 0.0
        """The length of the timed turns, and the busiest rank's time on the CPU in them."""
        self.waited_outside: list[bool] = []
        """For each timed turn, whether a thread was left waiting for a disk or a network."""
        self.wall_ends: list[float] = []
        """When each step ended, by the clock that the job itself reads."""

        self.peak_memory_bytes: int | None = None
        self.most_memory_bytes = 0
        """The most that another launch could not have had, with the first steps' autotuning."""
        self.other_processes_bytes = 0
        self.memory: list[tuple[int, int]] = []
        """The bytes in use, after some number of steps beyond the first."""
        self.samples: dict[Part, Samples] = {}
        self.stretches: dict[Part, list[float]] = {"start_up": [0], "steps": [0], "ending": [0]}

        self._host = host
        self._timeout = timeout
        self._name = side.worker_name
        self._launch: RunningLaunch | None = None
        self._ready: Ready | None = None
        self._turn_timeout: float | None = None
        """While an order is unanswered, how long it may take."""
        self._seconds_at_order = 0.0
        self._is_closed = False
        self._compilations = self._warmup_compilations = 0
        self._host_peak_bytes = 0
        self._next_memory_reading = 0.0

    @classmethod
    def started(cls, side: Side, host: Host, timeout: float) -> "Runner":
        """A launch that has taken its first step."""
        runner = cls(side, host, timeout)
        try:
            while runner.part == "start_up":
                runner.advance(1)
            runner.pause()
        except BaseException:
            runner.close()
            raise
        return runner

    @property
    def ready(self) -> Ready:
        """What its first rank said at the end of its set-up."""
        assert self._ready
        return self._ready

    @property
    def work(self) -> Work:
        return Work(**vars(self.ready.work), samples_per_step=self.steps[0].samples)

    @property
    def part(self) -> Part:
        if self.progress.ending_seconds is not None or self.progress.is_over:
            return "ending"
        return "steps" if self.steps else "start_up"

    @property
    def is_in_turn(self) -> bool:
        return self._turn_timeout is not None

    @property
    def seconds_in_turn(self) -> float:
        return self.progress.seconds - self._seconds_at_order if self.is_in_turn else 0

    @property
    def step_seconds(self) -> float:
        """What a step takes now."""
        recent = self.steps[max(1, len(self.steps) // 2, len(self.steps) - 1000) :] or self.steps
        return fmean(step.seconds for step in recent)

    @property
    def timed_compilations(self) -> int:
        return self._compilations - self._warmup_compilations

    def advance(self, count: int, seconds: float = math.inf) -> None:
        """Ask for some steps, unless it is still at other work, and run for up to `seconds`."""
        part, before, order = self.part, self.progress, None
        if self._launch is None:
            self._launch = self._host.launch(self.side, self._name)
        elif self._ready and part != "ending" and not self.is_in_turn:
            order = self._order_for(count)
            self._seconds_at_order = before.seconds
            self._turn_timeout = self._timeout_of(order, self._timeout)
        timeout = self._turn_timeout or self._set_up_timeout
        self.progress = progress = self._launch.run(order, timeout, seconds)
        busy_seconds = (progress.seconds - before.seconds) * (
            _IDLE_WEIGHT if progress.is_idle else 1
        )
        if progress.answers and self._ready is None:
            self._note_ready(of_kind(Ready, progress.answers, self._name))
        elif progress.answers:
            turns = of_kind(Turn, progress.answers, self._name)
            self._turn_timeout = None
            if progress.waits_outside and not self.side.job.case.traits.is_accelerator:
                computed = max(turn.cpu_seconds for turn in turns)
                busy_seconds = min(busy_seconds, max(computed, _IDLE_WEIGHT * busy_seconds))
            self._note(turns)
        self.stretches[part][-1] += busy_seconds
        if part != self.part:
            self._end_part(part)

    def pause(self) -> None:
        """Stop its processes, so that something else can run."""
        if self._launch and not self._is_closed:
            self._launch.pause()
        for stretches in self.stretches.values():
            if stretches[-1]:
                stretches.append(0)

    def run(self, count: int) -> None:
        """Take one turn, and rest."""
        self.advance(count)
        self._check_it_goes_on()
        self.pause()

    @staticmethod
    def run_at_once(runners: "list[Runner]", count: int) -> None:
        """Have launches on this machine share their core for one turn."""
        launches = [cast(Workers, runner._launch) for runner in runners]
        expected = 2 * count * sum(runner.step_seconds for runner in runners)
        for workers in launches:
            workers.send(Order(steps=count, shared=True))
        for runner, workers in zip(runners, launches, strict=True):
            runner._note(workers.end_turn(runner._timeout + expected))

    def ask(self, order: Order) -> list[Turn]:
        """Take a turn that is no part of the measurement."""
        assert self._launch
        self.progress = self._launch.run(order, self._timeout_of(order, 2 * self._timeout))
        self._check_it_goes_on()
        self._launch.pause()
        return of_kind(Turn, self.progress.answers, self._name)

    def take_samples(self) -> Samples:
        assert self._launch
        return self._launch.take_samples()

    def has_warmed_up(self, plan: Plan | None) -> bool:
        seconds = [step.seconds for step in self.steps]
        self.settled = not self.steps[-1].skipped and pacing.has_settled(
            seconds, plan, self.ready.batches_in_flight
        )
        least = 0
        if plan is None:
            # Where tokens are counted, the timed steps themselves show how the work varies.
            inputs = self.last_turns[0].model_inputs[0] if self.steps[-1].tokens is None else []
            least = Pace.of(self.side.job.case.traits).least_warmup_steps(self.step_seconds, inputs)
        return (self.settled and len(seconds) >= least) or pacing.warmup_is_overdue(seconds)

    def end_warmup(self) -> None:
        self.warmup_steps = len(self.steps)
        self._warmup_compilations = self._compilations
        del self.fallbacks[:-1]

    def end_timing(self) -> None:
        assert self._launch
        if self._is_closed:
            return
        self.telemetry = self._host.telemetry(self._launch, len(self.waited_outside))
        if self.part == "steps":
            self._read_memory()
        self._end_part(self.part)
        self.held_back = set(self._launch.held_back())

    def fail(self, error: HwbenchError) -> None:
        """End a job that has taken enough steps to be compared as far as it got."""
        self.error = error
        self.end_timing()
        self.close()

    def close(self) -> None:
        if self._launch and not self._is_closed:
            self._is_closed = True
            self._launch.close()

    def _check_it_goes_on(self) -> None:
        assert self._launch
        if self.part != "ending":
            return
        # A script that crashed has come to its end too. Its exit raises that error instead.
        if not self.progress.is_over:
            self._launch.run(None, math.inf, _EXIT_SECONDS)
        self._launch.pause()
        raise ScriptEnded(f"{self._name}'s script ended before its steps were over")

    @property
    def _set_up_timeout(self) -> float:
        case = self.side.job.case
        is_large = case.shape is not None and case.scale == "full"
        prepares = case.compile or case.static_shapes or is_large or case.data != "synthetic"
        return PREPARATION_TIMEOUT_SECONDS if prepares else self._timeout

    def _timeout_of(self, order: Order, timeout: float) -> float:
        if self.side.job.case.static_shapes and len(self.steps) < _COMPILING_STEPS:
            timeout = PREPARATION_TIMEOUT_SECONDS  # XLA doesn't say when it compiles.
        return timeout + (2 * max(0, order.steps - 1) * self.step_seconds if self.steps else 0)

    def _order_for(self, count: int) -> Order:
        warming_up = not self.warmup_steps
        return Order(
            steps=count if self.steps else 1,
            # The first step is not watched, so that a compiler never sees the watching.
            watch=warming_up and bool(self.steps),
            watch_queue=warming_up and len(self.steps) >= _CAPTURING_STEPS,
            sample=self.side.job.sampled and self.side.job.whole,
        )

    def _note_ready(self, ranks: list[Ready]) -> None:
        self._ready, job = ranks[0], self.side.job
        formed, expected = ranks[0].world_size, job.case.world_size
        if job.command and not job.command.any_world and formed != expected:
            cure = "It must call init_process_group, as it would under torchrun"
            if not job.command.bare:
                cure = (
                    "A command starts its own ranks, and only a bare script is put under torchrun"
                )
            raise HwbenchError(
                f"a world of {expected} ranks did not form: the script trains in a world of "
                f"{formed}. {cure}"
            )

    def _note(self, turns: list[Turn]) -> None:
        assert self._launch
        self.last_turns = turns
        if self.warmup_steps:
            self.lone_thread &= all(turn.lone_thread for turn in turns)
            self.token_seconds += [step for turn in turns for step in turn.token_seconds]
            self.waited_outside.append(self.progress.waits_outside)
            self.timed_seconds += max(sum(turn.ends[-1:]) for turn in turns)
            self.computed_seconds += max(turn.cpu_seconds for turn in turns)
        if self.warmup_steps or self.side.job.whole:
            found = max((turn.recompilations for turn in turns), key=len)
            self.recompilations += [Recompilation(**asdict(each)) for each in found]
        # The ranks wait for the one whose host is slowest.
        if shares := [turn.host_share for turn in turns if turn.host_share is not None]:
            self.host_shares.append((max(shares), max(sum(turn.ends[-1:]) for turn in turns)))
        self.ready.loaded = turns[0].loaded or self.ready.loaded
        facts = self.ready.facts
        facts.notes = list(dict.fromkeys([*facts.notes, *turns[0].notes]))
        self.recorded.add([turn.recorded for turn in turns], timed=bool(self.warmup_steps))
        if any(turn.ends for turn in turns):
            self.fallbacks.append({name for turn in turns for name in turn.fallbacks})
        self._compilations = self.progress.compilations + max(turn.compilations for turn in turns)
        self._add_steps(merge_ranks(turns))
        if self.part == "ending":
            self._launch.run(Order(steps=0, release=True), self._timeout, 0)  # for slower ranks
        elif time.monotonic() > self._next_memory_reading or len(self.steps) == SETTLING_STEPS + 1:
            self._read_memory()
        self._note_peak(turns)

    def _add_steps(self, steps: list[Step]) -> None:
        assert self._launch
        own_ends = list(itertools.accumulate(step.seconds for step in steps))
        now = time.monotonic()
        for step, end in zip(steps, own_ends, strict=True):
            if not (math.isfinite(step.loss or 0) or self.side.job.compile_only):
                error = HwbenchError if self.side.label else Diverged
                message = f"{self._name}'s loss is {step.loss} at step {len(self.steps) + 1}"
                raise error(with_output(message, self._launch.last_output()))
            self.steps.append(step)
            self.wall_ends.append(now - own_ends[-1] + end)

    def _read_memory(self) -> None:
        assert self._launch
        start, host = time.monotonic(), self._launch.memory()
        self._next_memory_reading = start + (time.monotonic() - start) / _MEMORY_READING_SHARE
        on_devices = max(turn.device_memory_bytes for turn in self.last_turns)
        self.memory.append((len(self.steps) - 1, host.bytes + on_devices))
        self.other_processes_bytes = max(self.other_processes_bytes, host.other_bytes)
        self._host_peak_bytes = max(self._host_peak_bytes, host.peak_bytes)
        self._note_peak(self.last_turns)

    def _note_peak(self, turns: list[Turn]) -> None:
        job, peaks = self.side.job, [turn.peak_memory_bytes for turn in turns]
        if None in peaks:
            return
        peak = max(peak or 0 for peak in peaks)
        if not job.case.traits.is_accelerator:
            # A forked rank shares its libraries' pages with its server, so they are left out.
            peak = self._host_peak_bytes if job.command else peak + self.other_processes_bytes
        self.peak_memory_bytes = peak
        held = (turn.held_bytes for turn in turns)
        self.most_memory_bytes = max(self.most_memory_bytes, peak, *held)

    def _end_part(self, part: Part) -> None:
        if part == "start_up":
            self.start_up_seconds = self.progress.seconds
        if self.side.job.sampled and self.side.job.whole and part not in self.samples:
            self.samples[part] = self.take_samples()
