"""The noise to assume of a whole job, since one or two launches can't show their own spread.

The figures come from recorded pairs of cold launches (speed/README.md). The scatter of the
steps inside a launch is no guide: all of them share the luck of their process.
"""

import math

from pytest_hwbench.records.measurement import Launch
from pytest_hwbench.records.watch import Stretches

_PROCESS_NOISE = 0.012
"""The luck that a launch keeps to its end, such as where its memory lies."""
_HOST_NOISE_IN_TURNS = 0.05
"""How far a host's speed differs between two short stretches that follow each other."""
_HOST_NOISE_APART = 0.1
"""The same between whole launches."""
_DEVICE_NOISE = 0.02
"""The same for an accelerator's."""


def of_throughput(launch: Launch, *, on_cpu: bool) -> float | None:
    """None for a short launch, of which there are always enough to show a spread."""
    if launch.stretches is None:
        return None
    taken = [*launch.warmup_seconds[1:], *launch.step_seconds]
    total = math.fsum(launch.watch.step_seconds if launch.watch else taken)
    # The timed steps have their share of the stretches.
    coarseness = min(1, launch.stretches.steps / math.sqrt(total * launch.seconds))
    return math.hypot(_PROCESS_NOISE, _step_noise(launch, on_cpu) * coarseness)


def of_start_up(launch: Launch) -> float | None:
    if (stretches := _stretches(launch)) is None:
        return None
    total = launch.watch.start_up_seconds if launch.watch else launch.seconds_to_first_step
    return math.hypot(_PROCESS_NOISE, _host_noise(launch) * min(1, stretches.start_up / total))


def of_job(launch: Launch, *, on_cpu: bool) -> float | None:
    if (stretches := _stretches(launch)) is None or launch.watch is None:
        return None
    ending = stretches.ending if launch.watch.compares_ending else 0
    on_host = _host_noise(launch) * math.hypot(stretches.start_up, ending)
    seconds = math.hypot(on_host, _step_noise(launch, on_cpu) * stretches.steps)
    return math.hypot(_PROCESS_NOISE, seconds / launch.watch.seconds)


def _step_noise(launch: Launch, on_cpu: bool) -> float:
    host_share = 1 if on_cpu else launch.host_share or 0
    return _DEVICE_NOISE + host_share * (_host_noise(launch) - _DEVICE_NOISE)


def _host_noise(launch: Launch) -> float:
    took_turns = launch.stretches is not None and not launch.probed_apart
    return _HOST_NOISE_IN_TURNS if took_turns else _HOST_NOISE_APART


def _stretches(launch: Launch) -> Stretches | None:
    """Format 2 did not record them. Its start-up, its ending and each step were one stretch."""
    watch = launch.watch
    if launch.stretches or watch is None:
        return launch.stretches
    return Stretches(
        start_up=watch.start_up_seconds,
        steps=math.hypot(*watch.step_seconds),
        ending=watch.ending_seconds or 0,
    )
