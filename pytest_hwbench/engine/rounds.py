"""A round: one launch of each side, taking turns on the same devices, with probes in between."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from statistics import stdev

from pytest_hwbench.engine import pacing
from pytest_hwbench.engine.pacing import Pace, Plan
from pytest_hwbench.engine.prober import Prober
from pytest_hwbench.engine.runner import Runner, Step
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.processes.host import Allocation, Host
from pytest_hwbench.processes.workers import WorkerError
from pytest_hwbench.records.measurement import Launch, RecordedMetric, Work
from pytest_hwbench.worker.protocol import Ready
from pytest_hwbench.workspace.side import Side

_SHARED_MEMORY_LIMIT = 0.8
_PAIRED_TURNS_A_PROBE = 7


@dataclass(frozen=True)
class LaunchResult:
    """One side's part of a round."""

    launch: Launch
    work: Work
    threads: int
    ready: Ready
    recorded: dict[str, RecordedMetric]
    held_back: set[str]
    can_share: bool
    """Whether its steps could be timed while the other side runs on the same core."""


class Rounds:
    """Runs rounds for one case. The code under test is the first side."""

    def __init__(
        self,
        sides: Sequence[Side],
        host: Host,
        allocation: Allocation,
        *,
        timeout: float,
        plan: Plan | None = None,
        timed_steps: int | None = None,
        apart: bool = False,
        on_steps: Callable[[int, int], None] = lambda taken, wanted: None,
    ) -> None:
        """`apart` keeps one launch resident at a time."""
        job = sides[0].job
        self.apart = apart or job.case.traits.held_until_exit or bool(job.epochs)
        self._sides = sides
        self._host = host
        self._allocation = allocation
        self._timeout = timeout
        self._plan = plan
        self._timed_steps = timed_steps
        self._on_steps = on_steps
        self._pace = Pace.of(job.case.traits)
        self._count = 0
        self._under_torchrun: set[str | None] = set()
        host.preload(list(sides))

    @property
    def sides(self) -> list[Side]:
        """As further launches are to start them."""
        return list(map(self._as_it_starts, self._sides))

    def run(self, *, shared: bool = False) -> list[LaunchResult]:
        """Run a round, and return a sample for each side. `shared` runs both sides at once."""
        try:
            return self._round(shared)
        except WorkerError as error:
            first = self._count == 1 and not self._timed_steps
            if not (first and (plan := pacing.plan_within(self._plan, error.script_steps))):
                raise
        self._plan, self._count = plan, 0
        return self._round(shared)

    def restart(self) -> None:
        """Fork the following launches from new servers."""
        self._host.preload(self.sides, afresh=True)

    def _round(self, shared: bool) -> list[LaunchResult]:
        direction = -1 if self._count % 2 else 1  # Neither side always starts first.
        order = self._sides[::direction]
        self._count += 1
        samples = None
        if not self.apart:
            try:
                samples = self._together(order, shared)
            except WorkerError as error:
                if shared or not error.crowded:
                    raise
                self.apart = True
        samples = samples or [self._alone(side) for side in order]
        self._sides = [replace(side, job=replace(side.job, scored=False)) for side in self._sides]
        return samples[::direction]

    def precompile(self) -> None:
        """Take the steps that fill a compiler's cache. Their outputs may be fake."""
        job = replace(self._sides[0].job, scored=False, compile_only=True)
        self._sides = [replace(self._sides[0], job=job)]
        with ExitStack() as stack:
            self.started(self._sides[0], stack).run(pacing.PRECOMPILE_STEPS)
        with ExitStack() as stack:
            Prober.started(self._sides[0], self._host, stack).run()

    def _together(self, sides: Sequence[Side], shared: bool) -> list[LaunchResult]:
        with ExitStack() as stack:
            runners: list[Runner] = []
            for side in sides:
                runners.append(self.warmed_up(side, stack))
                runners[-1].prepare_to_wait()
                needed = runners[-1].most_memory_bytes * len(sides)
                if needed > _SHARED_MEMORY_LIMIT * self._allocation.memory_bytes:
                    raise WorkerError("there is no room for another launch", crowded=True)
            prober = None if shared else Prober.started(self._sides[0], self._host, stack)
            self._time(runners, prober, shared=shared)
            return [self._sample(runner, prober) for runner in runners]

    def _alone(self, side: Side) -> LaunchResult:
        with ExitStack() as stack:
            runner = self.warmed_up(side, stack)
            self._time([runner], None)
        return self._sample(runner, Prober.run_apart(self._sides[0], self._host))

    def started(self, side: Side, stack: ExitStack) -> Runner:
        """Start a launch, which the stack will end, and have it take one step.

        A lone script that fails without torchrun's variables is tried once with them.
        """
        side = self._as_it_starts(side)
        try:
            return stack.enter_context(closing(Runner.started(side, self._host, self._timeout)))
        except WorkerError as error:
            lone = side.job.case.world_size == 1 and not side.job.rank_variables
            is_explained = error.crowded or error.stalled_seconds or error.of_files
            if not lone or is_explained or self._count > 1:
                raise
            self._under_torchrun.add(side.label)
            try:
                return self.started(side, stack)
            except WorkerError:
                raise error from None

    def _as_it_starts(self, side: Side) -> Side:
        if side.label in self._under_torchrun:
            return replace(side, job=replace(side.job, rank_variables=True))
        return side

    def warmed_up(self, side: Side, stack: ExitStack) -> Runner:
        """Start a launch, which the stack will end, and take it through its warm-up."""
        runner = self.started(side, stack)
        most = (_epoch_steps(runner, side) or math.inf) / 2
        while True:
            seconds = [step.seconds for step in runner.steps]
            runner.settled = not runner.steps[-1].skipped and pacing.has_settled(
                seconds, self._plan, runner.batches_in_flight
            )
            enough = runner.settled and len(seconds) >= self._least_warmup_steps(runner)
            if enough or pacing.warmup_is_overdue(seconds) or len(seconds) >= most:
                return runner
            runner.run(pacing.next_warmup_steps(len(seconds), self._plan))

    def _least_warmup_steps(self, runner: Runner) -> int:
        if self._plan:
            return 0
        # Where tokens are counted, the timed steps themselves show how the work varies.
        inputs = runner.model_inputs if runner.steps[-1].tokens is None else []
        return self._pace.least_warmup_steps(runner.step_seconds, inputs)

    def _time(self, runners: list[Runner], prober: Prober | None, *, shared: bool = False) -> None:
        warmup_steps = max(len(runner.steps) for runner in runners)
        step_seconds = max(runner.step_seconds for runner in runners)
        timed_steps = self._timed_steps or self._pace.timed_steps(step_seconds, self._plan)
        if epoch_steps := _epoch_steps(runners[0], self._sides[0]):
            timed_steps = max(1, epoch_steps - warmup_steps)
        usual_steps = self._pace.turn_steps(step_seconds)
        in_flight = max(runner.batches_in_flight for runner in runners)
        turn_steps = max(usual_steps, pacing.loader_turn_steps(in_flight, timed_steps))
        self._turn_steps = turn_steps
        self._plan = self._plan or Plan(warmup_steps, timed_steps)
        for runner in runners:
            while (behind := warmup_steps - len(runner.steps)) > 0:
                runner.run(min(behind, turn_steps))
            runner.end_warmup()
        if shared:
            self._turn_steps = timed_steps
            Runner.run_at_once(runners, timed_steps)
            return
        # A pair needs no probes for its verdict, only in case it is accepted as a baseline.
        probe_every = 1 if len(runners) == 1 else _PAIRED_TURNS_A_PROBE
        for turn, taken in enumerate(range(0, timed_steps, turn_steps)):
            for runner in runners[:: -1 if turn % 2 else 1]:  # ABBA cancels a steady drift.
                runner.run(min(turn_steps, timed_steps - taken))
            if prober and turn % probe_every == 0:
                for _ in range(turn_steps // usual_steps):
                    prober.run()
            if epoch_steps:
                self._on_steps(len(runners[0].steps), epoch_steps)
        for runner in runners:
            runner.end_timing()

    def _sample(self, runner: Runner, prober: Prober | None) -> LaunchResult:
        launch = runner.record(prober.means() if prober else {}, self.apart)
        timed = [step for step in runner.steps[len(launch.warmup_seconds) :] if not step.skipped]
        launch = launch.model_copy(
            update={"deviations": _deviations(timed), "turn_steps": self._turn_steps}
        )
        case = self._sides[0].job.case
        on_one_core = case.traits.computes_in_caller and case.world_size == runner.threads == 1
        can_share = on_one_core and runner.lone_thread and not self.apart
        return LaunchResult(
            launch,
            runner.work,
            runner.threads,
            runner.ready,
            runner.recorded.metrics,
            runner.held_back,
            can_share,
        )


def _deviations(steps: Sequence[Step]) -> dict[str, float]:
    sizes = {
        "samples": [step.samples for step in steps],
        "tokens": [step.tokens for step in steps if step.tokens is not None],
    }
    return {name: round(stdev(each), 3) for name, each in sizes.items() if len(each) > 1}


def _epoch_steps(runner: Runner, side: Side) -> int | None:
    """How many steps `--hw-epochs` asks for. Only training has epochs among its steps."""
    if not side.job.epochs or runner.facts.task != "train":
        return None
    if not runner.facts.epoch_samples:
        raise HwbenchError(
            "--hw-epochs needs an epoch's size, and these batches have no length: "
            "set Training.epoch_samples"
        )
    samples: float = side.job.epochs * runner.facts.epoch_samples
    return math.ceil(samples / max(1, runner.work.samples_per_step))
