"""Planning from what a run recorded: a measured speed, or a step's counted work."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.hardware.catalogue import known_cards
from pytest_hwbench.planning.plan import DAY_SECONDS, Device
from pytest_hwbench.planning.prediction import days_range
from pytest_hwbench.records.baselines import read_observations
from pytest_hwbench.records.counts import Count, Prediction
from pytest_hwbench.records.measurement import Measurement, Observation
from pytest_hwbench.records.results import is_named
from pytest_hwbench.registry.metrics import FLOPS, PEAK_MEMORY
from pytest_hwbench.units import number, quantity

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


@dataclass(frozen=True, kw_only=True)
class CountedPlan:
    """A plan for the very job that `--hw-count` counted. More devices are more replicas of it."""

    count: Count
    gpus: int
    steps: float | None
    tflops: float | None
    deadline_days: float | None
    price: float | None
    prediction: Prediction | None
    """It gives the speed if nothing else does."""

    @property
    def predicted_tflops(self) -> float | None:
        flops = self.count.counts.totals[FLOPS]
        return flops / self.prediction.step_seconds / 1e12 if self.prediction else None

    def figures(self) -> dict[str, Any]:
        totals, tflops, days = self.count.counts.totals, self.tflops, self.deadline_days
        tflops = tflops or self.predicted_tflops
        per_device = self.steps and self.steps * totals[FLOPS]
        if per_device and days:
            tflops = per_device / (days * DAY_SECONDS) / 1e12
        elif per_device and tflops:
            days = per_device / (tflops * 1e12) / DAY_SECONDS
        hours = days and days * 24 * self.gpus
        return {
            "case": self.count.key.id,
            "parameters": self.count.work.parameters,
            "gpus": self.gpus,
            "steps": self.steps,
            "flops_per_step": totals[FLOPS] * self.gpus,
            "flops": per_device and per_device * self.gpus,
            "tflops_per_device": tflops,
            "days": days,
            "device_hours": hours,
            "cost": hours and self.price and hours * self.price,
            "memory_bytes": {"total": round(totals[PEAK_MEMORY])},
            "fits": self.count.estimates[0].fits if self.count.estimates else None,
            "prediction": self.prediction and self.prediction.model_dump(exclude_none=True),
            "cards": [each.model_dump() for each in self.count.estimates],
        }

    def as_text(self) -> str:
        found = self.figures()
        whole = f", {found['flops']:.3g} in all" if found["flops"] else ""
        cost = f", ${found['cost']:,.2f}" if found["cost"] else ""
        rows = [
            ("model", f"{found['parameters']:,} parameters, as counted in {found['case']}"),
            ("FLOPs", f"{found['flops_per_step']:.3g} per step on {self.gpus:,} devices{whole}"),
            ("memory", f"{quantity('B', found['memory_bytes']['total'])} of tensors per device"),
        ]
        for card in self.count.estimates:
            answer = "fits" if card.fits else "does not fit"
            if card.largest_batch is not None:
                answer += f", up to a batch of {card.largest_batch:,}"
            rows.append(("device", f"{card.card}: {answer}"))
        if found["days"] and found["tflops_per_device"]:
            label = "needs" if self.deadline_days else "speed"
            rows.append((label, f"{number(found['tflops_per_device'])} TFLOP/s per device"))
            hours = number(found["device_hours"])
            rows.append(("time", f"{number(found['days'])} days, {hours} device-hours{cost}"))
        else:
            speed = ", and --tflops, --results or --days" * (self.prediction is None)
            rows.append(("note", f"for days, give a length{speed}"))
        if self.prediction and not (self.tflops or self.deadline_days):
            rows.append(("note", days_range(self.prediction, found["days"])))
        elif self.prediction and self.tflops and self.predicted_tflops:
            off = f"{self.tflops / self.predicted_tflops - 1:+.0%}"
            rows.append(
                ("note", f"the step's time predicted for {self.prediction.card} is {off} off that")
            )
        return "\n".join(f"{label + ':':<8}{text}" for label, text in rows)
