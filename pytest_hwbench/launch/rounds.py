"""A round: one launch of each side, taking turns on the same devices, with probes in between."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from statistics import fmean

from pytest_hwbench.launch import pacing
from pytest_hwbench.launch.pacing import Pace, Plan
from pytest_hwbench.launch.runner import Runner
from pytest_hwbench.launch.servers import ServerPool
from pytest_hwbench.launch.side import Side
from pytest_hwbench.launch.workers import WorkerError, Workers
from pytest_hwbench.records.measurement import Launch, Work

_SHARED_MEMORY_LIMIT = 0.8
_PROBE_TIMEOUT_SECONDS = 300
_PROBE_TURNS_APART = 20
_PAIRED_TURNS_A_PROBE = 7


@dataclass(frozen=True)
class Sample:
    """One side's part of a round."""

    launch: Launch
    work: Work
    stack: dict[str, str]
    threads: int


class Prober:
    """The probes' processes, on the same devices as a side's."""

    def __init__(self, side: Side, servers: ServerPool) -> None:
        job = replace(side.job, factory=None, arguments={})
        self._workers = Workers(servers.server_for(side), job, "the probes' process")
        self._seconds: dict[str, list[float]] = defaultdict(list)

    def wait_until_ready(self) -> None:
        self._workers.collect(_PROBE_TIMEOUT_SECONDS)

    def run(self) -> None:
        ranks = [turn["seconds"] for turn in self._workers.take_turn(1, _PROBE_TIMEOUT_SECONDS)]
        for name in ranks[0]:
            self._seconds[name].append(max(rank[name] for rank in ranks))

    def means(self) -> dict[str, float]:
        return {name: fmean(seconds) for name, seconds in self._seconds.items()}

    def close(self) -> None:
        self._workers.close()


class Rounds:
    """Runs rounds for one case. The code under test is the first side."""

    def __init__(
        self,
        sides: Sequence[Side],
        servers: ServerPool,
        *,
        memory_bytes: int,
        timeout: float,
        plan: Plan | None = None,
        timed_steps: int | None = None,
        apart: bool = False,
    ) -> None:
        """`memory_bytes` is what one rank can use. `apart` keeps one launch resident at a time."""
        self.apart = apart
        self._sides = sides
        self._servers = servers
        self._memory_bytes = memory_bytes
        self._timeout = timeout
        self._plan = plan
        self._timed_steps = timed_steps
        self._pace = Pace.of(sides[0].job.case.backend)
        self._count = 0
        for server in [servers.server_for(side) for side in sides]:
            server.wait_until_ready()

    def run(self) -> list[Sample]:
        """Run a round, and return a sample for each side."""
        direction = -1 if self._count % 2 else 1  # Neither side always starts first.
        order = self._sides[::direction]
        self._count += 1
        if not self.apart:
            try:
                return self._together(order)[::direction]
            except WorkerError as error:
                if not error.crowded:
                    raise
                self.apart = True
        return [self._alone(side) for side in order][::direction]

    def _together(self, sides: Sequence[Side]) -> list[Sample]:
        with ExitStack() as stack:
            runners: list[Runner] = []
            for side in sides:
                runners.append(self._start(side, stack))
                needed = runners[-1].most_memory_bytes * len(sides)
                if needed > _SHARED_MEMORY_LIMIT * self._memory_bytes:
                    raise WorkerError("there is no room for another launch", crowded=True)
            prober = self._start_prober(stack)
            self._time(runners, prober)
            return [self._sample(runner, prober) for runner in runners]

    def _alone(self, side: Side) -> Sample:
        with ExitStack() as stack:
            runner = self._start(side, stack)
            self._time([runner], None)
        with ExitStack() as stack:
            prober = self._start_prober(stack)
            for _ in range(_PROBE_TURNS_APART):
                prober.run()
        return self._sample(runner, prober)

    def _start(self, side: Side, stack: ExitStack) -> Runner:
        runner = Runner(side, self._servers.server_for(side), self._timeout)
        stack.enter_context(closing(runner))
        runner.take_first_step()
        while True:
            seconds = [step.seconds for step in runner.steps]
            runner.settled = not runner.steps[-1].skipped and pacing.has_settled(
                seconds, self._plan, runner.batches_in_flight
            )
            if runner.settled or pacing.warmup_is_overdue(seconds):
                return runner
            runner.run(pacing.next_warmup_steps(len(seconds), self._plan))

    def _start_prober(self, stack: ExitStack) -> Prober:
        prober = stack.enter_context(closing(Prober(self._sides[0], self._servers)))
        prober.wait_until_ready()
        return prober

    def _time(self, runners: list[Runner], prober: Prober | None) -> None:
        warmup_steps = max(len(runner.steps) for runner in runners)
        step_seconds = max(runner.step_seconds for runner in runners)
        timed_steps = self._timed_steps or self._pace.timed_steps(step_seconds, self._plan)
        usual_steps = self._pace.turn_steps(step_seconds)
        in_flight = max(runner.batches_in_flight for runner in runners)
        turn_steps = max(usual_steps, pacing.loader_turn_steps(in_flight, timed_steps))
        self._plan = self._plan or Plan(warmup_steps, timed_steps)
        for runner in runners:
            while (behind := warmup_steps - len(runner.steps)) > 0:
                runner.run(min(behind, turn_steps))
            runner.end_warmup()
        # A pair needs no probes for its verdict, only in case it is accepted as a baseline.
        probe_every = 1 if len(runners) == 1 else _PAIRED_TURNS_A_PROBE
        for turn, taken in enumerate(range(0, timed_steps, turn_steps)):
            for runner in runners[:: -1 if turn % 2 else 1]:  # ABBA cancels a steady drift.
                runner.run(min(turn_steps, timed_steps - taken))
            if prober and turn % probe_every == 0:
                for _ in range(turn_steps // usual_steps):
                    prober.run()

    def _sample(self, runner: Runner, prober: Prober) -> Sample:
        launch = runner.record(prober.means(), self.apart)
        return Sample(launch, runner.work, runner.stack, runner.threads)
