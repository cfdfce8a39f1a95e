"""Whether two sides do the same work in a step, so that their speeds compare."""

import math
import shlex
from collections.abc import Container, Iterator
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit

from pytest_hwbench.records.judgement import Method
from pytest_hwbench.records.measurement import Launch, Measurement, Observation, Work
from pytest_hwbench.verdict.interval import FALSE_ALARM_RATE

# Neighbouring batches can be alike, as in a sampler that groups by length. So where sizes vary,
# no test is trusted with a difference under this.
_LEAST_VARYING_CHANGE = 0.1


@dataclass(frozen=True)
class Size:
    """One measure of a step's size, over several steps."""

    mean: float
    deviation: float | None
    """None if it was not recorded."""
    steps: int


def work_sizes(work: Work) -> dict[str, object]:
    """What must be equal for speeds to compare. Renaming a batch's tensors changes no work."""
    known = {name: getattr(work, name) for name in Work.model_fields}
    return known | {"input_shapes": sorted(work.input_shapes.values())}


def recounted(reference: Measurement, candidate: Measurement) -> Measurement:
    """A reference whose samples were only declared, with those now counted at the model."""
    if not (reference.samples_declared and candidate.samples_from_model):
        return reference
    per_step = candidate.launches[0].samples / len(candidate.launches[0].step_seconds)
    work = reference.work.model_copy(update={"samples_per_step": candidate.work.samples_per_step})
    launches = [
        x.model_copy(update={"samples": round(per_step * len(x.step_seconds)), "deviations": {}})
        for x in reference.launches
    ]
    return reference.model_copy(update={"work": work, "launches": launches})


def declared_changes(
    reference: Observation, candidate: Observation, excused: Container[str] = ()
) -> list[str]:
    """Describe how the model's size or the first batch's differs."""

    def show(side: Observation, name: str) -> str:
        value = getattr(side.work, name)
        return f"{value:,.15g}" if isinstance(value, int | float) else str(value)

    old, new = work_sizes(reference.work), work_sizes(candidate.work)
    if not (reference.work.input_shapes and candidate.work.input_shapes):
        del old["input_shapes"]  # Nothing was seen inside one side's batch.
    return [
        f"{name.replace('_', ' ')} {show(reference, name)} -> {show(candidate, name)}"
        for name in old
        if old[name] != new[name] and name not in excused
    ]


def argument_changes(reference: Observation, candidate: Observation, method: Method) -> list[str]:
    """Describe how a script's arguments differ from those that its baseline was saved with."""
    # In a paired run each side's own test gives them, so they are a part of the change under test.
    if method != "stored":
        return []
    before, now = reference.script_arguments, candidate.script_arguments
    if before is None or now is None or before == now:
        return []

    def show(words: list[str]) -> str:
        return f"`{shlex.join(words)}`" if words else "no arguments"

    return [f"the baseline's script ran with {show(before)}, and this one with {show(now)}"]


def work_changes(reference: Measurement, candidate: Measurement) -> list[str]:
    """Describe each way in which the work surely differs."""
    if reference.task != candidate.task:
        return [f"task {reference.task} -> {candidate.task}"]
    first, excused = (reference.launches[0], candidate.launches[0]), set()
    if all(map(_inputs_vary, first)):  # The first batch is then only one draw.
        excused.add("input_shapes")
        if all(launch.deviations.get("samples") for launch in first):
            excused.add("samples_per_step")
    declared = declared_changes(reference, candidate, excused)
    seen = [_describe(name, *pair) for name, pair in _sizes(*first).items() if surely_differ(*pair)]
    return declared or list(_reshaped(*first)) or seen


def doubts(
    reference: Measurement, candidate: Measurement, threshold: float, *, faster: bool
) -> list[str]:
    """Describe what may be a change of work, and is not shown to be one."""
    sizes = _sizes(reference.launches[0], candidate.launches[0])
    declared = reference.samples_declared or candidate.samples_declared
    if faster and declared and "input elements" not in sizes:
        return ["it is faster, but the work was not seen on both sides, so it may just do less"]
    if "tokens" in sizes:  # They are counted in the timed steps themselves.
        sizes.pop("input elements", None)
    return [
        f"{_describe(name, old, new)}, which may be chance or a change of work"
        for name, (old, new) in sizes.items()
        if abs(new.mean - old.mean) > threshold * old.mean
    ]


def surely_differ(old: Size, new: Size) -> bool:
    """Whether the means differ by more than another order of the same batches explains."""
    gap = abs(new.mean - old.mean)
    known = [side.deviation for side in (old, new) if side.deviation is not None]
    if len(known) < 2 and (not known or old.steps != new.steps):
        return False
    if known == [0, 0]:
        return gap > 0
    error = math.sqrt(known[0] ** 2 / old.steps + known[-1] ** 2 / new.steps)
    chance = -stdtrit(old.steps + new.steps - 2, FALSE_ALARM_RATE / 2) * error
    return bool(gap > max(chance, _LEAST_VARYING_CHANGE * old.mean))


def _sizes(old: Launch, new: Launch) -> dict[str, tuple[Size, Size]]:
    """The measures that both launches have."""
    watched = min(len(old.model_inputs), len(new.model_inputs))

    def of(launch: Launch) -> Iterator[tuple[str, Size]]:
        steps, inputs = len(launch.step_seconds), launch.model_inputs[:watched]
        for name, total in (("samples", launch.samples), ("tokens", launch.tokens)):
            if total:
                yield name, Size(total / steps, launch.deviations.get(name), steps)
        if len(inputs) > 1:
            yield "input elements", Size(fmean(inputs), stdev(inputs), len(inputs))

    before = dict(of(old))
    return {name: (before[name], size) for name, size in of(new) if name in before}


def _describe(name: str, old: Size, new: Size) -> str:
    return f"{name} per step {round(old.mean, 1):,.10g} -> {round(new.mean, 1):,.10g}"


def _inputs_vary(launch: Launch) -> bool:
    """Whether the model's inputs have more sizes than an epoch's short last batch explains."""
    return len(set(launch.model_inputs)) > (2 if launch.deviations.get("samples") else 1)


def _reshaped(old: Launch, new: Launch) -> Iterator[str]:
    """Flattening or transposing an input changes no work. Trading its length for rows does."""
    if any(len(x.model_inputs) < 2 or len(set(x.model_inputs)) > 1 for x in (old, new)):
        return
    before, now = old.model_input_shape, new.model_input_shape
    if len(before) == len(now) and sorted(before) != sorted(now):
        yield f"the model's input {before} -> {now}"
