"""How long a launch warms up, how many steps it times, and how many make a turn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from pytest_hwbench.records.measurement import Launch
from pytest_hwbench.registry.devices import Device

PRECOMPILE_STEPS = 4
_MIN_WARMUP_STEPS = 5
_MIN_WARMUP_SECONDS = 0.1
_MAX_WARMUP_SECONDS = 30
_MAX_WARMUP_STEPS = 2000
_MIN_TIMED_STEPS = 20
_MAX_TIMED_STEPS = 2000
_MAX_TIMED_SECONDS = 60
# From Megatron-LM's recorded runs: see speed/README.md. Slow steps get fewer, to fit the time.
_GPU_WARMUP_STEPS = 10
_GPU_TIMED_STEPS, _GPU_TIMED_SECONDS = 40, 30
_VARYING_WARMUP_STEPS = 21
_LONGER_WARMUP_SECONDS = 15


@dataclass(frozen=True)
class Plan:
    """Which steps are timed. Launches that share a plan time the same batches."""

    warmup_steps: int
    timed_steps: int

    @classmethod
    def of(cls, launch: Launch) -> "Plan":
        timed = len(launch.step_seconds) + len(launch.skipped_seconds)
        return cls(len(launch.warmup_seconds), timed)


@dataclass(frozen=True)
class Pace:
    """How long a kind of device is warmed up and timed."""

    launch_seconds: float
    turn_seconds: float
    long_warmup: bool = False

    @classmethod
    def of(cls, device: Device) -> "Pace":
        # An accelerator's queue empties at each turn's end, so its turns are longer.
        return cls(3.0, 0.5, device.long_warmup) if device.is_accelerator else cls(0.8, 0.04)

    def least_warmup_steps(self, step_seconds: float, model_inputs: Sequence[int] = ()) -> int:
        """For a launch with no plan. It takes more steps to size inputs that vary."""
        wanted = _GPU_WARMUP_STEPS if self.long_warmup else 0
        if len(set(model_inputs)) > 1:
            wanted = _VARYING_WARMUP_STEPS
        return min(wanted, int(_LONGER_WARMUP_SECONDS / step_seconds))

    def timed_steps(self, step_seconds: float, plan: Plan | None) -> int:
        """A multiple of ten where time allows, so that a periodic stall counts at its true rate."""
        steps = 10 * math.ceil(self.launch_seconds / step_seconds / 10)
        if self.long_warmup:
            fitting = 10 * int(_GPU_TIMED_SECONDS / step_seconds / 10)
            steps = max(steps, min(_GPU_TIMED_STEPS, fitting))
        steps = min(max(steps, _MIN_TIMED_STEPS), _MAX_TIMED_STEPS)
        steps = min(steps, max(3, int(_MAX_TIMED_SECONDS / step_seconds)))
        # A plan made for much faster code would take too long.
        return plan.timed_steps if plan and plan.timed_steps <= 4 * steps else steps

    def sampled_steps(self, step_seconds: float) -> int:
        return max(3, math.ceil(self.launch_seconds / step_seconds))

    def turn_steps(self, step_seconds: float) -> int:
        return max(1, round(self.turn_seconds / step_seconds))


def profiled_steps(step_seconds: float) -> int:
    """Ten where time allows, so that a periodic stall is among them; more if they are brief."""
    return 30 if step_seconds < 0.01 else 10 if step_seconds < 2 else 3


def has_settled(seconds: Sequence[float], plan: Plan | None, batches_in_flight: int = 0) -> bool:
    """Whether the warm-up is over: the latest steps are no faster than those before them."""
    count = len(seconds)
    # A loader fills its queue during the slow first step, which hides its speed for a while.
    if count < max(_MIN_WARMUP_STEPS, 4 * batches_in_flight):
        return False
    brief = count < _MAX_WARMUP_STEPS and sum(seconds[1:]) < _MIN_WARMUP_SECONDS
    if count < plan.warmup_steps if plan else brief:
        return False
    window = max(2, (count - 1) // 3)
    tolerance = 0.25 if plan else 0.1  # Only a clear fall is worth leaving a plan for.
    return median(seconds[-window:]) >= (1 - tolerance) * median(seconds[-2 * window : -window])


def warmup_is_overdue(seconds: Sequence[float]) -> bool:
    """The first two steps are not counted, since both may compile."""
    return sum(seconds[2:]) > _MAX_WARMUP_SECONDS or len(seconds) >= _MAX_WARMUP_STEPS


def next_warmup_steps(taken: int, plan: Plan | None) -> int:
    if plan and taken < plan.warmup_steps:
        return min(taken, plan.warmup_steps - taken)
    return max(1, taken // 4)
