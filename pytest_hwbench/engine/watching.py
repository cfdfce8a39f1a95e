"""Running the sides' whole jobs in turns, each from a cold start."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median

from pytest_hwbench.engine import pacing
from pytest_hwbench.engine.prober import Prober
from pytest_hwbench.engine.runner import (
    KEPT_RECOMPILATIONS,
    merge_ranks,
    recompilations,
    rounded,
    set_up_timeout,
)
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.processes.host import Host
from pytest_hwbench.processes.workers import PREPARATION_TIMEOUT_SECONDS, WorkerError
from pytest_hwbench.records.profile import Recompilation
from pytest_hwbench.records.watch import SETTLING_STEPS, Watch
from pytest_hwbench.worker.private.places import Places
from pytest_hwbench.worker.protocol import Order, StackTime, Turn
from pytest_hwbench.workspace.side import Side

MAX_STEPS = 50_000
_LEAST_TURN_SECONDS = 0.1
_TURNS_A_PROBE, _PAIRED_TURNS_A_PROBE = 1, 8
_MEMORY_MARKS = 100
_REPEAT_ALLOWANCE = 3
"""A run that is to reach another's last step may take this many times the seconds allowed."""
_STEP_FIELDS = ("ends", "losses", "samples", "tokens", "flops", "skipped", "input_seconds")


@dataclass(frozen=True)
class Extent:
    """How far to follow a job after its start-up."""

    seconds: float
    steps: int = MAX_STEPS

    def like(self, watch: Watch) -> "Extent":
        """As far as an earlier run got."""
        steps = len(watch.step_seconds) if watch.ending_seconds is None else MAX_STEPS
        return Extent(self.seconds * _REPEAT_ALLOWANCE, steps)


class WatchedLaunch:
    """One side's job. An error after its first step ends it, and is kept."""

    def __init__(
        self, side: Side, host: Host, timeout: float, *, sampled: bool, alone: bool
    ) -> None:
        self.step_seconds: list[float] = []
        self.start_up_stacks: list[list[StackTime]] = []
        self.stacks: list[list[StackTime]] = []
        """Each rank's, if it is sampled."""
        self._case = side.job.case
        self._name = side.worker_name
        self._timeout = timeout
        self._sampled = sampled
        self._alone = alone
        self._closed = False
        self._memory: list[tuple[int, int]] = []
        self._recompilations: list[Recompilation] = []
        self._last: list[Turn] = []
        self._ending: float | None = None
        self._error: HwbenchError | None = None
        job = replace(side.job, watched=True, sampled=sampled, scored=False)
        self._workers = host.launch(replace(side, job=job), self._name)

    @property
    def is_over(self) -> bool:
        return self._ending is not None or self._error is not None

    def start(self) -> None:
        ranks = self._workers.collect(set_up_timeout(self._case, self._timeout))
        self.batches_in_flight = ranks[0].batches_in_flight
        self._start_up = max(filter(None, (x.start_up for x in ranks)), key=lambda x: x.seconds)
        self._take(1, PREPARATION_TIMEOUT_SECONDS if self._case.static_shapes else self._timeout)
        self._first_step, self.step_seconds, self._memory = sum(self.step_seconds), [], []
        self.start_up_stacks = self._report()
        if self._case.traits.has_watchdog and self._case.world_size > 1:
            self._workers.take_turn(Order(steps=0), self._timeout)

    def run(self, count: int) -> None:
        compiles = self._case.static_shapes and not self.step_seconds
        try:
            self._take(count, PREPARATION_TIMEOUT_SECONDS if compiles else self._timeout)
        except HwbenchError as error:
            is_crowded = isinstance(error, WorkerError) and error.crowded and not self._alone
            if is_crowded or (isinstance(error, WorkerError) and error.of_files):
                raise
            self._error = error
            self.close()

    def finish(self) -> None:
        if self._error is None:
            self.stacks = self._report()

    def _report(self) -> list[list[StackTime]]:
        order = Order(steps=0, report=True)
        turns = self._workers.take_turn(order, self._timeout) if self._sampled else []
        return [turn.stacks for turn in turns]

    def _take(self, count: int, timeout: float) -> None:
        turns = self._workers.take_turn(Order(steps=count, sample=self._sampled), timeout)
        common = min(len(turn.ends) for turn in turns)  # Ranks may end a step apart.
        for turn, name in itertools.product(turns, _STEP_FIELDS):
            del getattr(turn, name)[common:]
        for step in merge_ranks(turns):
            if not math.isfinite(step.loss or 0):
                raise HwbenchError(f"{self._name}'s loss is {step.loss}")
            self.step_seconds.append(step.seconds)
        self._last = turns
        self._recompilations += recompilations(turns)
        if endings := [x.ending_seconds for x in turns if x.ending_seconds is not None]:
            self._ending = max(0.0, *endings)
        else:
            self._memory.append((len(self.step_seconds), max(x.memory_bytes or 0 for x in turns)))

    def record(self, probes: dict[str, float], *, apart: bool) -> Watch:
        error, evaluations = self._error, self._last[0].evaluations
        # A model that is called without gradients in most steps is not being evaluated.
        evaluations *= evaluations <= len(self.step_seconds) / 2
        return Watch(
            torch_seconds=rounded(self._start_up.torch_seconds),
            set_up_seconds=rounded(self._start_up.seconds + self._first_step),
            first_steps=self._start_up.steps + 1,
            step_seconds=[rounded(seconds, 4) for seconds in self.step_seconds],
            ending_seconds=self._ending and rounded(self._ending),
            memory=_thinned(self._memory),
            evaluations=evaluations,
            checkpoints=max(turn.checkpoints for turn in self._last),
            recompilations=self._recompilations[:KEPT_RECOMPILATIONS],
            held_back=sorted({address for turn in self._last for address in turn.held_back}),
            error=str(error) if error else None,
            stalled_seconds=error.stalled_seconds if isinstance(error, WorkerError) else None,
            probes={name: rounded(seconds) for name, seconds in probes.items()},
            apart=apart,
        )

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._workers.close()


