"""Where one job's time went, with nothing to compare it with."""

from dataclasses import dataclass

from pytest_hwbench.diagnosis.lines import grouped
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.metrics import observed
from pytest_hwbench.records.profile import JobProfile, Line
from pytest_hwbench.records.watch import Watch
from pytest_hwbench.registry.metrics import JOB_SECONDS

INPUT = "input wait"
_OF_A_STEP = ("input", "forward", "backward", "optimizer", "communication")
_ORDER = ("start-up", *_OF_A_STEP, "evaluation", "checkpoints", "other", "exit")
_SHOWN_LINES = 3
_LEAST_LINE_SHARE = 0.03


@dataclass(frozen=True)
class Breakdown:
    """The parts add up to the job's time."""

    seconds: float
    parts: dict[str, float]
    lines: list[tuple[Line, float]]
    """The costliest after the start-up, with the time of what each called in libraries."""

    @classmethod
    def of(cls, measurement: Measurement) -> "Breakdown | None":
        launch = measurement.launches[0]
        watch, stacks = launch.watch, launch.stacks
        if not (watch and stacks and stacks.phases):
            return None
        seconds = observed(measurement)[JOB_SECONDS].value
        parts = _parts(watch, stacks)
        if measurement.profile and not measurement.key.hardware.is_cpu:
            # A host's stack shows only where it waits for its device, which is at some sync.
            profiled = measurement.profile.phases
            in_steps = sum(parts.pop(name, 0) for name in (*_OF_A_STEP, "other"))
            parts |= {name: in_steps * x / sum(profiled.values()) for name, x in profiled.items()}
        scale = seconds / sum(parts.values())
        named = {INPUT if x == "input" else x: parts[x] * scale for x in _ORDER if parts.get(x)}
        return cls(seconds, named, _lines(stacks, _LEAST_LINE_SHARE * seconds))


def _parts(watch: Watch, stacks: JobProfile) -> dict[str, float]:
    later = watch.seconds - watch.start_up_seconds
    sampled: dict[str, float] = {str(name): seconds for name, seconds in stacks.phases.items()}
    # A job that never evaluates may still run a teacher, or update its weights, without gradients.
    moves = {"evaluation": "forward", "no_grad": "other"}
    for old, new in ({"no_grad": "evaluation"} if watch.evaluations else moves).items():
        sampled[new] = sampled.get(new, 0) + sampled.pop(old, 0)
    # Nothing can be sampled while Python shuts down, or in a later program that is not Python.
    exit_ = min(max(0.0, later - sum(sampled.values())), watch.compared_ending_seconds)
    scale = (later - exit_) / (sum(sampled.values()) or 1)
    parts = {name: seconds * scale for name, seconds in sampled.items()}
    return {"start-up": watch.start_up_seconds, **parts, "exit": exit_}


def _lines(stacks: JobProfile, least: float) -> list[tuple[Line, float]]:
    own = [x for x in [*stacks.steps, *stacks.ending] if x.frames and not x.background]
    by_line = grouped(own, lambda stack: stack.frames[-1])
    totals = [(each[0].frames[-1], sum(x.seconds for x in each)) for each in by_line.values()]
    return sorted((x for x in totals if x[1] >= least), key=lambda x: -x[1])[:_SHOWN_LINES]
