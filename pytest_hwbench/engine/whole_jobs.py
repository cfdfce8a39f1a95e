"""Following whole jobs in turns, from their start to their end.

Whichever side is behind runs next, so that both meet the same machine in the same part of their
work. A side is not paused while it waits for a disk, a network or the clock, since that wait would
go on during the pause and be lost from its time.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from pytest_hwbench.engine import pacing
from pytest_hwbench.engine.pacing import Pace, Plan
from pytest_hwbench.engine.prober import Prober
from pytest_hwbench.engine.runner import Runner
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.processes.workers import WorkerError
from pytest_hwbench.records.watch import SETTLING_STEPS, Watch

MAX_STEPS = 50_000
_SLICE_SECONDS = 0.1
"""Of a start-up, an ending, or a gap between two steps."""
_LEAST_TURN_SECONDS = 0.08
_PROBE_INTERVALS = {True: 0.15, False: 1.0}
"""Seconds, among the steps and elsewhere. The probes are there to judge throughput by."""
_REPEAT_ALLOWANCE = 3
"""A launch that is to reach another's last step may take this many times the seconds allowed."""
_USUAL_TIMED_STEPS = 20
_FEWEST_TIMED_STEPS = 5
_PARTS = ("start_up", "steps", "ending")


@dataclass(frozen=True)
class Extent:
    """How far to follow a job after its start-up."""

    seconds: float
    """With 0, only until its timed steps are over."""
    steps: int = MAX_STEPS

    def like(self, watch: Watch) -> "Extent":
        """As far as an earlier launch got."""
        steps = len(watch.step_seconds) if watch.ending_seconds is None else MAX_STEPS
        return Extent(self.seconds * _REPEAT_ALLOWANCE, steps)