def _thinned(marks: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The first mark that counts toward growth, and the highest of each run of later ones."""
    settled = [mark for mark in marks if mark[0] >= SETTLING_STEPS]
    run = math.ceil(len(settled) / _MEMORY_MARKS) or 1
    runs = (settled[start : start + run] for start in range(1, len(settled), run))
    return settled[:1] + [max(each, key=lambda mark: mark[1]) for each in runs]


class Watcher:
    """Watches the sides' jobs. The code under test is the first side."""

    def __init__(
        self,
        sides: Sequence[Side],
        host: Host,
        *,
        timeout: float,
        apart: bool,
        on_progress: Callable[[int, float], None],
    ) -> None:
        """`on_progress` is given the steps and the seconds so far."""
        self._sides = sides
        self._host = host
        self._timeout = timeout
        self._apart = apart
        self._on_progress = on_progress
        self._count = 0

    def watch(self, extent: Extent, *, sampled: bool = False) -> list[tuple[Watch, WatchedLaunch]]:
        """Run each job once. A download stays, so a run that made one is taken again without it."""
        interpreter = self._sides[0].interpreter
        places = Places(interpreter.environ, Path(interpreter.cwd))
        before = places.state_of_downloads()
        found = self._watch(extent, sampled)
        return found if places.state_of_downloads() == before else self._watch(extent, sampled)

    def _watch(self, extent: Extent, sampled: bool) -> list[tuple[Watch, WatchedLaunch]]:
        direction = -1 if self._count % 2 else 1  # Neither side always starts first.
        self._count += 1
        sides, found = self._sides[::direction], []
        if not self._apart:
            try:
                found = self._run(sides, extent, sampled)
            except WorkerError as error:
                if not error.crowded:
                    raise
                self._apart = True
        for side in sides[len(found) :]:
            found += self._run([side], extent.like(found[0][0]) if found else extent, sampled)
        if len({side.interpreter.python for side in sides}) == 1:
            # Both import the same torch, so any difference in that is the machine's.
            shared = {"torch_seconds": rounded(fmean(watch.torch_seconds for watch, _ in found))}
            found = [(watch.model_copy(update=shared), launch) for watch, launch in found]
        return found[::direction]

    def _run(
        self, sides: Sequence[Side], extent: Extent, sampled: bool
    ) -> list[tuple[Watch, WatchedLaunch]]:
        with ExitStack() as stack:
            launches = []
            for side in sides:
                launch = WatchedLaunch(
                    side, self._host, self._timeout, sampled=sampled, alone=self._apart
                )
                launches.append(stack.enter_context(closing(launch)))
                launch.start()
            probed = not (self._apart or sampled)
            prober = Prober.started(self._sides[0], self._host, stack) if probed else None
            self._follow(launches, extent, prober)
        if self._apart and not sampled:
            prober = Prober.run_apart(self._sides[0], self._host)
        probes = prober.means() if prober else {}
        return [(launch.record(probes, apart=self._apart), launch) for launch in launches]

    def _follow(self, launches: list[WatchedLaunch], extent: Extent, prober: Prober | None) -> None:
        pace = pacing.Pace.of(self._sides[0].job.case.traits)
        turn_seconds = max(pace.turn_seconds, _LEAST_TURN_SECONDS)
        least = 3 * max(launch.batches_in_flight for launch in launches)
        probe_every = _TURNS_A_PROBE if len(launches) == 1 else _PAIRED_TURNS_A_PROBE
        for turn in itertools.count():
            taken = len(launches[0].step_seconds)
            seconds = max(sum(launch.step_seconds) for launch in launches)
            if taken >= extent.steps or seconds >= extent.seconds:
                break
            if any(launch.is_over for launch in launches):
                break
            self._on_progress(taken, seconds)
            usual = max(median(launch.step_seconds[-50:] or [1]) for launch in launches)
            count = min(max(round(turn_seconds / usual), least, 1), extent.steps - taken)
            if taken < SETTLING_STEPS:  # So that every watch notes its memory at the same step.
                count = min(count, max(1, taken), SETTLING_STEPS - taken)
            for launch in launches[:: -1 if turn % 2 else 1]:  # ABBA cancels a steady drift.
                launch.run(count)
            if prober and turn % probe_every == 0:
                prober.run()
        for launch in launches:
            launch.finish()
