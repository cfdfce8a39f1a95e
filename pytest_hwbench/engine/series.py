"""The rounds of one comparison, from the first launch until there is nothing more to learn."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_hwbench.case import Case
from pytest_hwbench.engine.measurements import RunContext, kept_rounds
from pytest_hwbench.engine.request import (
    BUDGET_SECONDS,
    Against,
    Deadline,
    NewBaseline,
    OtherSide,
    Request,
    StoredBaseline,
)
from pytest_hwbench.engine.rounds import Round, Rounds
from pytest_hwbench.engine.runner import Runner
from pytest_hwbench.engine.sources import with_sources
from pytest_hwbench.errors import HwbenchError, unknown
from pytest_hwbench.processes.host import Host
from pytest_hwbench.records.baselines import BaselineStore, file_name
from pytest_hwbench.records.judgement import Method
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.metrics import observed
from pytest_hwbench.records.results import CaseResult, Comparison, Rerun
from pytest_hwbench.reports.wording import duration, number, signed_change
from pytest_hwbench.verdict import judge, machine
from pytest_hwbench.verdict.next_round import Evidence, Goal, next_round
from pytest_hwbench.verdict.rerun import is_like_cleared_cases, probe_error
from pytest_hwbench.verdict.sampling import (
    BASELINE_LAUNCHES,
    PLAIN_LAUNCHES,
    Sampling,
    unfit_for_baseline,
)
from pytest_hwbench.workspace.side import Side

_RERUN_COST = 2
"""The least that a rerun takes, in multiples of the time that its case took until then."""


class MoreRanks(Exception):
    """A script has started more ranks of its own than there are cores in its lease."""


@dataclass(kw_only=True)
class Lease:
    """A case on the devices that it holds, which all its series share."""

    request: Request
    host: Host
    context: RunContext
    """It changes once a command's world size has been seen."""
    leased: Case
    devices: list[str]
    deadline: Deadline
    show: Callable[[str], None]
    probe_errors: list[float]
    """Of the run's earlier cases on such devices, where only the machine proved to be slower."""


