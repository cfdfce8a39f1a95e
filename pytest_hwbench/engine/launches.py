"""From what a launch's driver gathered to the launch's record."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, median, stdev

from pytest_hwbench.diagnosis.timeline import follows_clock
from pytest_hwbench.engine.runner import Runner, Step
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.processes.workers import WorkerError
from pytest_hwbench.records import methods
from pytest_hwbench.records.measurement import Launch, RecordedMetric, Work
from pytest_hwbench.records.profile import JobProfile, Profile, Stack
from pytest_hwbench.records.watch import SETTLING_STEPS, Stretches, Watch
from pytest_hwbench.worker.protocol import Ready, StackTime

_KEPT_LOSSES = 200
_KEPT_RECOMPILATIONS = 8
_MEMORY_MARKS = 100
_WAITING_SHARE = 0.2
"""Of its turns. A launch that waits outside less often than this gained little from pauses."""


@dataclass(frozen=True, kw_only=True)
class LaunchResult:
    """One side's part of a round."""

    launch: Launch
    work: Work
    threads: int
    ready: Ready
    recorded: dict[str, RecordedMetric]
    held_back: set[str]
    methods: dict[str, list[str]]
    can_share: bool
    """Whether its steps could be timed while the other side runs on the same core."""


@dataclass(frozen=True)
class SideProfile:
    """What came of profiling one side."""

    profile: Profile | None = None
    trace: str | None = None
    error: str | None = None


def result_of(
    runner: Runner,
    timed: slice,
    *,
    probes: dict[str, float],
    apart: bool,
    turn_steps: int | None = None,
    watch: Watch | None = None,
    hosts: Sequence[str] = (),
) -> LaunchResult:
    """`timed` has the places of the steps that throughput covers."""
    job, turn = runner.side.job, runner.last_turns[0]
    warmup, after = runner.steps[: timed.start], runner.steps[timed]
    steps = [step for step in after if not step.skipped]
    name, samples = runner.side.worker_name, sum(step.samples for step in steps)
    if not steps:
        raise HwbenchError(
            f"{name}'s gradient scaler skipped all {len(after)} timed steps: "
            "the gradients overflow in fp16"
        )
    if samples <= 0:
        raise HwbenchError(f"{name}'s batches hold no samples")
    tokens, flops = [step.tokens for step in steps], [step.flops for step in steps]
    waits = [step.input_seconds for step in steps if step.input_seconds is not None]
    losses = [rounded(step.loss, 7) for step in runner.steps if step.loss is not None]
    shares = [*zip(*runner.host_shares, strict=True)]
    fallbacks = set[str]().union(*runner.fallbacks[1:])
    bytes_per_call = runner.work.declared_bytes
    launch = Launch(
        seconds_to_first_step=rounded(runner.start_up_seconds),
        warmup_seconds=[rounded(step.seconds) for step in warmup],
        settled=runner.settled,
        step_seconds=[rounded(step.seconds) for step in steps],
        skipped_seconds=[rounded(step.seconds) for step in after if step.skipped],
        compilations=runner.timed_compilations,
        recompilations=runner.recompilations[:_KEPT_RECOMPILATIONS],
        samples=samples,
        tokens=None if None in tokens else sum(filter(None, tokens)),
        deviations=_deviations(steps),
        model_inputs=turn.model_inputs[0],
        model_input_shape=turn.model_inputs[1],
        flops=None if None in flops else sum(filter(None, flops)),
        bytes=bytes_per_call and bytes_per_call * samples,
        first_token_seconds=[rounded(step[0]) for step in runner.token_seconds],
        token_seconds=[rounded(x) for step in runner.token_seconds for x in step[1:]],
        recorded=runner.recorded.values(),
        turn_steps=turn_steps,
        peak_memory_bytes=runner.peak_memory_bytes,
        losses=losses[:_KEPT_LOSSES],
        last_loss=losses[-1] if losses else None,
        input_seconds=rounded(sum(waits)) if waits else None,
        fallbacks=sorted(fallbacks),
        varying_fallbacks=sorted(fallbacks - fallbacks.intersection(*runner.fallbacks)),
        telemetry=runner.telemetry,
        host_share=round(fmean(*shares), 3) if shares else None,
        computing_share=_computing_share(runner),
        probes={name: rounded(seconds) for name, seconds in probes.items()},
        probed_apart=apart,
        watch=watch,
        stretches=_stretches(runner) if job.whole else None,
        stacks=_stacks(runner, hosts) if runner.samples else None,
    )
    on_one_core = job.case.traits.computes_in_caller and job.case.world_size == turn.threads == 1
    return LaunchResult(
        launch=launch,
        work=runner.work,
        threads=turn.threads,
        ready=runner.ready,
        recorded=runner.recorded.metrics,
        held_back=runner.held_back,
        methods=methods_of(runner),
        can_share=on_one_core and runner.lone_thread and not (apart or job.whole),
    )


