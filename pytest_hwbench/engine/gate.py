"""One case from its lease to its verdict."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pytest_hwbench.diagnosis.hunks import with_hunks
from pytest_hwbench.engine.counting import Counting
from pytest_hwbench.engine.hosts import Hosts
from pytest_hwbench.engine.measurements import RunContext, kept_rounds
from pytest_hwbench.engine.pacing import Plan
from pytest_hwbench.engine.request import (
    BUDGET_SECONDS,
    Against,
    Deadline,
    NewBaseline,
    NotRun,
    OtherSide,
    Request,
    StoredBaseline,
)
from pytest_hwbench.engine.rounds import Round, Rounds
from pytest_hwbench.engine.runner import Diverged, Runner
from pytest_hwbench.errors import HwbenchError, unknown
from pytest_hwbench.planning.models import least_bytes_per_device
from pytest_hwbench.records.baselines import BaselineStore, file_name
from pytest_hwbench.records.judgement import Method
from pytest_hwbench.records.measurement import Key, Measurement
from pytest_hwbench.records.metrics import observed
from pytest_hwbench.records.results import CaseResult, Comparison, Simulation
from pytest_hwbench.reports.wording import duration, number, signed_change
from pytest_hwbench.verdict import judge
from pytest_hwbench.verdict.metrics import broken_limits
from pytest_hwbench.verdict.next_round import Evidence, Goal, LaunchSpec, next_round
from pytest_hwbench.verdict.sampling import (
    BASELINE_LAUNCHES,
    PLAIN_LAUNCHES,
    Sampling,
    unfit_for_baseline,
)
from pytest_hwbench.workspace.side import Side

_NOMINAL_SHARE = 0.9
_SIMULATED_PLAN = Plan(warmup_steps=5, timed_steps=5)

_NO_DEADLINE = Deadline()


class _MoreRanks(Exception):
    """A script has started more ranks of its own than there are cores in its lease."""


def run(
    request: Request,
    hosts: Hosts,
    against: Against = None,
    *,
    show: Callable[[str], None] = lambda text: None,
    on_round: Callable[[CaseResult], None] = lambda so_far: None,
    deadline: Deadline = _NO_DEADLINE,
) -> CaseResult:
    """Measure a case and judge it. Whatever goes wrong is in the result. No baseline is written."""
    gate = None
    try:
        deadline.check()
        if hosts.settings.count:
            return Counting(request, hosts, show).run(against)
        gate = _Gate(request, hosts, against, show, on_round, deadline)
        return gate.run()
    except NotRun as reason:
        return CaseResult(id=request.id, outcome="not-run", error=str(reason))
    except HwbenchError as error:
        diverged = isinstance(error, Diverged)
        comparing = isinstance(against, StoredBaseline | OtherSide)
        simulated = hosts.settings.simulate or hosts.settings.count
        simulated = simulated and request.side.job.case.traits.can_be_simulated
        return CaseResult(
            id=gate.key.id if gate else request.id,
            outcome="failed",
            error=str(error),
            diverged=diverged,
            simulated=bool(simulated),
            verdict="regressed" if diverged and comparing else None,
        )


class _Gate:
    """One request, on the host that it was given."""

    def __init__(
        self,
        request: Request,
        hosts: Hosts,
        against: Against,
        show: Callable[[str], None],
        on_round: Callable[[CaseResult], None],
        deadline: Deadline,
    ) -> None:
        self._request = request
        self._show = show
        self._on_round = on_round
        self._deadline = deadline
        self._policy = request.policy
        self._job = job = request.side.job
        self._host = hosts.host_for(job.case)
        self._context = RunContext.of(request, self._host)
        self._against = None if job.epochs or self._context.allocation.oversubscribed else against
        self._leased = job.case
        if job.command and job.command.any_world and not job.command.bare:
            most_ranks = self._context.allocation.most_ranks * job.case.nodes
            self._leased = replace(job.case, world_size=most_ranks)
        self._baseline: Measurement | None = None
        self._other: Side | None = None

    @property
    def key(self) -> Key:
        return self._context.key

    def run(self) -> CaseResult:
        side = self._request.side
        self._check_fit()
        self._show("starting")
        if not isinstance(self._against, OtherSide):
            return self._measure([side])
        self._host.preload([side], wait=False)  # It imports while the other side is being found.
        with self._against.open() as self._other:
            return self._measure([side, self._other] if self._other else [side])

    def _check_fit(self) -> None:
        case, allocation = self._job.case, self._context.allocation
        room = allocation.memory_bytes
        # A card reports a little less than its nominal size.
        if self._request.memory_gib and room < _NOMINAL_SHARE * self._request.memory_gib * 2**30:
            raise NotRun(
                f"it can't fit: its marker asks for a device of {self._request.memory_gib} GiB, "
                f"and {allocation.device} has {room / 2**30:,.1f} GiB"
            )
        if case.shape is None:
            return
        needed = least_bytes_per_device(
            case.shape, case.layout, case.world_size, case.batch_size, case.precision
        )
        if needed > room:
            raise NotRun(
                f"it can't fit: a rank needs at least {needed / 2**30:,.1f} GiB, and has "
                f"{room / 2**30:,.1f} GiB on {allocation.device} (see `hwbench plan`)"
            )

    def _measure(self, sides: list[Side]) -> CaseResult:
        request, allocation = self._request, self._context.allocation
        if allocation.simulated:
            request = replace(
                request, watch_seconds=0, steps=request.steps or _SIMULATED_PLAN.timed_steps
            )
            sides = [replace(x, job=replace(x.job, scored=False, epochs=None)) for x in sides]
        try:
            with self._host.reserve(self._leased, self._waiting) as devices:
                self._deadline.check()
                self._devices = devices
                self._rounds = rounds = Rounds(
                    request,
                    sides,
                    self._host,
                    allocation,
                    show=self._show,
                    on_start=self._see_world,
                )
                if request.precompile:
                    rounds.precompile()
                    raise NotRun("it was only compiled, to fill the cache")
                if allocation.simulated:
                    return self._simulate(rounds, sides)
                if not (self._job.command and self._job.command.any_world):
                    self._find_baseline()
                return self._until_decided(rounds, sides)
        except _MoreRanks:
            self._leased = self._context.case
            return self._measure(sides)

    def _see_world(self, runner: Runner) -> None:
        """A command's case is known only once its ranks have stepped."""
        command = self._job.command
        if not (command and command.any_world):
            return
        self._context = RunContext.of(self._request, self._host, runner.ready.world_size)
        case = self._context.case
        if case.world_size > self._leased.world_size and not case.traits.is_accelerator:
            raise _MoreRanks
        if self._baseline is None:
            self._find_baseline()

    def _find_baseline(self) -> None:
        if isinstance(self._against, StoredBaseline | NewBaseline):
            # Also before saving, so that a damaged file fails the case early.
            baseline = BaselineStore(self._against.folder).load(self.key)
            if baseline and isinstance(self._against, StoredBaseline):
                self._baseline = baseline
                self._rounds.repeat(baseline)

    def _until_decided(self, rounds: Rounds, sides: list[Side]) -> CaseResult:
        goal, evidence = self._goal(), Evidence()
        done: list[Round] = []
        while spec := next_round(evidence, goal):
            rounds.traces = self._traces(evidence) if spec.profile else None
            done.append(rounds.run(spec))
            evidence = self._evidence(sides, done)
            assert evidence.candidate
            self._check_metrics(evidence.candidate)
            result = self._conclude(evidence, sides, done)
            self._on_round(result)
            self._show_round(evidence, goal)
        return result

    def _goal(self) -> Goal:
        request, case = self._request, self._job.case
        saving = isinstance(self._against, NewBaseline)
        compares = isinstance(self._against, StoredBaseline | OtherSide)
        budget = request.budget_seconds or BUDGET_SECONDS[case.scale]
        sampling = Sampling(
            budget_seconds=min(budget, self._deadline.at - time.monotonic()),
            wanted=None if compares else BASELINE_LAUNCHES if saving else PLAIN_LAUNCHES,
            exactly=self._policy.launches or (1 if self._job.epochs else None),
        )
        return Goal(
            sampling=sampling,
            policy=self._policy,
            saving=saving,
            diagnose=request.diagnose and not case.static_shapes,
            always_profile=saving or bool(request.traces) or case.nodes > 1,
        )

    def _evidence(self, sides: list[Side], done: list[Round]) -> Evidence:
        def compare(rounds: list[Round]) -> tuple[Measurement, Comparison | None]:
            return self._compare(self._context.measurements(sides, self._devices, rounds, done[0]))

        kept = kept_rounds(done)
        candidate, comparison = compare(kept)
        alone = [compare(rounds)[1] for rounds in _by_server(done, kept)]
        return Evidence(
            specs=[each.spec for each in done],
            seconds=sum(each.seconds for each in kept),
            candidate=candidate,
            comparison=comparison,
            can_share=len(sides) > 1 and all(x.can_share for each in kept for x in each.results),
            by_server=[each.judgement for each in alone if each],
        )

    def _compare(self, measured: list[Measurement]) -> tuple[Measurement, Comparison | None]:
        """The candidate, over the steps that both sides have, and what came of comparing it."""
        candidate, against = measured[0], self._against
        if candidate.oversubscribed:
            return judge.as_compared(candidate, None), None
        if isinstance(against, StoredBaseline):
            # With no baseline it is measured all the same, so that `hwbench accept` can make one.
            others = [] if self._baseline else BaselineStore(against.folder).keys_of(self.key.id)
            comparison = judge.compare_stored(self._baseline, candidate, self._policy, others)
        elif isinstance(against, OtherSide) and self._other:
            reference = measured[1].model_copy(update={"commit": against.commit})
            method: Method = "paired-launches" if self._rounds.apart else "paired-steps"
            comparison = judge.compare(
                reference, candidate, self._policy, method, str(self._other.label)
            )
            comparison = comparison.model_copy(update={"source": against.source})
        elif isinstance(against, OtherSide):
            comparison = against.lacking_the_case()
        else:
            comparison = None
        return judge.as_compared(candidate, comparison), comparison

    def _conclude(self, evidence: Evidence, sides: list[Side], rounds: list[Round]) -> CaseResult:
        assert evidence.candidate
        comparison = evidence.comparison and with_hunks(evidence.comparison, *_trees(sides))
        result = judge.conclude(evidence.candidate, comparison, self._policy)
        traces = [x.trace for each in rounds for x in each.profiles if x.trace]
        result = result.model_copy(update={"traces": list(dict.fromkeys(traces))})
        crash = next((watch for watch in evidence.candidate.watches if watch.error), None)
        error = None
        if crash and not (comparison and comparison.reference):
            error = f"the job failed after step {crash.steps:,}: {crash.error}"
        elif isinstance(self._against, NewBaseline) and not evidence.candidate.oversubscribed:
            fault = unfit_for_baseline(evidence.candidate)
            error = fault and f"no baseline was saved: {fault}"
        return result.model_copy(update={"outcome": "failed", "error": error}) if error else result

    def _traces(self, evidence: Evidence) -> Path | None:
        request, comparison = self._request, evidence.comparison
        regressed = comparison and judge.wants_diagnosis(comparison.judgement, self._policy)
        folder = request.traces or (request.regression_traces if regressed else None)
        return folder and folder / file_name(self.key.id, *self.key.conditions)

    def _check_metrics(self, measurement: Measurement) -> None:
        for name in measurement.recorded.keys() & measurement.metrics.keys():
            raise HwbenchError(f"record: {name} is a figure of the evaluation; choose another name")
        found = observed(measurement)
        for name in self._request.required_metrics:
            if name not in found:
                raise HwbenchError(f"its marker names an {unknown('metric', name, found)}")

    def _show_round(self, evidence: Evidence, goal: Goal) -> None:
        candidate, sampling = evidence.candidate, goal.sampling
        if candidate is None or not evidence.specs[-1].timed:
            return
        launches = sum(spec.timed for spec in evidence.specs)
        text = f"launch {launches}, {number(candidate.samples_per_second)} samples/s"
        if evidence.comparison and evidence.comparison.judgement.change:
            text += f", {signed_change(evidence.comparison.judgement.change)}"
        if not candidate.launches[0].stretches:
            left = duration(round(sampling.seconds_left(launches, evidence.seconds)))
            text += f", {'about' if sampling.wanted or sampling.exactly else 'up to'} {left} more"
        self._show(text)

    def _simulate(self, rounds: Rounds, sides: list[Side]) -> CaseResult:
        """Take each side through a short run on simulated GPUs, and judge nothing."""
        rounds.plan = _SIMULATED_PLAN
        specs = [LaunchSpec()] * (self._policy.launches or 1)
        if self._request.traces and self._request.diagnose:
            rounds.traces = self._traces(Evidence())
            specs.append(LaunchSpec(timed=False, profile=True))
        done = [rounds.run(spec) for spec in specs]
        measured = self._context.measurements(sides, self._devices, done, done[0])
        peaks = {name: x for name, x in observed(measured[0]).items() if x.metric.kind == "peak"}
        broken = broken_limits(peaks, self._policy.limits)
        return CaseResult(
            id=self.key.id,
            outcome="failed" if broken else "passed",
            broken_limits=broken,
            peak_memory_bytes=measured[0].peak_memory_bytes,
            traces=[each.trace for each in done[-1].profiles if each.trace],
            simulated=True,
            simulation=Simulation(candidate=measured[0], reference=next(iter(measured[1:]), None)),
        )

    def _waiting(self) -> None:
        self._deadline.check()
        self._show("waiting for devices")


def _by_server(done: list[Round], kept: list[Round]) -> list[list[Round]]:
    """The rounds of each set of fork servers, if there has been more than one."""
    groups: list[list[Round]] = [[]]
    for each in done:
        if each.spec.new_servers:
            groups.append([])
        if each in kept and each.results:
            groups[-1].append(each)
    in_turns = [each for each in kept if each.results and not each.spec.shared]
    for group in groups:
        if group and all(each.spec.shared for each in group):
            group += in_turns  # They are judged by, but a side's own speed comes from these.
    return [group for group in groups if group] if len(groups) > 1 else []


def _trees(sides: list[Side]) -> tuple[Path | None, Path]:
    """Where the other side's files can be read, if it is a ref, and where ours can."""
    theirs = sides[1].interpreter.ref if len(sides) > 1 else None
    return theirs.export if theirs else None, sides[0].interpreter.files