class Series:
    """Launches the sides, and judges them after each round. The code under test is the first."""

    def __init__(self, lease: Lease, sides: list[Side], against: Against) -> None:
        self._lease = lease
        self._request = request = lease.request
        self._job = sides[0].job
        self._sides = sides
        self._against = against
        self._started = time.monotonic()
        self._done: list[Round] = []
        self._baseline: Measurement | None = None
        self._rerun: Rerun | None = None
        self._no_rerun: str | None = None
        """Why the baseline's commit was not run, though the case was in doubt."""
        self._traces: list[str] = []
        self.rounds = Rounds(
            request,
            sides,
            lease.host,
            lease.context.allocation,
            show=lease.show,
            on_start=self._see_world,
        )

    def run(self, on_round: Callable[[CaseResult], None] = lambda so_far: None) -> CaseResult:
        if not (self._job.command and self._job.command.any_world):
            self._find_baseline()
        goal, evidence = self._goal(), Evidence()
        while spec := next_round(evidence, goal):
            if spec.rerun:
                self._run_baselines_commit(evidence)
                goal = replace(goal, can_rerun=False)
            else:
                self.rounds.traces = self.trace_prefix(evidence) if spec.profile else None
                self._done.append(self.rounds.run(spec))
            evidence = self._evidence()
            result = self._conclude(evidence, goal)
            on_round(result)
            self._show_round(evidence, goal)
        return result

    def _see_world(self, runner: Runner) -> None:
        """A command's case is known only once its ranks have stepped."""
        lease, command = self._lease, self._job.command
        if not (command and command.any_world):
            return
        lease.context = RunContext.of(self._request, lease.host, runner.ready.world_size)
        case = lease.context.case
        if case.world_size > lease.leased.world_size and not case.traits.is_accelerator:
            raise MoreRanks
        if self._baseline is None:
            self._find_baseline()

    def _find_baseline(self) -> None:
        if isinstance(self._against, StoredBaseline | NewBaseline):
            # Also before saving, so that a damaged file fails the case early.
            baseline = BaselineStore(self._against.folder).load(self._lease.context.key)
            if baseline and isinstance(self._against, StoredBaseline):
                self._baseline = baseline
                self.rounds.repeat(baseline)

    def _goal(self) -> Goal:
        request, case, against = self._request, self._job.case, self._against
        saving = isinstance(against, NewBaseline)
        compares = isinstance(against, StoredBaseline | OtherSide)
        budget = request.budget_seconds or BUDGET_SECONDS[case.scale]
        sampling = Sampling(
            budget_seconds=min(budget, self._lease.deadline.at - time.monotonic()),
            wanted=None if compares else BASELINE_LAUNCHES if saving else PLAIN_LAUNCHES,
            exactly=request.policy.launches or (1 if self._job.epochs else None),
        )
        # A host's stacks don't show where an accelerator's time goes.
        explains = against is None and bool(request.watch_seconds) and case.traits.is_accelerator
        return Goal(
            sampling=sampling,
            policy=request.policy,
            saving=saving,
            diagnose=request.diagnose and not case.static_shapes,
            always_profile=saving or explains or bool(request.traces) or case.nodes > 1,
            can_rerun=isinstance(against, StoredBaseline) and against.at_commit is not None,
            probe_errors=tuple(self._lease.probe_errors),
        )

    def _run_baselines_commit(self, evidence: Evidence) -> None:
        assert evidence.candidate
        assert evidence.comparison
        try:
            self._rerun = self._paired_with_baselines_commit(evidence.candidate)
        except HwbenchError as error:
            self._no_rerun = str(error)
            return
        settled = self._evidence().comparison
        assert settled
        if (missed := probe_error(evidence.comparison.judgement, settled.judgement)) is not None:
            self._lease.probe_errors.append(missed)

    def _paired_with_baselines_commit(self, candidate: Measurement) -> Rerun:
        """The error says in one line why the commit can't be run, and how to mend that."""
        against, lease, now = self._against, self._lease, time.monotonic()
        assert isinstance(against, StoredBaseline)
        assert against.at_commit
        assert self._baseline
        other = against.at_commit(self._baseline.commit)
        if now + _RERUN_COST * (now - self._started) > lease.deadline.at:
            raise HwbenchError("the run had too little time left: raise --hw-total-budget")
        lease.show("running the baseline's commit")
        try:
            with other.open() as theirs:
                if theirs is None:
                    raise HwbenchError("it has no such case")
                series = Series(lease, [self._sides[0], theirs], other)
                series.rounds.repeat(candidate)
                paired = series.run()
            comparison = paired.comparison
            assert comparison
            if not (paired.measurement and comparison.reference and comparison.judgement.change):
                raise HwbenchError("; ".join(comparison.judgement.findings))
        except HwbenchError as error:
            cause = str(error).strip().partition("\n")[0].rstrip(":.")
            raise HwbenchError(
                f"{other.name} can't be compared with here ({cause}): save the baseline again"
            ) from None
        self._traces += paired.traces
        return Rerun(
            method=comparison.method,
            reference=comparison.reference,
            candidate=paired.measurement,
            judgement=comparison.judgement,
            edited=comparison.edited,
        )

    def _evidence(self) -> Evidence:
        lease, done = self._lease, self._done

        def compare(rounds: list[Round]) -> tuple[Measurement, Comparison | None]:
            measured = lease.context.measurements(self._sides, lease.devices, rounds, done[0])
            return self._compare(measured)

        kept = kept_rounds(done)
        candidate, comparison = compare(kept)
        self._check_metrics(candidate)
        alone = [compare(rounds)[1] for rounds in _by_server(done, kept)]
        return Evidence(
            specs=[each.spec for each in done],
            seconds=sum(each.seconds for each in kept),
            candidate=candidate,
            comparison=comparison,
            can_share=len(self._sides) > 1
            and all(result.can_share for each in kept for result in each.results),
            by_server=[each.judgement for each in alone if each],
        )

    def _compare(self, measured: list[Measurement]) -> tuple[Measurement, Comparison | None]:
        """The candidate, over the steps that both sides have, and what came of comparing it."""
        candidate, against, policy = measured[0], self._against, self._request.policy
        comparison = None
        if candidate.oversubscribed:
            pass
        elif isinstance(against, StoredBaseline):
            comparison = self._with_baseline(candidate, against)
        elif isinstance(against, OtherSide) and measured[1:]:
            reference = measured[1].model_copy(update={"commit": against.commit})
            method: Method = "paired-launches" if self.rounds.apart else "paired-steps"
            label = str(self._sides[1].label)
            comparison = judge.compare(reference, candidate, policy, method, label)
            comparison = comparison.model_copy(update={"source": against.source})
        elif isinstance(against, OtherSide):
            comparison = against.lacking_the_case()
        return judge.as_compared(candidate, comparison), comparison

    def _with_baseline(self, candidate: Measurement, against: StoredBaseline) -> Comparison:
        baseline, policy = self._baseline, self._request.policy
        if baseline is None:  # It is measured all the same, so that `hwbench accept` can make one.
            others = BaselineStore(against.folder).keys_of(candidate.key.id)
            return judge.without_baseline(candidate.key, others)
        name = judge.baseline_name(baseline)
        comparison = judge.compare(baseline, candidate, policy, "stored", name, self._rerun)
        judgement = comparison.judgement
        if against.machines and judgement.change:
            past = against.machines.past_of(candidate)
            threshold = judge.policy_for(candidate, policy).threshold
            state = machine.state(past, baseline, candidate, judgement, threshold)
            judgement = judgement.model_copy(update={"machine": state})
        return comparison.model_copy(update={"judgement": judgement, "no_rerun": self._no_rerun})

    def _conclude(self, evidence: Evidence, goal: Goal) -> CaseResult:
        candidate, comparison = evidence.candidate, evidence.comparison
        assert candidate
        if comparison:
            ready = [result.ready for result in self._done[0].results]
            comparison = with_sources(comparison, self._sides, ready)
            threshold, errors = goal.policy.threshold, goal.probe_errors
            if goal.can_rerun and is_like_cleared_cases(comparison.judgement, errors, threshold):
                reason = f"{len(errors)} earlier cases had shown that the machine is slower"
                comparison = comparison.model_copy(update={"no_rerun": reason})
        result = judge.conclude(candidate, comparison, goal.policy)
        traces = [x.trace for each in self._done for x in each.profiles if x.trace]
        result = result.model_copy(update={"traces": list(dict.fromkeys(self._traces + traces))})
        crash = next((watch for watch in candidate.watches if watch.error), None)
        error = None
        if crash and not (comparison and comparison.reference):
            error = f"the job failed after step {crash.steps:,}: {crash.error}"
        elif goal.saving and not candidate.oversubscribed:
            fault = unfit_for_baseline(candidate)
            error = fault and f"no baseline was saved: {fault}"
        return result.model_copy(update={"outcome": "failed", "error": error}) if error else result

    def trace_prefix(self, evidence: Evidence) -> Path | None:
        request, comparison, key = self._request, evidence.comparison, self._lease.context.key
        regressed = comparison and judge.wants_diagnosis(comparison.judgement, request.policy)
        folder = request.traces or (request.regression_traces if regressed else None)
        return folder and folder / file_name(key.id, *key.conditions)

    def _check_metrics(self, measurement: Measurement) -> None:
        for name in measurement.recorded.keys() & measurement.metrics.keys():
            raise HwbenchError(f"record: {name} is a figure of the evaluation; choose another name")
        found = observed(measurement)
        for name in self._request.required_metrics:
            if name not in found:
                raise HwbenchError(f"its marker names an {unknown('metric', name, found)}")

    def _show_round(self, evidence: Evidence, goal: Goal) -> None:
        candidate, sampling = evidence.candidate, goal.sampling
        if candidate is None or self._rerun or not evidence.specs[-1].timed:
            return
        launches = sum(spec.timed for spec in evidence.specs)
        text = f"launch {launches}, {number(candidate.samples_per_second)} samples/s"
        if evidence.comparison and evidence.comparison.judgement.change:
            text += f", {signed_change(evidence.comparison.judgement.change)}"
        if not candidate.launches[0].stretches:
            left = duration(round(sampling.seconds_left(launches, evidence.seconds)))
            text += f", {'about' if sampling.wanted or sampling.exactly else 'up to'} {left} more"
        self._lease.show(text)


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
