"""One case from its lease to its verdict."""

from collections.abc import Callable
from dataclasses import replace

from pytest_hwbench.engine.counting import Counting
from pytest_hwbench.engine.hosts import Hosts
from pytest_hwbench.engine.measurements import RunContext
from pytest_hwbench.engine.pacing import Plan
from pytest_hwbench.engine.request import (
    Against,
    Deadline,
    NotRun,
    OtherSide,
    Request,
    StoredBaseline,
    TooLarge,
)
from pytest_hwbench.engine.runner import Diverged
from pytest_hwbench.engine.series import Lease, MoreRanks, Series
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.planning.models import least_bytes_per_device
from pytest_hwbench.records.measurement import Key
from pytest_hwbench.records.metrics import observed
from pytest_hwbench.records.results import CaseResult, Simulation
from pytest_hwbench.verdict.metrics import broken_limits
from pytest_hwbench.verdict.next_round import Evidence, LaunchSpec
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
        too_large = isinstance(reason, TooLarge)
        return CaseResult(id=request.id, outcome="not-run", error=str(reason), too_large=too_large)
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
        job = request.side.job
        host = hosts.host_for(job.case)
        context = RunContext.of(request, host)
        self._against = None if job.epochs or context.allocation.oversubscribed else against
        self._on_round = on_round
        if context.allocation.simulated:
            steps = request.steps or _SIMULATED_PLAN.timed_steps
            request = replace(request, watch_seconds=0, steps=steps)
        self._request = request
        self._lease = Lease(
            request=request,
            host=host,
            context=context,
            leased=job.case,
            devices=[],
            deadline=deadline,
            show=show,
            probe_errors=hosts.probe_errors[context.key.hardware.device],
        )

    @property
    def key(self) -> Key:
        return self._lease.context.key

    def run(self) -> CaseResult:
        side = self._request.side
        self._check_fit()
        self._lease.show("starting")
        if not isinstance(self._against, OtherSide):
            return self._measure([side])
        self._lease.host.preload([side], wait=False)  # It imports while the other side is found.
        with self._against.open() as other:
            return self._measure([side, other] if other else [side])

    def _check_fit(self) -> None:
        case, allocation = self._request.side.job.case, self._lease.context.allocation
        room = allocation.memory_bytes
        # A card reports a little less than its nominal size.
        if self._request.memory_gib and room < _NOMINAL_SHARE * self._request.memory_gib * 2**30:
            raise TooLarge(
                f"it can't fit: its marker asks for a device of {self._request.memory_gib} GiB, "
                f"and {allocation.device} has {room / 2**30:,.1f} GiB"
            )
        if case.shape is None:
            return
        needed = least_bytes_per_device(
            case.shape, case.layout, case.world_size, case.batch_size, case.precision
        )
        if needed > room:
            raise TooLarge(
                f"it can't fit: a rank needs at least {needed / 2**30:,.1f} GiB, and has "
                f"{room / 2**30:,.1f} GiB on {allocation.device} (see `hwbench plan`)"
            )

    def _measure(self, sides: list[Side]) -> CaseResult:
        lease, case = self._lease, self._request.side.job.case
        commands = [side.job.command for side in sides]
        if any(each and each.any_world and not each.bare for each in commands):
            most_ranks = lease.context.allocation.most_ranks * case.nodes
            lease.leased = replace(case, world_size=most_ranks)
        if lease.context.allocation.simulated:
            sides = [replace(x, job=replace(x.job, scored=False, epochs=None)) for x in sides]
        while True:
            try:
                with lease.host.reserve(lease.leased, self._waiting) as lease.devices:
                    lease.deadline.check()
                    return self._on_devices(sides)
            except MoreRanks:
                lease.leased = lease.context.case

    def _on_devices(self, sides: list[Side]) -> CaseResult:
        simulated = self._lease.context.allocation.simulated
        series = Series(self._lease, sides, None if simulated else self._against)
        if self._request.precompile:
            series.rounds.precompile()
            raise NotRun("it was only compiled, to fill the cache")
        return self._simulate(series, sides) if simulated else series.run(self._on_round)

    def _simulate(self, series: Series, sides: list[Side]) -> CaseResult:
        """Take each side through a short run on simulated GPUs, and judge nothing."""
        lease, request, rounds = self._lease, self._request, series.rounds
        rounds.plan = _SIMULATED_PLAN
        specs = [LaunchSpec()] * (request.policy.launches or 1)
        if request.traces and request.diagnose:
            rounds.traces = series.trace_prefix(Evidence())
            specs.append(LaunchSpec(timed=False, profile=True))
        done = [rounds.run(spec) for spec in specs]
        measured = lease.context.measurements(sides, lease.devices, done, done[0])
        peaks = {name: x for name, x in observed(measured[0]).items() if x.metric.kind == "peak"}
        broken = broken_limits(peaks, request.policy.limits)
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
        self._lease.deadline.check()
        self._lease.show("waiting for devices")
