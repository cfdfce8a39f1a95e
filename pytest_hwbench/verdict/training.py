"""Whether it is still the same training: the same learning, on the device."""

import itertools
import math
from dataclasses import dataclass, field
from statistics import fmean, median

from pytest_hwbench.precisions import NUMBER_FORMATS
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.metrics import Observed

_LOSS_WINDOWS = 4
_LOSS_DEVIATIONS = 5
_QUALITY_TOLERANCE = 0.05
_QUALITY_DEVIATIONS = 3
_SKIPS_THAT_WARN = 0.25


@dataclass(frozen=True)
class Review:
    """What a comparison found beside speed."""

    faults: list[str] = field(default_factory=list)
    """These fail the case."""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unconfirmed: list[str] = field(default_factory=list)
    """What would decide the case, if a further launch showed the same."""

    def __add__(self, other: "Review") -> "Review":
        return Review(
            self.faults + other.faults,
            self.warnings + other.warnings,
            self.notes + other.notes,
            self.unconfirmed + other.unconfirmed,
        )

    def as_suspicion(self, subject: str) -> "Review":
        """The same findings, from too few launches to fail a case."""
        unconfirmed = [*self.unconfirmed, *([subject] if self.faults else [])]
        return Review([], self.faults + self.warnings, self.notes, unconfirmed)


def review(reference: Measurement, candidate: Measurement, *, same_losses: bool = True) -> Review:
    """`same_losses` is whether both sides' losses were recorded in the same way."""
    if not same_losses:
        return _skipping(reference, candidate)
    found = Review(list(filter(None, [lost_losses(reference, candidate)])))
    found += _skipping(reference, candidate)
    if operators := sorted(candidate.fallbacks - reference.fallbacks):
        found += Review(warnings=[f"operators newly fall back to the CPU: {', '.join(operators)}"])
    return _learning(reference, candidate) + found


def _learning(reference: Measurement, candidate: Measurement) -> Review:
    if reference.recipe != candidate.recipe:
        recipes = " -> ".join(side.recipe or "none" for side in (reference, candidate))
        note = f"losses and quality were not compared, since the recipe changed ({recipes})"
        return Review(notes=[note])
    departure = loss_departure(reference, candidate)
    lost = [name for name in reference.metrics if name not in candidate.metrics]
    warnings = [f"the evaluation no longer reports {name}" for name in lost]
    return Review([departure] if departure else [], warnings)


def quality_change(before: Observed, now: Observed, candidate: Measurement) -> Review:
    """Judge one figure of an evaluation, which is allowed its rounding and its sampling error."""
    name, old, new, samples = now.metric.name, before.value, now.value, candidate.epoch_samples
    tolerance = _loss_tolerance(candidate)
    direction = {"higher": 1, "lower": -1, None: 0}[now.metric.better]
    worse_by = direction * (old - new) if direction else abs(old - new)
    rounding, sampling = tolerance * abs(old), 0.0
    if samples and direction > 0 and 0 <= min(old, new) <= max(old, new) <= 1:
        rounding += 1 / samples
        share = (old + new) / 2
        sampling = _QUALITY_DEVIATIONS * math.sqrt(share * (1 - share) / samples)
    if worse_by <= rounding:
        return Review()
    text = (
        f"the evaluation {'got worse' if direction else 'changed'}: {name} {old:.4g} -> {new:.4g}"
    )
    if direction and worse_by > rounding + sampling + _QUALITY_TOLERANCE * abs(old):
        return Review([text])
    return Review(warnings=[text])


def lost_losses(reference: Measurement, candidate: Measurement) -> str | None:
    """Describe a candidate that shows a loss in under half as many of its steps."""

    def taken(side: Measurement) -> int:
        return min(len(x.warmup_seconds) + len(x.step_seconds) for x in side.launches)

    old, new = (min(len(x.losses) for x in side.launches) for side in (reference, candidate))
    if 2 * new >= min(old, old * taken(candidate) / taken(reference)):
        return None
    return f"the loss is no longer reported ({old} steps -> {new}), so training can't be checked"


def _skipping(reference: Measurement, candidate: Measurement) -> Review:
    def share(side: Measurement) -> float:
        counts = [(len(x.skipped_seconds), len(x.step_seconds)) for x in side.launches]
        return median(skipped / (skipped + kept) for skipped, kept in counts)

    old, new = share(reference), share(candidate)
    text = f"the gradient scaler skips {new:.0%} of the steps (before: {old:.0%})"
    if new > max(0.5, 2 * old):
        return Review([f"training went wrong: {text}"])
    return Review(warnings=[text] if new > _SKIPS_THAT_WARN else [])


def _loss_tolerance(candidate: Measurement) -> float:
    """A script may compute in fewer bits than its case's label says."""
    names = {candidate.settings.precision, candidate.precision_seen}
    return max(each.loss_tolerance for name, each in NUMBER_FORMATS.items() if name in names)


def loss_departure(reference: Measurement, candidate: Measurement) -> str | None:
    """Describe where the loss leaves the reference's curve by more than noise explains.

    Window means are compared. The allowance is the precision's rounding, plus what another order
    of batches or dropout masks would do (the curve's roughness), plus the spread between launches.
    """
    steps = min(len(x.losses) for x in [*reference.launches, *candidate.launches])
    if not steps:
        return None
    curves = [launch.losses[:steps] for launch in reference.launches]
    curve = [median(losses) for losses in zip(*curves, strict=True)]
    scale = max(map(abs, curve))
    edges = sorted({steps * index // _LOSS_WINDOWS for index in range(_LOSS_WINDOWS + 1)})
    for start, end in itertools.pairwise(edges):
        old_means = [fmean(losses[start:end]) for losses in curves]
        old = median(old_means)
        new = median(fmean(launch.losses[start:end]) for launch in candidate.launches)
        rounding = _loss_tolerance(candidate) * max(abs(old), scale / 2)
        order = _LOSS_DEVIATIONS * _roughness(curve) * math.sqrt(2 / (end - start))
        allowed = rounding + order + max(old_means) - min(old_means)
        if abs(new - old) > allowed:
            return (
                f"training went wrong: mean loss {old:.4g} -> {new:.4g} over steps "
                f"{start + 1} to {end}, where noise explains {allowed:.2g}"
            )
    return None


def _roughness(curve: list[float]) -> float:
    """The deviation of single losses around their trend, from second differences."""
    bends = [abs(a - 2 * b + c) for a, b, c in zip(curve, curve[1:], curve[2:], strict=False)]
    return median(bends) * 1.4826 / math.sqrt(6) if bends else 0.0
