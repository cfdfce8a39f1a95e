"""One case from its lease to its verdict."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pytest_hwbench.engine.case_run import CaseRun, Compare
from pytest_hwbench.engine.counting import Counting
from pytest_hwbench.engine.hosts import Hosts
from pytest_hwbench.engine.measurements import RunContext
from pytest_hwbench.engine.pacing import Plan
from pytest_hwbench.engine.request import (
    Against,
    Deadline,
    NewBaseline,
    NotRun,
    OtherSide,
    Request,
    StoredBaseline,
)
from pytest_hwbench.engine.rounds import Rounds
from pytest_hwbench.engine.runner import Diverged
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.planning.models import least_bytes_per_device
from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.judgement import Method
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.metrics import observed
from pytest_hwbench.records.results import CaseResult, Comparison, Simulation
from pytest_hwbench.verdict import judge
from pytest_hwbench.verdict.metrics import broken_limits
from pytest_hwbench.verdict.sampling import (
    BASELINE_LAUNCHES,
    PLAIN_LAUNCHES,
    unfit_for_baseline,
)
from pytest_hwbench.workspace.side import Side

_NOMINAL_SHARE = 0.9
_SIMULATED_PLAN = Plan(warmup_steps=5, timed_steps=5)

_NO_DEADLINE = Deadline()


def run(
    request: Request,
    hosts: Hosts,
    against: Against = None,
    *,
    show: Callable[[str], None] = lambda text: None,
    deadline: Deadline = _NO_DEADLINE,
) -> CaseResult:
    """Measure a case and judge it. Whatever goes wrong is in the result. No baseline is written."""
    try:
        deadline.check()
        if hosts.settings.count:
            return Counting(request, hosts, show).run(against)
        return _Gate(request, hosts, against, show, deadline).run()
    except NotRun as reason:
        return CaseResult(id=request.id, outcome="not-run", error=str(reason))
    except HwbenchError as error:
        diverged = isinstance(error, Diverged)
        comparing = isinstance(against, StoredBaseline | OtherSide)
        simulated = hosts.settings.simulate or hosts.settings.count
        simulated = simulated and request.side.job.case.traits.can_be_simulated
        return CaseResult(
            id=request.id,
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
        deadline: Deadline,
    ) -> None:
        self._request = request
        self._against = against
        self._show = show
        self._deadline = deadline
        self._policy = request.policy
        self._case = case = request.side.job.case
        self._epochs = request.side.job.epochs
        self._saving = isinstance(against, NewBaseline)
        self._host = hosts.host_for(case)
        self._allocation = self._host.allocate(case, oversubscribe=True)
        self._context = RunContext(
            id=request.id, allocation=self._allocation, commit=request.commit, price=request.price
        )
        self._key = self._context.key(case)

    def run(self) -> CaseResult:
        side = self._request.side
        self._check_fit()
        self._show("starting")
        match None if self._epochs or self._allocation.oversubscribed else self._against:
            case NewBaseline(folder):
                return self._for_baseline(side, folder)
            case StoredBaseline(folder):
                return self._against_baseline(side, folder)
            case OtherSide() as other:
                return self._against_side(side, other)
        return self._measure([side], 1 if self._epochs else PLAIN_LAUNCHES)

    def _check_fit(self) -> None:
        case, room = self._case, self._allocation.memory_bytes
        # A card reports a little less than its nominal size.
        if self._request.memory_gib and room < _NOMINAL_SHARE * self._request.memory_gib * 2**30:
            raise NotRun(
                f"it can't fit: its marker asks for a device of {self._request.memory_gib} GiB, "
                f"and {self._allocation.device} has {room / 2**30:,.1f} GiB"
            )
        if case.shape is None:
            return
        needed = least_bytes_per_device(
            case.shape, case.layout, case.world_size, case.batch_size, case.precision
        )
        if needed > room:
            raise NotRun(
                f"it can't fit: a rank needs at least {needed / 2**30:,.1f} GiB, and has "
                f"{room / 2**30:,.1f} GiB on {self._allocation.device} (see `hwbench plan`)"
            )

    def _for_baseline(self, side: Side, folder: Path) -> CaseResult:
        BaselineStore(folder).load(self._key)  # Fail early on a damaged file.
        result = self._measure([side], BASELINE_LAUNCHES)
        if result.measurement and (fault := unfit_for_baseline(result.measurement)):
            error = f"no baseline was saved: {fault}"
            return result.model_copy(update={"outcome": "failed", "error": error})
        return result

    def _against_baseline(self, side: Side, folder: Path) -> CaseResult:
        store = BaselineStore(folder)
        baseline = store.load(self._key)
        others = [] if baseline else store.keys_of(self._key.id)
        # With no baseline it is measured all the same, so that `hwbench accept` can make one.
        return self._measure(
            [side],
            compare=lambda sides, _: judge.compare_stored(baseline, sides[0], self._policy, others),
            like=baseline,
        )

    def _against_side(self, side: Side, other: OtherSide) -> CaseResult:
        self._host.preload([side], wait=False)  # It imports while the other side is being found.
        with other.open() as theirs:
            if theirs:
                return self._paired(side, theirs, other.commit)
        return self._measure([side], compare=lambda *_: other.lacking_the_case())

    def _paired(self, side: Side, other: Side, commit: str | None) -> CaseResult:
        def compare(sides: list[Measurement], apart: bool) -> Comparison:
            reference = sides[1].model_copy(update={"commit": commit})
            method: Method = "paired-launches" if apart else "paired-steps"
            return judge.compare(reference, sides[0], self._policy, method, str(other.label))

        return self._measure([side, other], compare=compare)

    def _measure(
        self,
        sides: list[Side],
        launches: int | None = None,
        compare: Compare | None = None,
        like: Measurement | None = None,
    ) -> CaseResult:
        """Run rounds until there are `launches` or, without that, until the verdict is settled.

        `like` is an earlier measurement whose steps and way of probing are to be repeated.
        """
        request, show = self._request, self._show
        if self._allocation.simulated:
            return self._simulate(sides)
        with self._host.reserve(self._case, self._waiting) as devices:
            self._deadline.check()
            rounds = Rounds(
                sides,
                self._host,
                self._allocation,
                timeout=request.timeout,
                plan=Plan.of(like.launches[0]) if like else None,
                timed_steps=request.steps,
                apart=request.whole_launches or bool(like and like.launches[-1].probed_apart),
                on_steps=lambda taken, wanted: show(f"step {taken:,} of {wanted:,}"),
            )
            if request.precompile:
                rounds.precompile()
                raise NotRun("it was only compiled, to fill the cache")
            run = self._case_run(rounds, devices, compare)
            run.sample(launches, like, self._deadline)
            traces = run.profile()
        result = judge.conclude(run.measured[0], run.comparison, self._policy)
        return result.model_copy(update={"traces": traces})

    def _case_run(self, rounds: Rounds, devices: list[str], compare: Compare | None) -> CaseRun:
        return CaseRun(
            self._request,
            rounds,
            self._host,
            self._context,
            devices,
            compare=compare,
            saving=self._saving,
            show=self._show,
        )

    def _simulate(self, sides: list[Side]) -> CaseResult:
        """Take each side through a short run on simulated GPUs, and judge nothing."""
        request = self._request
        sides = [replace(side, job=replace(side.job, scored=False, epochs=None)) for side in sides]
        with self._host.reserve(self._case, self._waiting) as devices:
            rounds = Rounds(
                sides,
                self._host,
                self._allocation,
                timeout=request.timeout,
                plan=_SIMULATED_PLAN,
                timed_steps=request.steps or _SIMULATED_PLAN.timed_steps,
                apart=request.whole_launches,
            )
            run = self._case_run(rounds, devices, None)
            for _ in range(self._policy.launches or 1):
                run.launch()
            traces = run.profile() if request.traces else []
        measured = run.measured
        peaks = {name: x for name, x in observed(measured[0]).items() if x.metric.kind == "peak"}
        broken = broken_limits(peaks, self._policy.limits)
        return CaseResult(
            id=self._key.id,
            outcome="failed" if broken else "passed",
            broken_limits=broken,
            peak_memory_bytes=measured[0].peak_memory_bytes,
            traces=traces,
            simulated=True,
            simulation=Simulation(candidate=measured[0], reference=next(iter(measured[1:]), None)),
        )

    def _waiting(self) -> None:
        self._deadline.check()
        self._show("waiting for devices")
