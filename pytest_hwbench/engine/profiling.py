"""Profiling a launch, in steps that are never timed."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict

from pytest_hwbench.engine import pacing
from pytest_hwbench.engine.launches import host_of, rounded, stored_stacks
from pytest_hwbench.engine.runner import Runner, ScriptEnded
from pytest_hwbench.records.profile import Counts, Kernel, Profile, Rank, Site
from pytest_hwbench.registry.metrics import HOST_SYNCS, KERNEL_LAUNCHES
from pytest_hwbench.worker.protocol import Order, RankCounts

COUNTED_STEPS = 10
_SKIPPED_STEPS_A_TURN = 50


def profile_steps(
    runner: Runner, hosts: Sequence[str], trace: str | None, first_step: int | None
) -> Profile:
    """Profile operators, then tie them to lines, then sample stacks, in a turn each.

    `first_step` is a place among a whole job's steps. Without it, this goes on from the last.
    """
    job = runner.side.job
    while (ahead := (first_step or 0) - len(runner.steps)) > 0:
        runner.run(min(ahead, _SKIPPED_STEPS_A_TURN))
    steps = pacing.profiled_steps(runner.step_seconds)
    turns = runner.ask(Order(steps=steps, profile=True, trace=trace))
    found = [turn.profile for turn in turns if turn.profile]
    ranks = [
        Rank(
            host=host_of(rank, len(found), hosts),
            own_seconds=rounded(sum(each.phases.values()) - each.phases["communication"]),
        )
        for rank, each in enumerate(found)
    ]
    slowest = max(range(len(ranks)), key=lambda rank: ranks[rank].own_seconds)
    fields = asdict(found[slowest])
    launches = fields.pop("kernel_launches")
    fields["set_up"] = stored_stacks(runner.ready.allocations)
    with suppress(ScriptEnded):  # A short script may end here, and what was found stands.
        # A script's turn ends inside the optimizer's profiler range. If that range closed under the
        # next profiler, torch would write to the last one's freed memory.
        runner.ask(Order(steps=1))
        traced = runner.ask(Order(steps=steps, profile=True, origins=True))[slowest].profile
        fields["lines"] = list(map(asdict, traced.lines)) if traced else []
        if job.sampled and not job.whole:
            set_up = runner.take_samples().ranks[slowest].stacks
            if not job.case.traits.is_accelerator:
                fields["set_up"] = stored_stacks([x for x in set_up if x.grown_bytes >= 2**20])
            count = pacing.Pace.of(job.case.traits).sampled_steps(runner.step_seconds)
            runner.ask(Order(steps=count, sample=True))
            samples = runner.take_samples()
            fields["stacks"] = stored_stacks([*samples.ranks[slowest].stacks, *samples.others])
            fields["libraries"] = samples.ranks[slowest].libraries
        if launches is not None:  # Last, since the counter stays in the worker.
            counts = runner.ask(Order(steps=min(steps, COUNTED_STEPS), count=True))[slowest].counts
            exact = {KERNEL_LAUNCHES: launches, HOST_SYNCS: fields["host_syncs"]}
            fields["counts"] = counts and stored_counts(counts, exact)
    return Profile(**fields, ranks=ranks, first_step=first_step)


def stored_counts(counts: RankCounts, totals: Mapping[str, float] = {}) -> Counts:
    """`totals` take the place of those that the worker counted."""
    return Counts(
        totals={**counts.totals, **totals},
        sites=[Site(**asdict(site)) for site in counts.sites],
        kernels=[Kernel(**asdict(kernel)) for kernel in counts.kernels],
        not_counted=counts.not_counted,
    )
