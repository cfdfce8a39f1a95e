"""A round: one launch of each side, taking turns on the same devices, with probes in between."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_hwbench.engine import pacing
from pytest_hwbench.engine.launches import LaunchResult, SideProfile, result_of, watch_of
from pytest_hwbench.engine.pacing import Pace, Plan
from pytest_hwbench.engine.prober import Prober
from pytest_hwbench.engine.profiling import profile_steps
from pytest_hwbench.engine.request import Request
from pytest_hwbench.engine.runner import Runner
from pytest_hwbench.engine.whole_jobs import Extent, Turns
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.processes.host import Allocation, Host
from pytest_hwbench.processes.workers import WorkerError
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.watch import Watch
from pytest_hwbench.verdict.next_round import LaunchSpec
from pytest_hwbench.workspace.private_files import SharedCaches
from pytest_hwbench.workspace.side import Side

_SHARED_MEMORY_LIMIT = 0.8
_PAIRED_TURNS_A_PROBE = 7


@dataclass(frozen=True, eq=False)
class Round:
    """What came of a round. The lists have an entry for each side, or none."""

    spec: LaunchSpec
    results: list[LaunchResult] = field(default_factory=list)
    profiles: list[SideProfile] = field(default_factory=list)
    seconds: float = 0
    """What its launches took, which is what a budget counts."""


class Rounds:
    """Runs rounds for one case. The code under test is the first side."""

    def __init__(
        self,
        request: Request,
        sides: Sequence[Side],
        host: Host,
        allocation: Allocation,
        *,
        show: Callable[[str], None] = lambda text: None,
        on_start: Callable[[Runner], None] = lambda runner: None,
    ) -> None:
        """`on_start` is called when a whole job of the code under test has taken its first step."""
        job = sides[0].job
        self.apart = request.whole_launches or job.case.traits.held_until_exit or bool(job.epochs)
        """Whether only one launch is on the devices at a time."""
        self.plan: Plan | None = None
        self.traces: Path | None = None
        """How the names of saved traces start."""
        self._request = request
        self._is_whole = bool(job.command or request.watch_seconds) and not job.epochs
        self._sides = list(sides)
        self._host = host
        self._allocation = allocation
        self._show = show
        self._on_start = on_start
        self._pace = Pace.of(job.case.traits)
        self._model: Watch | None = None
        """The launch whose extent the others repeat."""
        self._count = 0
        host.preload(self._sides)

    def repeat(self, baseline: Measurement) -> None:
        """Take the same steps as an earlier measurement, and probe in the same way."""
        first = baseline.launches[0]
        self.plan, self._model = Plan.of(first), first.watch
        self.apart |= baseline.launches[-1].probed_apart

    def run(self, spec: LaunchSpec) -> Round:
        if spec.new_servers:
            self._show("starting new processes, to check the change in")
            self._host.preload(self._sides, afresh=True)
        if not spec.timed:
            self._show("profiling")
            return Round(spec, profiles=[self._profile_anew(side, spec) for side in self._sides])
        self.apart |= spec.apart
        caches = SharedCaches(self._sides[0].interpreter) if self._is_whole else None
        found = self._timed(spec)
        if caches and caches.have_grown():
            # One side has paid for a download, or for compiling its libraries, and the next won't.
            self._show("running again, now that the caches are filled")
            found = self._timed(spec)
        self._sides = [replace(side, job=replace(side.job, scored=False)) for side in self._sides]
        return found

    def precompile(self) -> None:
        """Take the steps that fill a compiler's cache. Their outputs may be fake."""
        side = replace(
            self._sides[0], job=replace(self._sides[0].job, scored=False, compile_only=True)
        )
        with ExitStack() as stack:
            self._started(side, stack).run(pacing.PRECOMPILE_STEPS)
        with ExitStack() as stack:
            Prober.started(side, self._host, stack).run()

    def _timed(self, spec: LaunchSpec) -> Round:
        direction = -1 if self._count % 2 else 1  # Neither side always starts first.
        self._count += 1
        start = time.monotonic()
        order, launch = self._sides[::direction], self._whole if self._is_whole else self._short
        parts = []
        if not self.apart:
            try:
                parts = [launch(order, spec)]
            except WorkerError as error:
                if spec.shared or not error.crowded:
                    raise
                self.apart = True
        parts = parts or [launch([side], spec) for side in order]
        results = [result for part in parts for result in part.results][::direction]
        profiles = [profile for part in parts for profile in part.profiles][::direction]
        return Round(spec, results, profiles, time.monotonic() - start)

    def _whole(self, sides: Sequence[Side], spec: LaunchSpec) -> Round:
        request, extent = self._request, Extent(self._request.watch_seconds)
        if self._model and extent.seconds:
            extent = extent.like(self._model)
        if spec.steps is not None:
            extent = replace(extent, steps=spec.steps)
        # A pair of commands needs no probes for its verdict, and their server is costly to start.
        is_probed = len(self._sides) == 1 or not sides[0].job.command
        with ExitStack() as stack:
            prober = None
            if is_probed and not self.apart:
                prober = Prober.started(self._sides[0], self._host, stack)
            runners = []
            for side in sides:
                side = replace(side, job=replace(side.job, whole=True, sampled=True))
                runners.append(
                    stack.enter_context(closing(Runner(side, self._host, request.timeout)))
                )
            timed = Turns(
                runners,
                extent,
                plan=self.plan,
                timed_steps=request.steps,
                prober=prober,
                is_alone=self.apart,
                on_start=self._check_start,
                on_progress=lambda steps, seconds: self._show(
                    f"launch {self._count}, step {steps:,}, {seconds:.0f} s"
                ),
            ).follow()
            watches = [
                watch_of(runner, request.steps, was_paused=not self.apart)
                if extent.seconds
                else None
                for runner in runners
            ]
            can_profile = spec.profile and all(x.part == "steps" and not x.error for x in runners)
            profiles = [self._profile(runner, None) for runner in runners] if can_profile else []
        probes = prober.means() if prober else {}
        if is_probed and not probes:  # It may never have been free to pause.
            probes = Prober.run_apart(self._sides[0], self._host).means()
        self.plan = self.plan or timed
        self._model = self._model or max(watches, key=lambda watch: watch.steps if watch else 0)
        window = slice(timed.warmup_steps, timed.warmup_steps + timed.timed_steps)
        hosts = self._allocation.hosts
        results = [
            result_of(runner, window, probes=probes, apart=self.apart, watch=watch, hosts=hosts)
            for runner, watch in zip(runners, watches, strict=True)
        ]
        return Round(spec, results, profiles)

    def _check_start(self, runner: Runner) -> None:
        if runner.side.label == self._sides[0].label:
            self._on_start(runner)
        self._check_room(runner)

    def _check_room(self, runner: Runner) -> None:
        job, room = runner.side.job, self._allocation.memory_bytes
        if job.command and not job.case.traits.is_accelerator:
            room *= job.case.local_world_size  # Its figure is that of all its ranks.
        needed = runner.most_memory_bytes * len(self._sides)
        if needed > _SHARED_MEMORY_LIMIT * room and not self.apart:
            raise WorkerError("there is no room for another launch", crowded=True)

    def _short(self, sides: Sequence[Side], spec: LaunchSpec) -> Round:
        with ExitStack() as stack:
            runners = []
            for side in sides:
                runners.append(self._warmed_up(side, stack))
                self._check_room(runners[-1])
            prober = None
            if not (spec.shared or self.apart):
                prober = Prober.started(self._sides[0], self._host, stack)
            turn_steps = self._time(runners, prober, shared=spec.shared)
        probes = prober.means() if prober else {}
        if not (probes or spec.shared):
            probes = Prober.run_apart(self._sides[0], self._host).means()
        results = [
            result_of(
                runner,
                slice(runner.warmup_steps, None),
                probes=probes,
                apart=self.apart,
                turn_steps=turn_steps,
            )
            for runner in runners
        ]
        return Round(spec, results)

    def _time(self, runners: list[Runner], prober: Prober | None, *, shared: bool) -> int:
        """Take the timed steps, and return how many of them make a turn."""
        warmup_steps = max(len(runner.steps) for runner in runners)
        step_seconds = max(runner.step_seconds for runner in runners)
        timed_steps = self._request.steps or self._pace.timed_steps(step_seconds, self.plan)
        if epoch_steps := _epoch_steps(runners[0]):
            timed_steps = max(1, epoch_steps - warmup_steps)
        turn_steps, last = self._pace.turn_steps(step_seconds), warmup_steps + timed_steps
        self.plan = self.plan or Plan(warmup_steps, timed_steps)
        for runner in runners:
            while (behind := warmup_steps - len(runner.steps)) > 0:
                runner.run(min(behind, turn_steps))
            runner.end_warmup()
        if shared:
            Runner.run_at_once(runners, timed_steps)
            return timed_steps
        # A pair needs no probes for its verdict, only in case it is accepted as a baseline.
        probe_every = 1 if len(runners) == 1 else _PAIRED_TURNS_A_PROBE
        for turn, taken in enumerate(range(warmup_steps, last, turn_steps)):
            due = [runner for runner in runners if len(runner.steps) <= taken]
            for runner in due[:: -1 if turn % 2 else 1]:  # ABBA cancels a steady drift.
                runner.run(min(turn_steps, last - taken))
                # A loader's wait for its disk would go on during a pause, and be lost.
                while runner.progress.waits_outside and len(runner.steps) < last:
                    runner.run(min(turn_steps, last - len(runner.steps)))
                    self._show_epoch(runner, epoch_steps)
            if prober and due and turn % probe_every == 0:
                prober.run()
            self._show_epoch(runners[0], epoch_steps)
        for runner in runners:
            runner.end_timing()
        return turn_steps

    def _show_epoch(self, runner: Runner, epoch_steps: int | None) -> None:
        if epoch_steps:
            self._show(f"step {len(runner.steps):,} of {epoch_steps:,}")

    def _started(self, side: Side, stack: ExitStack) -> Runner:
        """Start a launch, which the stack will end, and have it take one step."""
        return stack.enter_context(closing(Runner.started(side, self._host, self._request.timeout)))

    def _warmed_up(self, side: Side, stack: ExitStack) -> Runner:
        runner = self._started(side, stack)
        most = (_epoch_steps(runner) or math.inf) / 2
        while not runner.has_warmed_up(self.plan) and len(runner.steps) < most:
            runner.run(pacing.next_warmup_steps(len(runner.steps), self.plan))
        return runner

    def _profile_anew(self, side: Side, spec: LaunchSpec) -> SideProfile:
        # A whole job's stacks are known already.
        job = replace(side.job, epochs=None, sampled=not self._is_whole, follows_allocations=True)
        try:
            with ExitStack() as stack:
                runner = self._warmed_up(replace(side, job=job), stack)
                return self._profile(runner, spec.first_step)
        except HwbenchError as error:  # The timed results stand.
            return SideProfile(error=str(error))

    def _profile(self, runner: Runner, first_step: int | None) -> SideProfile:
        role = "candidate" if runner.side.label == self._sides[0].label else "reference"
        trace = f"{self.traces}.{role}" if self.traces else None
        try:
            if self.traces:
                self.traces.parent.mkdir(parents=True, exist_ok=True)
            profile = profile_steps(runner, self._allocation.hosts, trace, first_step)
        except (HwbenchError, OSError) as error:
            return SideProfile(error=str(error))
        return SideProfile(profile, trace and f"{trace}.rank{profile.slowest_rank}.json.gz")


def _epoch_steps(runner: Runner) -> int | None:
    """How many steps `--hw-epochs` asks for. Only training has epochs among its steps."""
    epochs, facts = runner.side.job.epochs, runner.ready.facts
    if not epochs or facts.task != "train":
        return None
    if not facts.epoch_samples:
        raise HwbenchError(
            "--hw-epochs needs an epoch's size, and these batches have no length: "
            "set Training.epoch_samples"
        )
    return math.ceil(epochs * facts.epoch_samples / max(1, runner.work.samples_per_step))
