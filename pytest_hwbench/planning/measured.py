"""A device's speed or a step's counted work, taken from a results file or a baseline."""

from pathlib import Path
from typing import TypeVar

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.hardware.catalogue import known_cards
from pytest_hwbench.planning.devices import Device
from pytest_hwbench.records.baselines import read_observations
from pytest_hwbench.records.counts import Count
from pytest_hwbench.records.measurement import Measurement, Observation
from pytest_hwbench.records.results import is_named
from pytest_hwbench.registry.metrics import FLOPS

_SHOWN_CASES = 20

T = TypeVar("T", Measurement, Count)


def read_training(path: Path, name: str | None, kind: type[T]) -> T:
    """The file's one measurement or count of training, or the one that `name` picks."""
    found = [x for x in read_observations(path) if isinstance(x, kind) and x.task == "train"]
    if not found:
        other = "--counts takes counted results" if kind is Measurement else "see --hw-count"
        raise HwbenchError(f"{path} holds no {kind.__name__.lower()} of training ({other})")
    chosen = [each for each in found if name is None or is_named(each.key.id, name)]
    chosen = chosen or [each for each in found if str(name) in _label(each)]
    if len(chosen) != 1:
        ids: list[str] = [_label(each) for each in chosen or found][:_SHOWN_CASES]
        problem = f"{len(chosen)} cases match" if chosen else f"no case matches {name!r}"
        raise HwbenchError("\n  ".join([f"{problem} in {path}. Choose one with -k:", *ids]))
    return chosen[0]


def _label(measurement: Observation) -> str:
    """It tells apart one case's measurements on several machines."""
    key = measurement.key
    return f"{key.id} on {key.hardware.device}, {key.hardware.cpu} ({', '.join(key.conditions)})"


def tflops_per_device(measurement: Measurement) -> float:
    """What a device computed, recomputation included. A measurement's own FLOPs leave that out."""
    flops, counts = measurement.flops_per_second, measurement.profile and measurement.profile.counts
    if counts and not flops:  # A count is one rank's, and has the recomputation in it.
        return counts.totals[FLOPS] / measurement.step_seconds / 1e12
    flops = flops or 6 * measurement.work.parameters * (measurement.tokens_per_second or 0)
    if not flops:
        raise HwbenchError(
            f"{measurement.key.id} counted neither FLOPs nor tokens: "
            "give its Training a `flops` function, or plan with --tflops"
        )
    passes = 4 if measurement.settings.layout.checkpointing else 3
    return flops * passes / 3 / measurement.settings.world_size / 1e12


def device_of(measurement: Observation) -> Device:
    hardware = measurement.key.hardware
    card = known_cards().get(hardware.device)
    return Device(
        name=hardware.device,
        memory_bytes=hardware.memory_gib and hardware.memory_gib << 30,
        peak_tflops=card.half_tflops if card else None,
    )
