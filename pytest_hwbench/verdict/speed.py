"""Whether training got slower."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from pytest_hwbench.records.judgement import Change, Judgement, Verdict
from pytest_hwbench.records.measurement import Environment, Launch, Measurement, typical
from pytest_hwbench.verdict.interval import Estimate, step_noise
from pytest_hwbench.verdict.sampling import is_sequential

# Launches forked from one server share its libraries' addresses, so two sides differ steadily.
SERVER_NOISE = 0.003
SHARED_SERVER_NOISE = 0.002
# What the probes fail to follow of a machine's drift: a constant, and a share of the drift.
DRIFT_NOISE = 0.012
PROBE_ERROR = 0.12
# How far a CPU's speed is taken to have moved since a baseline that has no probes.
_UNPROBED_DRIFT = 0.07
# The luck that a launch's steps share, and so can't show. It is assumed only of a few launches.
LAUNCH_NOISE = 0.03
SHARED_LAUNCH_NOISE = 0.006
PROBE_WEIGHTS = {"compute": 0.45, "memory": 0.3, "dispatch": 0.25, "all_reduce": 0.1}
_PROBED_LIBRARIES = ("torch", "python", "cuda", "cudnn", "torch_xla", "torch-neuronx", "neuronx-cc")


@dataclass(frozen=True)
class Timing:
    """What is compared: throughput, or another metric that moves with the machine's speed."""

    speed: Callable[[Launch], float] = lambda launch: math.log(launch.samples_per_second)
    """A launch's log speed."""
    noise: float = LAUNCH_NOISE
    tests: int = 1
    server_noise: float = SERVER_NOISE
    assumed_noise: Callable[[Launch], float | None] = lambda launch: None
    """Of a whole job's launch. With None, the launches' own spread is used."""

    def assumed_of(self, launches: Sequence[Launch]) -> float | None:
        each = [self.assumed_noise(launch) for launch in launches]
        return None if None in each else math.hypot(*filter(None, each)) / math.sqrt(len(each))


_THROUGHPUT = Timing()


def is_clearly_slower(change: Change, threshold: float) -> bool:
    return change.estimate <= -threshold and change.high < -threshold / 2


def as_time(change: Change) -> Change:
    """A change in speed, as the change in the time that the same work takes."""
    estimate, high, low = (1 / max(1 + x, 1e-9) - 1 for _, x in change)
    return Change(estimate=estimate, low=low, high=high)


def classify(estimate: Estimate, threshold: float) -> Verdict:
    change = estimate.change
    if is_clearly_slower(change, threshold) and estimate.is_surely_slower:
        return "regressed"
    if change.estimate >= threshold and change.low > threshold / 2:
        return "improved"
    return "unchanged" if change.low > -threshold else "inconclusive"


def judge_paired(
    reference: Measurement,
    candidate: Measurement,
    threshold: float,
    launches: int | None = None,
    timing: Timing = _THROUGHPUT,
) -> Judgement:
    """Compare launches that ran side by side, so that the machine's drift cancels.

    `launches` is their number, if that was fixed in advance.
    """
    pairs = list(zip(reference.launches, candidate.launches, strict=True))
    ratios = [timing.speed(new) - timing.speed(old) for old, new in pairs]
    if noise := timing.assumed_of([*reference.launches, *candidate.launches]):
        ratio = Estimate.assuming(ratios, math.sqrt(2) * noise).with_noise(0, tests=timing.tests)
        return Judgement(verdict=classify(ratio, threshold), change=ratio.change)
    steps = [list(map(operator.sub, _time_shares(new), _time_shares(old))) for old, new in pairs]
    # Launches that took turns share their probes. Between whole launches, the machine moves.
    moves = [machine_speed(new.probes) - machine_speed(old.probes) for old, new in pairs]
    prior = _prior_deviation(timing, steps, math.hypot(*moves) / math.sqrt(len(moves)))
    ratio = Estimate.of(ratios, prior).with_noise(
        timing.server_noise, sequential=is_sequential(len(pairs), launches), tests=timing.tests
    )
    return Judgement(verdict=classify(ratio, threshold), change=ratio.change)