class Turns:
    """Some launches that take turns with each other, and with the probes."""

    def __init__(
        self,
        runners: Sequence[Runner],
        extent: Extent,
        *,
        plan: Plan | None,
        timed_steps: int | None,
        prober: Prober | None,
        is_alone: bool,
        on_start: Callable[[Runner], None],
        on_progress: Callable[[int, float], None],
    ) -> None:
        """`is_alone` is whether nothing else may hold the devices, and so none can be crowded."""
        self._runners = runners
        self._extent = extent
        self._plan = plan
        self._fixed_steps = timed_steps
        self._prober = prober
        self._is_alone = is_alone
        self._on_start = on_start
        self._on_progress = on_progress
        self._traits = runners[0].side.job.case.traits
        self._pace = Pace.of(self._traits)
        self._least_timed_steps = timed_steps or (plan and not extent.seconds and plan.timed_steps)
        self._last_step = extent.steps
        self._probed_at = time.monotonic()
        self._step_seconds = dict.fromkeys(runners, 0.0)

    def follow(self) -> Plan:
        """Run the launches as far as the extent, and return which of their steps are timed."""
        current: Runner | None = None
        while due := [runner for runner in self._runners if self._has_further_to_go(runner)]:
            if current is None or current not in due or self._may_pause(current):
                # On a tie the same side goes on, and the order ABBA cancels a steady drift.
                following = min(due, key=lambda x: (self._position(x), x is not current))
                if current and self._prober and self._is_probe_due(current):
                    current.pause()
                    self._prober.run()
                    self._probed_at = time.monotonic()
                elif current and following is not current:
                    current.pause()
                current = following
            self._advance(current)
        for runner in self._runners:
            runner.end_timing()
            runner.pause()
        return self._timed_steps()

    def _is_probe_due(self, runner: Runner) -> bool:
        interval = _PROBE_INTERVALS[runner.part == "steps"]
        return time.monotonic() - self._probed_at >= interval

    def _position(self, runner: Runner) -> tuple[int, int, float]:
        part, progress = _PARTS.index(runner.part), runner.progress
        if runner.part == "steps":
            return part, len(runner.steps), runner.seconds_in_turn
        return (
            part,
            0,
            progress.seconds if runner.part == "start_up" else progress.ending_seconds or 0,
        )

    def _may_pause(self, runner: Runner) -> bool:
        return not (runner.progress.is_idle or runner.progress.waits_outside)

    def _has_further_to_go(self, runner: Runner) -> bool:
        if runner.error or runner.progress.is_over:
            return False
        if runner.part == "ending":
            return (runner.progress.ending_seconds or 0) < self._extent.seconds
        if runner.part == "start_up" or runner.is_in_turn or not self._has_enough_steps(runner):
            return True
        if len(runner.steps) > self._last_step:
            return False
        if self._step_seconds[runner] < self._extent.seconds:
            return True
        # The first side to use up the time says how far the other has to get.
        self._last_step = min(self._last_step, len(runner.steps) - 1)
        return False

    def _has_enough_steps(self, runner: Runner) -> bool:
        return bool(runner.warmup_steps) and len(runner.steps) >= self._least_steps

    @property
    def _least_steps(self) -> int:
        return max(runner.warmup_steps for runner in self._runners) + (self._least_timed_steps or 0)

    def _advance(self, runner: Runner) -> None:
        taken, part = len(runner.steps), runner.part
        try:
            runner.advance(self._turn_steps(runner) if part == "steps" else 1, self._slice(runner))
        except HwbenchError as error:
            is_ours = isinstance(error, WorkerError) and error.of_files
            is_crowded = isinstance(error, WorkerError) and error.crowded and not self._is_alone
            if is_ours or is_crowded or not self._has_enough_steps(runner):
                raise
            runner.fail(error)
            return
        if runner.progress.has_outsiders and not self._is_alone:
            raise WorkerError("some of its processes can't be paused", crowded=True)
        self._step_seconds[runner] += sum(step.seconds for step in runner.steps[max(1, taken) :])
        if part == "start_up" and runner.part == "steps":
            self._on_start(runner)
        if (
            len(runner.steps) > taken
            and not runner.warmup_steps
            and runner.has_warmed_up(self._plan)
        ):
            runner.end_warmup()
            self._least_timed_steps = self._least_timed_steps or self._usual_timed_steps(runner)
        if runner is self._runners[0] and runner.part == "steps":
            self._on_progress(len(runner.steps), self._step_seconds[runner])

    def _usual_timed_steps(self, runner: Runner) -> int:
        usual = self._pace.timed_steps(runner.step_seconds, None)
        # Each launch pays for a cold start, so it is worth more steps than a forked one.
        return min(usual, _USUAL_TIMED_STEPS) if self._extent.seconds else 2 * usual

    def _turn_steps(self, runner: Runner) -> int:
        taken = len(runner.steps)
        stepping = [each for each in self._runners if each.steps]
        usual = max(median(step.seconds for step in each.steps[-50:]) for each in stepping)
        count = max(1, round(max(self._pace.turn_seconds, _LEAST_TURN_SECONDS) / usual))
        if not runner.warmup_steps:
            count = min(count, pacing.next_warmup_steps(taken, self._plan))
        # Every launch notes its memory at the same step, and the sides stop at the same ones.
        stops = [SETTLING_STEPS + 1, self._last_step + 1, self._least_steps]
        stops += [len(each.steps) for each in stepping]
        return min([count, *(stop - taken for stop in stops if stop > taken)])

    def _slice(self, runner: Runner) -> float:
        """How long it may run before it can be stopped wherever it is."""
        job = runner.side.job
        if runner.part == "ending":
            return _SLICE_SECONDS
        # A card works on through a pause, and spins in a collective until its peers are woken.
        several_cards = self._traits.is_accelerator and job.case.world_size > 1
        has_queue = self._traits.is_accelerator and runner.part == "steps"
        if has_queue or several_cards or job.case.nodes > 1:
            return math.inf
        starts_turn = runner.part == "steps" and not runner.is_in_turn
        return 2 * _SLICE_SECONDS if starts_turn else _SLICE_SECONDS

    def _timed_steps(self) -> Plan:
        shortest = min(self._runners, key=lambda runner: len(runner.steps))
        taken = len(shortest.steps)
        warmup = max(runner.warmup_steps or taken for runner in self._runners)
        if taken < warmup + (self._least_timed_steps or 1):  # The script ended first.
            warmup = max(1, min(warmup, taken // 2))
        if taken - warmup < (
            self._fixed_steps or min(_FEWEST_TIMED_STEPS, self._least_steps - warmup) or 1
        ):
            raise HwbenchError(
                f"{shortest.side.worker_name} ended too early, after "
                f"{taken + shortest.ready.set_up_steps} optimizer steps, before the warm-up and "
                f"the timed steps were over: let it run longer"
                + ", or lower --hw-steps"
                * bool(self._fixed_steps)
            )
        limited = self._fixed_steps or not self._extent.seconds
        wanted = self._least_timed_steps if limited else None
        return Plan(warmup, min(wanted or taken, taken - warmup))
