"""The launches of one case on the devices that it holds: timed, then watched, then profiled."""

import time
from collections.abc import Callable
from dataclasses import replace

from pytest_hwbench.engine.diagnosis import Profiler, Wanted, with_hunks
from pytest_hwbench.engine.jobs import WatchedJobs
from pytest_hwbench.engine.measurements import RunContext
from pytest_hwbench.engine.request import BUDGET_SECONDS, Deadline, Request
from pytest_hwbench.engine.rounds import LaunchResult, Rounds
from pytest_hwbench.engine.watching import Watcher
from pytest_hwbench.errors import HwbenchError, unknown
from pytest_hwbench.processes.host import Host
from pytest_hwbench.records.baselines import file_name
from pytest_hwbench.records.judgement import Verdict
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.metrics import observed
from pytest_hwbench.records.results import Comparison
from pytest_hwbench.reports.wording import duration, number, signed_change
from pytest_hwbench.values import MIN_LAUNCHES
from pytest_hwbench.verdict import confirmation, judge, sharing
from pytest_hwbench.verdict.job import BASELINE_WATCHES, JOB_METRICS
from pytest_hwbench.verdict.sampling import Sampling

_MOST_RESTARTS = 2

Compare = Callable[[list[Measurement], bool], Comparison]
"""From each side's measurement so far, and whether they ran apart, to a comparison."""


