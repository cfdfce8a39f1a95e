"""Profiling the sides in launches of their own, which are never timed."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from statistics import median

from pytest_hwbench.engine import pacing
from pytest_hwbench.engine.rounds import Rounds
from pytest_hwbench.engine.runner import ScriptEnded, rounded
from pytest_hwbench.engine.watching import WatchedLaunch
from pytest_hwbench.records.profile import Counts, JobProfile, Profile, Rank, Site, Stack
from pytest_hwbench.registry.metrics import HOST_SYNCS, KERNEL_LAUNCHES
from pytest_hwbench.worker.protocol import Order, RankCounts, StackTime
from pytest_hwbench.workspace.side import Side

COUNTED_STEPS = 10
_SKIPPED_STEPS_A_TURN = 50


def profile_steps(
    rounds: Rounds,
    side: Side,
    hosts: Sequence[str],
    trace: str | None,
    *,
    first_step: int | None,
) -> Profile:
    """Profile operators, then tie them to lines, then sample stacks, in a turn each.

    `first_step` is a place among a watched job's steps. Without it, this follows the warm-up.
    """
    # A script gets further here than in a timed launch, and may come to its end.
    watched = side.job.script_arguments is not None
    job = replace(side.job, epochs=None, sampled=True, watched=watched)
    with ExitStack() as stack:
        runner = rounds.warmed_up(replace(side, job=job), stack)
        while (ahead := (first_step or 0) - len(runner.steps)) > 0:
            runner.run(min(ahead, _SKIPPED_STEPS_A_TURN))
        steps = pacing.profiled_steps(runner.step_seconds)
        turns = runner.ask(Order(steps=steps, profile=True, trace=trace))
        found = [turn.profile for turn in turns if turn.profile]
        ranks = [
            Rank(
                host=_host_of(rank, len(found), hosts),
                own_seconds=rounded(sum(each.phases.values()) - each.phases["communication"]),
            )
            for rank, each in enumerate(found)
        ]
        rank = max(range(len(ranks)), key=lambda rank: ranks[rank].own_seconds)
        fields = asdict(found[rank])
        launches = fields.pop("kernel_launches")
        with suppress(ScriptEnded):  # A short script may end here, and what was found stands.
            # A script's turn ends inside the optimizer's profiler range. If that range closed
            # under the next profiler, torch would write to the last one's freed memory.
            runner.ask(Order(steps=1))
            traced = runner.ask(Order(steps=steps, profile=True, origins=True))[rank].profile
            fields["lines"] = list(map(asdict, traced.lines)) if traced else []
            report, pace = Order(steps=0, report=True), pacing.Pace.of(job.case.traits)
            runner.ask(report)
            with suppress(ScriptEnded):
                runner.ask(Order(steps=pace.sampled_steps(runner.step_seconds), sample=True))
            fields["stacks"] = _stacks(runner.ask(report)[rank].stacks)
            if launches is not None:  # Last, since the counter stays in the worker.
                counts = runner.ask(Order(steps=min(steps, COUNTED_STEPS), count=True))[rank].counts
                exact = {KERNEL_LAUNCHES: launches, HOST_SYNCS: fields["host_syncs"]}
                fields["counts"] = counts and stored_counts(counts, exact)
    return Profile(**fields, ranks=ranks, first_step=first_step)


def job_profile(launch: WatchedLaunch, hosts: Sequence[str]) -> JobProfile:
    """From a launch that was sampled."""
    stacks = launch.stacks or [[] for _ in launch.start_up_stacks]
    waits = [
        sum(x.seconds for x in [*early, *late] if x.within in ("backward", "collective"))
        for early, late in zip(launch.start_up_stacks, stacks, strict=True)
    ]
    rank = waits.index(min(waits))
    return JobProfile(
        start_up=_stacks(launch.start_up_stacks[rank]),
        steps=_stacks(stacks[rank]),
        rank=rank,
        host=_host_of(rank, len(waits), hosts),
        others_wait_seconds=rounded(median(sorted(waits)[1:] or waits) - waits[rank]),
    )


def stored_counts(counts: RankCounts, totals: Mapping[str, float] = {}) -> Counts:
    """`totals` take the place of those that the worker counted."""
    sites = [Site(**asdict(site)) for site in counts.sites]
    return Counts(totals={**counts.totals, **totals}, sites=sites)


def _host_of(rank: int, world_size: int, hosts: Sequence[str]) -> str:
    return hosts[rank * len(hosts) // world_size]


def _stacks(sampled: list[StackTime]) -> list[Stack]:
    return [Stack(**asdict(stack)) for stack in sampled]
