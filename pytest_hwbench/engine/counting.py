"""One case's work, counted and judged."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from pytest_hwbench.engine.hosts import Hosts
from pytest_hwbench.engine.launches import methods_of
from pytest_hwbench.engine.measurements import RunContext
from pytest_hwbench.engine.profiling import COUNTED_STEPS, stored_counts
from pytest_hwbench.engine.request import Against, OtherSide, Request, StoredBaseline
from pytest_hwbench.engine.runner import Runner
from pytest_hwbench.engine.sources import with_sources
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.planning.prediction import estimate, with_predictions
from pytest_hwbench.processes.workers import WorkerError
from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.counts import CardEstimate, Count
from pytest_hwbench.records.profile import Counts
from pytest_hwbench.records.results import CaseResult, Comparison
from pytest_hwbench.registry.metrics import PEAK_MEMORY
from pytest_hwbench.verdict import counts
from pytest_hwbench.worker.protocol import Order, RankCounts, Ready, Turn
from pytest_hwbench.workspace.side import Side

_WARMUP_STEPS = 3
"""An optimizer makes its state in the first step, and DDP rebuilds its buckets in the second."""
_DDP_TIMED_PASSES = 11
"""DDP times itself in its first passes, and syncs to do so."""
_TURNS_WHILE_COMPILING = 4


@dataclass(frozen=True)
class _Counted:
    """A launch that has ended, and rank 0's counted turn."""

    runner: Runner
    turn: Turn
    counts: RankCounts