class CaseRun:
    """Keeps each side's measurement, and their comparison, up to date as launches are added."""

    def __init__(
        self,
        request: Request,
        rounds: Rounds,
        host: Host,
        context: RunContext,
        devices: list[str],
        *,
        compare: Compare | None,
        saving: bool,
        show: Callable[[str], None],
    ) -> None:
        self.measured: list[Measurement] = []
        self.comparison: Comparison | None = None
        self._request = request
        self._job = request.side.job
        self._rounds = rounds
        self._host = host
        self._context = context
        self._devices = devices
        self._compare = compare
        self._saving = saving
        self._show = show
        self._history: list[list[LaunchResult]] = []
        self._shared: list[list[LaunchResult]] = []
        self._launch_seconds = 0.0
        self._jobs: WatchedJobs | None = None

    def launch(self) -> None:
        """Add one timed launch of each side."""
        start = time.monotonic()
        shared = self._should_share()
        (self._shared if shared else self._history).append(self._rounds.run(shared=shared))
        self._update()
        self._launch_seconds += time.monotonic() - start

    def sample(
        self, launches: int | None, baseline: Measurement | None, deadline: Deadline
    ) -> None:
        """Launch until there are `launches` or, without that, until the verdict is settled."""
        request = self._request
        budget = request.budget_seconds or BUDGET_SECONDS[self._job.case.scale]
        sampling = Sampling(
            budget_seconds=min(budget, deadline.at - time.monotonic()),
            wanted=launches,
            exactly=request.policy.launches or (1 if self._job.epochs else None),
        )
        if request.watch_seconds and not self._job.epochs:
            # The watch comes as early as a verdict can, since it may decide the case.
            fewest = min(sampling.exactly or MIN_LAUNCHES, MIN_LAUNCHES)
            self._launch_until(replace(sampling, exactly=fewest), " before the job is watched")
            self._watch(baseline, deadline)
        self._launch_until(sampling)
        for _ in range(0 if sampling.exactly else _MOST_RESTARTS):
            if self._stands_after_restart():
                break
            seconds = min(budget, deadline.at - time.monotonic())
            self._launch_until(replace(sampling, budget_seconds=seconds))

    def profile(self) -> list[str]:
        """Add whatever profiles the case needs, and return their traces' files."""
        if not (wanted := self._wanted_profiles()):
            return []
        self._show("profiling")
        request, key = self._request, self.measured[0].key
        folder = request.traces or (request.regression_traces if wanted.regressed else None)
        profiler = Profiler(self._rounds, self._jobs, self._context.allocation.hosts)
        stem = folder and folder / file_name(key.id, *key.conditions)
        self.measured, traces = profiler.run(self.measured, wanted, stem)
        if self._compare:
            comparison = self._compare(self.measured, self._rounds.apart)
            self.comparison = with_hunks(comparison, self._rounds.sides)
        return traces

    def _update(self) -> Comparison | None:
        by_side = zip(self._rounds.sides, zip(*self._history, strict=True), strict=True)
        measured = [self._context.measurement(x, self._devices, found) for x, found in by_side]
        measured = [
            side.model_copy(update={"shared_launches": [x[index].launch for x in self._shared]})
            for index, side in enumerate(measured)
        ]
        self.measured = self._jobs.added_to(measured) if self._jobs else measured
        if self._compare:
            self.comparison = self._compare(self.measured, self._rounds.apart)
        return self.comparison

    def _stands_after_restart(self) -> bool:
        """Try a change in speed on new servers. If it is gone, their launches replace the old."""
        judgement = self.comparison and self.comparison.judgement
        if not (judgement and (changes := confirmation.to_confirm(judgement, self.measured[0]))):
            return True
        self._show("checking the change in new processes")
        self._rounds.restart()
        start = time.monotonic()
        fresh = [self._rounds.run(shared=bool(self._shared)) for _ in range(MIN_LAUNCHES)]
        self._launch_seconds = time.monotonic() - start
        judged = self._shared or self._history
        # Only the first launch scores an evaluation.
        fresh[0] = [replace(a, ready=b.ready) for a, b in zip(fresh[0], judged[0], strict=True)]
        earlier, judged[:] = list(judged), fresh
        if (again := self._update()) and not confirmation.is_confirmed(changes, again.judgement):
            return False
        judged[:] = earlier
        self._update()
        return True

    def _should_share(self) -> bool:
        """A pair that its first launches leave in doubt goes on with both sides at once."""
        if self._shared or len(self._history) < MIN_LAUNCHES or len(self.measured) < 2:
            return bool(self._shared)
        able = all(each.can_share for results in self._history for each in results)
        in_doubt = self._verdict() == "inconclusive" and not self._request.policy.launches
        return able and in_doubt and all(map(sharing.suits, self.measured))

    def _verdict(self) -> Verdict | None:
        return judge.verdict_of_launches(self.comparison.judgement) if self.comparison else None

    def _launch_until(self, sampling: Sampling, then: str = "") -> None:
        while not (self._history and self._is_enough(sampling)):
            self.launch()
            self._check_metrics()
            change = self.comparison.judgement.change if self.comparison else None
            launches = len(self._history) + len(self._shared)
            left = sampling.seconds_left(launches, self._launch_seconds)
            self._show(
                f"launch {launches}, {number(self.measured[0].samples_per_second)} samples/s"
                f"{f', {signed_change(change)}' if change else ''}, "
                f"{'about' if sampling.wanted or sampling.exactly else 'up to'} "
                f"{duration(round(left))} more{then}"
            )

    def _is_enough(self, sampling: Sampling) -> bool:
        if self._shared:  # They start a sequence of their own.
            done = len(self._shared)
            return sampling.is_over(
                done, self._launch_seconds, self._verdict(), earlier=len(self._history)
            )
        verdict = self._verdict()
        unfit = sum(bool(x.disturbances) for x in self.measured[0].launches if self._saving)
        return sampling.is_over(len(self._history), self._launch_seconds, verdict, unfit)

    def _check_metrics(self) -> None:
        measurement = self.measured[0]
        for name in measurement.recorded.keys() & measurement.metrics.keys():
            raise HwbenchError(f"record: {name} is a figure of the evaluation; choose another name")
        for name in self._request.required_metrics:
            to_come = name in JOB_METRICS and self._request.watch_seconds
            if name not in (found := observed(measurement)) and not to_come:
                raise HwbenchError(f"its marker names an {unknown('metric', name, found)}")

    def _watch(self, baseline: Measurement | None, deadline: Deadline) -> None:
        watcher = Watcher(
            self._rounds.sides,
            self._host,
            timeout=self._request.timeout,
            apart=self._rounds.apart,
            on_progress=lambda steps, seconds: self._show(
                f"watching step {steps:,}, {seconds:.0f} s"
            ),
        )
        self._jobs = WatchedJobs(watcher, self._request.watch_seconds, baseline)
        least = BASELINE_WATCHES if self._saving else 1
        self._jobs.watch(least, self._update, lambda: time.monotonic() < deadline.at)
        self._update()

    def _wanted_profiles(self) -> Wanted | None:
        request, candidate, comparison = self._request, self.measured[0], self.comparison
        if not request.diagnose:
            return None
        policy = judge.policy_for(candidate, request.policy)
        always = self._saving or bool(request.traces) or self._job.case.nodes > 1
        wanted = Wanted(steps=always, job=self._saving and bool(candidate.watches))
        if comparison and judge.wants_diagnosis(comparison.judgement, policy):
            steps = always or judge.has_slower_steps(comparison.judgement, policy)
            wanted = Wanted.for_regression(candidate, comparison, steps=steps)
        wanted = replace(wanted, steps=wanted.steps and not self._job.case.static_shapes)
        return wanted if wanted.steps or wanted.job else None
