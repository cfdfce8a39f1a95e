"""One case's work, counted and judged."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from pytest_hwbench.engine.diagnosis import with_hunks
from pytest_hwbench.engine.hosts import Hosts
from pytest_hwbench.engine.measurements import RunContext
from pytest_hwbench.engine.profiling import COUNTED_STEPS, stored_counts
from pytest_hwbench.engine.request import Against, NewBaseline, OtherSide, Request, StoredBaseline
from pytest_hwbench.engine.rounds import Rounds
from pytest_hwbench.engine.runner import Runner
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.planning.measured import estimate
from pytest_hwbench.processes.workers import WorkerError
from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.counts import CardEstimate, Count
from pytest_hwbench.records.results import CaseResult, Comparison
from pytest_hwbench.registry.metrics import PEAK_MEMORY
from pytest_hwbench.verdict import counts
from pytest_hwbench.worker.protocol import Order, RankCounts, Turn
from pytest_hwbench.workspace.side import Side

_WARMUP_STEPS = 3
"""An optimizer makes its state in the first step, and DDP rebuilds its buckets in the second."""
_DDP_TIMED_PASSES = 11
"""DDP times itself in its first passes, and syncs to do so."""
_TURNS_WHILE_COMPILING = 4
_COUNTER = "pytest_hwbench/worker/counting"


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
        self._allocation = self._host.allocate(case, oversubscribe=True)
        self._context = RunContext(
            id=request.id, allocation=self._allocation, commit=request.commit, price=None
        )
        self._steps = request.steps or max(2, COUNTED_STEPS // case.layout.accumulation)

    def run(self, against: Against) -> CaseResult:
        side, policy, key = self._request.side, self._request.policy, self._context.key(self._case)
        self._show("starting")
        match against:
            case OtherSide():
                return self._against_side(side, against)
            case NewBaseline(folder):
                BaselineStore(folder).load_count(key)  # Fail early on a damaged file.
            case StoredBaseline(folder):
                store = BaselineStore(folder)
                baseline = store.load_count(key)
                count = self._count(side, baseline.steps if baseline else None)
                others = [] if baseline else store.keys_of(key.id)
                comparison = counts.compare_stored(baseline, count, policy, others)
                return counts.conclude(count, comparison, policy)
        return counts.conclude(self._count(side), None, policy)

    def _against_side(self, side: Side, other: OtherSide) -> CaseResult:
        self._host.preload([side], wait=False)  # It imports while the other side is being found.
        comparison: Comparison = other.lacking_the_case()
        with other.open() as theirs:
            if theirs and not Path(theirs.interpreter.package_parent, _COUNTER).is_dir():
                raise HwbenchError(
                    f"{theirs.label}'s pytest-hwbench can't count: compare with a later ref"
                )
            self._host.preload([theirs] if theirs else [], wait=False)
            count = self._count(side)
            if theirs:
                reference = self._count(theirs).model_copy(update={"commit": other.commit})
                comparison = counts.compare(
                    reference, count, self._request.policy, "paired-launches", str(theirs.label)
                )
                comparison = with_hunks(comparison, [side, theirs])
        return counts.conclude(count, comparison, self._request.policy)

    def _count(self, side: Side, steps: int | None = None) -> Count:
        self._show(f"counting {side.label}" if side.label else "counting")
        side = replace(side, job=replace(side.job, counted=True, scored=False, epochs=None))
        steps = steps or self._steps
        found = self._launch(side, steps)
        if found.counts.unknown_reads:
            self._check_values_are_idle(side, steps, found.counts)
        runner, turn, case = found.runner, found.turn, side.job.case
        work = runner.work
        if side.job.simulated:  # Only rank 0 ran.
            samples = work.samples_per_step * case.data_parallel_size
            work = work.model_copy(update={"samples_per_step": samples})
        return Count(
            **dict(self._context.observation(side, [], runner.ready, work, turn.threads)),
            held_back=sorted(runner.held_back),
            task=runner.facts.task,
            simulated=side.job.simulated,
            steps=steps,
            samples=fmean(turn.samples),
            tokens=None if None in turn.tokens else fmean(x or 0 for x in turn.tokens),
            formula_flops=None if None in turn.flops else fmean(x or 0 for x in turn.flops),
            losses=[] if side.job.simulated else [x for x in turn.losses if x is not None],
            notes=[*runner.facts.notes, *found.counts.notes],
            estimates=self._estimates(side, found) if side.job.simulated else [],
            counts=stored_counts(found.counts),
        )

    def _launch(self, side: Side, steps: int) -> _Counted:
        with ExitStack() as stack:
            stack.enter_context(self._host.reserve(self._case, lambda: None))
            rounds = Rounds([side], self._host, self._allocation, timeout=self._request.timeout)
            runner = rounds.started(side, stack)
            case = side.job.case
            passes = -(-_DDP_TIMED_PASSES // case.layout.accumulation) * (case.world_size > 1)
            runner.ask(Order(steps=max(_WARMUP_STEPS, passes) - 1))
            for _ in range(_TURNS_WHILE_COMPILING):
                before = runner.compilations
                turn = runner.ask(Order(steps=steps, count=True))[0]
                if turn.counts and runner.compilations == before:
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
            effect = f"it fails on other values ({str(error).partition(chr(10))[0]})"
        else:
            if again.counts.totals | {PEAK_MEMORY: 0} == first.totals | {PEAK_MEMORY: 0}:
                return
            effect = "the work changes with that value"
        raise HwbenchError(
            f"it can't be counted: {' or '.join(first.unknown_reads[:3])} reads a value that the "
            f"model computes, and {effect}. A simulated GPU computes no values: count it on the "
            "CPU, or time it"
        )

    def _estimates(self, side: Side, found: _Counted) -> list[CardEstimate]:
        case, models = side.job.case, self._hosts.models_for(self._case)
        is_script = side.job.script_arguments is not None
        batch = round(fmean(found.turn.samples)) if is_script else case.batch_size
        return [
            estimate(
                found.counts,
                name,
                models[name],
                precision=case.precision,
                world_size=case.world_size,
                batch=None if found.runner.facts.task == "operation" else batch,
            )
            for name in dict.fromkeys([self._allocation.device, *models])
        ]