def methods_of(runner: Runner) -> dict[str, list[str]]:
    job, facts = runner.side.job, runner.ready.facts
    return methods.in_use(
        is_command=job.command is not None,
        is_whole=job.whole,
        is_counted=job.counted,
        on_host=not (job.case.traits.is_accelerator or job.counted),
        has_other_processes=runner.other_processes_bytes > 0,
        waits_outside=fmean(runner.waited_outside or [0]) > _WAITING_SHARE,
        steps_in_several_calls=facts.steps_in_several_calls,
        has_own_loss_scaler=facts.has_own_loss_scaler,
    )


def watch_of(runner: Runner, timed_steps: int | None, *, was_paused: bool) -> Watch:
    later, turns, error = runner.steps[1:], runner.last_turns, runner.error
    seconds = [rounded(step.seconds) for step in later]
    tokens = [step.tokens for step in later]
    # A model that is called without gradients in most steps is not being evaluated.
    evaluations = turns[0].evaluations if turns[0].evaluations <= len(later) / 2 else 0
    ending = None if error else runner.progress.ending_seconds
    return Watch(
        start_up_seconds=rounded(runner.start_up_seconds),
        first_steps=runner.ready.set_up_steps + 1,
        step_seconds=seconds,
        step_samples=[step.samples for step in later],
        step_tokens=[] if None in tokens else [count or 0 for count in tokens],
        skipped_steps=[index for index, step in enumerate(later) if step.skipped],
        timed_steps=timed_steps,
        ending_seconds=ending and rounded(ending),
        has_exited=runner.progress.is_over and not error,
        memory=_thinned(runner.memory),
        evaluations=evaluations,
        checkpoints=max(turn.checkpoints for turn in turns),
        follows_clock=was_paused and follows_clock(seconds, runner.wall_ends[1:]),
        error=error.summary if isinstance(error, WorkerError) else str(error or "") or None,
        stalled_seconds=error.stalled_seconds if isinstance(error, WorkerError) else None,
    )


def stored_stacks(sampled: Sequence[StackTime]) -> list[Stack]:
    return [Stack(**asdict(stack)) for stack in sampled]


def host_of(rank: int, world_size: int, hosts: Sequence[str]) -> str:
    return hosts[rank * len(hosts) // world_size]


def rounded(value: float, digits: int = 5) -> float:
    return float(f"{value:.{digits}g}")


def _stacks(runner: Runner, hosts: Sequence[str]) -> JobProfile:
    """Those of the rank that waited least for the others, which is the one to look at."""
    parts = runner.samples
    waits = [0.0] * len(parts["start_up"].ranks)
    for samples in parts.values():
        for rank, each in enumerate(samples.ranks):
            inside = [x for x in each.stacks if x.within in ("backward", "collective")]
            waits[rank] += sum(stack.seconds for stack in inside)
    rank = waits.index(min(waits))
    stacks_by_part = {
        part: stored_stacks([*samples.ranks[rank].stacks, *samples.others])
        for part, samples in parts.items()
    }
    return JobProfile(
        start_up=stacks_by_part["start_up"],
        steps=stacks_by_part.get("steps", []),
        ending=stacks_by_part.get("ending", []),
        libraries={part: samples.ranks[rank].libraries for part, samples in parts.items()},
        phases=parts["steps"].ranks[rank].phases if "steps" in parts else {},
        step_count=len(runner.steps) - 1,
        rank=rank,
        host=host_of(rank, len(waits), hosts),
        others_wait_seconds=rounded(median(sorted(waits)[1:] or waits) - waits[rank]),
    )


def _computing_share(runner: Runner) -> float | None:
    if runner.side.job.case.traits.is_accelerator or not runner.timed_seconds:
        return None
    return round(min(1.0, runner.computed_seconds / runner.timed_seconds), 2)


def _stretches(runner: Runner) -> Stretches:
    return Stretches(**{part: rounded(math.hypot(*x), 3) for part, x in runner.stretches.items()})


def _deviations(steps: Sequence[Step]) -> dict[str, float]:
    sizes = {
        "samples": [step.samples for step in steps],
        "tokens": [step.tokens for step in steps if step.tokens is not None],
    }
    return {name: round(stdev(each), 3) for name, each in sizes.items() if len(each) > 1}


def _thinned(marks: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The first mark that counts toward growth, and the highest of each run of later ones."""
    settled = [mark for mark in marks if mark[0] >= SETTLING_STEPS]
    run = math.ceil(len(settled) / _MEMORY_MARKS) or 1
    runs = (settled[start : start + run] for start in range(1, len(settled), run))
    return settled[:1] + [max(each, key=lambda mark: mark[1]) for each in runs]