class Counting:
    """One request, counted in one launch a side."""

    def __init__(self, request: Request, hosts: Hosts, show: Callable[[str], None]) -> None:
        self._request = request
        self._hosts = hosts
        self._show = show
        self._case = case = request.side.job.case
        self._host = hosts.host_for(case, request.memory_gib)
        self._context = RunContext.of(replace(request, prices={}), self._host)
        self._allocation = self._context.allocation
        self._leased, command = case, request.side.job.command
        # A launcher says how many cards it wants. A lone Python would take all that it sees.
        is_python = command and (command.bare or Path(command.words[0]).name.startswith("python"))
        if command and command.any_world and not is_python:
            self._leased = replace(case, world_size=self._allocation.most_ranks)
        self._ready: list[Ready] = []
        """Of each side that has been counted."""
        self._steps = request.steps or max(2, COUNTED_STEPS // case.layout.accumulation)

    def run(self, against: Against) -> CaseResult:
        case = self._judged(against)
        if not (case.count and case.count.simulated):
            return case
        card = self._hosts.models_for(self._case)[self._allocation.device]
        return with_predictions(case, card, self._request.prices, self._timed_seconds(case.count))

    def _timed_seconds(self, count: Count) -> float | None:
        """A step's time in the case's newest timed baseline on that card, with any host."""
        if self._request.baseline_dir is None:
            return None
        store, found = BaselineStore(self._request.baseline_dir), []
        for key in store.keys_of(count.key.id):
            is_same_card = key.hardware.device == count.key.hardware.device
            timed = (
                store.load(key) if is_same_card and key.conditions == count.key.conditions else None
            )
            if timed and timed.work.parameters == count.work.parameters:
                found.append(timed)
        return max(found, key=lambda each: each.recorded_at).step_seconds if found else None

    def _judged(self, against: Against) -> CaseResult:
        side, policy = self._request.side, self._request.policy
        self._show("starting")
        if isinstance(against, OtherSide):
            return self._against_side(side, against)
        store = BaselineStore(against.folder) if against else None
        # Before counting, so that a damaged file fails the case early.
        baseline = store and store.load_count(self._context.key)
        compares = isinstance(against, StoredBaseline)
        count = self._count(side, baseline.steps if baseline and compares else None)
        if not (store and compares):
            return counts.conclude(count, None, policy)
        baseline = store.load_count(count.key)  # A command's world size is known only now.
        if baseline and baseline.steps != count.steps:
            count = self._count(side, baseline.steps)
        others = [] if baseline else store.keys_of(count.key.id)
        return counts.conclude(
            count, counts.compare_stored(baseline, count, policy, others), policy
        )

    def _against_side(self, side: Side, other: OtherSide) -> CaseResult:
        self._host.preload([side], wait=False)  # It imports while the other side is being found.
        comparison: Comparison = other.lacking_the_case()
        with other.open() as theirs:
            self._host.preload([theirs] if theirs else [], wait=False)
            count = self._count(side)
            if theirs:
                reference = self._count(theirs).model_copy(update={"commit": other.commit})
                comparison = counts.compare(
                    reference, count, self._request.policy, "paired-launches", str(theirs.label)
                )
                comparison = comparison.model_copy(update={"source": other.source})
                comparison = with_sources(comparison, [side, theirs], self._ready)
        return counts.conclude(count, comparison, self._request.policy)

    def _count(self, side: Side, steps: int | None = None) -> Count:
        self._show(f"counting {side.label}" if side.label else "counting")
        side = replace(side, job=replace(side.job, counted=True, scored=False, epochs=None))
        steps = steps or self._steps
        found = self._launch(side, steps)
        if found.counts.unknown_reads:
            self._check_values_are_idle(side, steps, found.counts)
        runner, turn, case = found.runner, found.turn, side.job.case
        work, stored = runner.work, stored_counts(found.counts)
        self._ready.append(runner.ready)
        if side.label == self._request.side.label:
            self._context = RunContext.of(self._request, self._host, runner.ready.world_size)
        if side.job.runs_alone:
            samples = work.samples_per_step * case.data_parallel_size
            work = work.model_copy(update={"samples_per_step": samples})
        return Count(
            **dict(
                self._context.observation(
                    side, [], runner.ready, work, turn.threads, methods_of(runner)
                )
            ),
            held_back=sorted(runner.held_back),
            task=runner.ready.facts.task,
            simulated=side.job.simulated,
            steps=steps,
            samples=fmean(turn.samples),
            tokens=None if None in turn.tokens else fmean(x or 0 for x in turn.tokens),
            formula_flops=None if None in turn.flops else fmean(x or 0 for x in turn.flops),
            losses=[] if side.job.simulated else [x for x in turn.losses if x is not None],
            notes=[*runner.ready.facts.notes, *found.counts.notes],
            estimates=self._estimates(side, found, stored) if side.job.simulated else [],
            counts=stored,
        )

    def _launch(self, side: Side, steps: int) -> _Counted:
        with ExitStack() as stack:
            stack.enter_context(self._host.reserve(self._leased, lambda: None))
            runner = Runner.started(side, self._host, self._request.timeout)
            stack.callback(runner.close)
            passes = 0
            if runner.ready.world_size > 1:
                passes = math.ceil(_DDP_TIMED_PASSES / side.job.case.layout.accumulation)
            runner.ask(Order(steps=max(_WARMUP_STEPS, passes) - 1))
            for _ in range(_TURNS_WHILE_COMPILING):
                before = runner.progress.compilations
                turn = runner.ask(Order(steps=steps, count=True))[0]
                if turn.counts and runner.progress.compilations == before:
                    runner.end_timing()
                    return _Counted(runner, turn, turn.counts)
        raise HwbenchError(
            f"it can't be counted: torch.compile was still compiling in {side.worker_name} after "
            f"{_TURNS_WHILE_COMPILING * steps} steps"
        )

    def _check_values_are_idle(self, side: Side, steps: int, first: RankCounts) -> None:
        """Count again with other stand-ins for what the step reads from the card."""
        self._show("checking that the work does not depend on values")
        try:
            again = self._launch(replace(side, job=replace(side.job, other_values=True)), steps)
        except WorkerError as error:
            effect = f"it fails on other values ({error.summary})"
        else:
            if again.counts.totals | {PEAK_MEMORY: 0} == first.totals | {PEAK_MEMORY: 0}:
                return
            effect = "the work changes with that value"
        raise HwbenchError(
            f"it can't be counted: {' or '.join(first.unknown_reads[:3])} reads a value that the "
            f"model computes, and {effect}. A simulated GPU computes no values: count it on the "
            "CPU, or time it"
        )

    def _estimates(self, side: Side, found: _Counted, stored: Counts) -> list[CardEstimate]:
        case, models = side.job.case, self._hosts.models_for(self._case)
        is_script = side.job.command is not None
        batch = round(fmean(found.turn.samples)) if is_script else case.batch_size
        return [
            estimate(
                stored,
                found.counts,
                name,
                models[name],
                world_size=found.runner.ready.world_size,
                batch=None if found.runner.ready.facts.task == "operation" else batch,
            )
            for name in dict.fromkeys([self._allocation.device, *models])
        ]