def judge_stored(
    baseline: Measurement,
    candidate: Measurement,
    threshold: float,
    launches: int | None = None,
    timing: Timing = _THROUGHPUT,
) -> Judgement:
    """Compare with launches from another time, using the probes to tell code from machine."""
    old, new = baseline.launches, candidate.launches
    sequential = is_sequential(len(new), launches)
    # The baseline's share, since the machine's slowness moves the candidate's.
    share = candidate.host_share if baseline.host_share is None else baseline.host_share

    follows = _share_that_follows_probes(old, new, share)

    def speed(side: list[Launch], net_of: Sequence[str] = ()) -> Estimate:
        speeds = [timing.speed(x) - follows * machine_speed(x.probes, net_of, share) for x in side]
        if noise := timing.assumed_of(side):
            return Estimate.assuming(speeds, noise)
        machine = 0.0 if net_of else stdev(machine_speed(x.probes) for x in side)
        return Estimate.of(
            speeds, _prior_deviation(timing, [_time_shares(x) for x in side], machine)
        )

    raw = (speed(new) - speed(old)).with_noise(
        DRIFT_NOISE, sequential=sequential, tests=timing.tests
    )
    probes = [name for name in PROBE_WEIGHTS if name in old[0].probes and name in new[0].probes]
    if not probes:
        notes = []
        if old[0].stretches and candidate.key.hardware.is_cpu:  # It is from a paired run.
            raw = raw.with_noise(_UNPROBED_DRIFT, tests=timing.tests)
            notes = ["the baseline has no probes to show the machine's drift: use --save-baseline"]
        return Judgement(verdict=classify(raw, threshold), change=raw.change, notes=notes)

    code = speed(new, probes) - speed(old, probes)
    drift = raw.mean - code.mean
    adjusted = code.with_noise(
        math.hypot(DRIFT_NOISE, PROBE_ERROR * drift), sequential=sequential, tests=timing.tests
    )
    notes = []
    if differing := what_moves_probes(baseline, candidate):
        notes.append(f"the probes excuse nothing, since {' and '.join(differing)} changed")
        verdict = classify(raw, threshold)
        if verdict != "regressed" and adjusted.change.estimate <= -threshold:
            verdict = "inconclusive"  # A faster machine may be hiding slower code.
    else:
        verdict = with_probes(raw, adjusted, threshold)
    return Judgement(
        verdict=verdict,
        change=raw.change,
        adjusted_change=adjusted.change,
        probe_changes={name: _probe_change(old, new, name) for name in probes},
        probe_weights={name: round(x, 3) for name, x in probe_weights(probes, share).items()},
        notes=notes,
    )


def _share_that_follows_probes(
    old: Sequence[Launch], new: Sequence[Launch], host_share: float | None
) -> float:
    """A job that sleeps gains nothing from a faster machine, and must not be blamed for that."""
    before, now = (
        fmean(machine_speed(launch.probes, host_share=host_share) for launch in side)
        for side in (old, new)
    )
    shares = [x.computing_share for x in (*old, *new) if x.computing_share is not None]
    return max(shares) if shares and now > before else 1


def with_probes(raw: Estimate, adjusted: Estimate, threshold: float) -> Verdict:
    verdict = classify(adjusted, threshold)
    if verdict == "regressed":
        return verdict
    if verdict == "inconclusive":
        explained = adjusted.change.estimate > -threshold / 2
        slower = is_clearly_slower(raw.change, threshold)
        return "machine-slower" if slower and explained else verdict
    if raw.change.estimate <= -threshold:
        return "machine-slower"
    return "improved" if verdict == "improved" and raw.change.estimate >= threshold else "unchanged"


def probe_conditions(environment: Environment, probed_apart: bool) -> dict[str, object]:
    """What slows the probes along with the training, and is not the machine's doing."""
    return {
        "the driver": environment.driver,
        "the thread count": environment.threads,
        "the way that they ran": probed_apart,
        **{name: environment.stack.get(name) for name in _PROBED_LIBRARIES},
    }


def what_moves_probes(baseline: Measurement, candidate: Measurement) -> list[str]:
    old, new = (
        probe_conditions(side.environment, side.launches[-1].probed_apart)
        for side in (baseline, candidate)
    )
    changed = [name for name in old if old[name] != new[name]]
    before, now = baseline.environment.variables, candidate.environment.variables
    if before is not None and now is not None:  # The probes inherit these too.
        changed += sorted({name for name, _ in before.items() ^ now.items()})
    return changed


def _time_shares(launch: Launch) -> list[float]:
    total = launch.seconds
    return [seconds / total for seconds in launch.step_seconds]


def _prior_deviation(
    timing: Timing, time_shares: Sequence[Sequence[float]], machine_noise: float
) -> float:
    """The spread to expect between launches, from all but their own results."""
    return math.hypot(timing.noise, step_noise(time_shares), machine_noise)


def machine_speed(
    probes: Mapping[str, float],
    names: Iterable[str] = PROBE_WEIGHTS,
    host_share: float | None = None,
) -> float:
    """The weighted mean of the probes' log speeds, or 0 if there are none."""
    weights = probe_weights([name for name in names if name in probes], host_share)
    return -math.fsum(weight * math.log(probes[name]) for name, weight in weights.items())


def probe_weights(names: Sequence[str], host_share: float | None) -> dict[str, float]:
    """Weights that add up to 1. On a GPU, the dispatch probe stands for the host's part."""

    def spread(total: float, among: Sequence[str]) -> dict[str, float]:
        whole = sum(PROBE_WEIGHTS[name] for name in among)
        return {name: total * PROBE_WEIGHTS[name] / whole for name in among}

    on_device = [name for name in names if name != "dispatch"]
    if host_share is None or len(on_device) in (0, len(names)):
        return spread(1, names)
    return {"dispatch": host_share, **spread(1 - host_share, on_device)}


def _probe_change(old: list[Launch], new: list[Launch], name: str) -> float:
    before, after = (typical([launch.probes[name] for launch in side]) for side in (old, new))
    return before / after - 1
