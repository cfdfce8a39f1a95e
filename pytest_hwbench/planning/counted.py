"""A plan for the very job that `--hw-count` counted, which needs no formula and no GPT."""

from dataclasses import dataclass
from typing import Any

from pytest_hwbench.records.counts import Count
from pytest_hwbench.registry.metrics import FLOPS, PEAK_MEMORY
from pytest_hwbench.units import number, quantity

_DAY_SECONDS = 86400


@dataclass(frozen=True, kw_only=True)
class CountedPlan:
    """More devices are more replicas of the counted layout."""

    count: Count
    gpus: int
    steps: float | None
    tflops: float | None
    deadline_days: float | None
    price: float | None

    def figures(self) -> dict[str, Any]:
        totals, tflops, days = self.count.counts.totals, self.tflops, self.deadline_days
        per_device = self.steps and self.steps * totals[FLOPS]
        if per_device and days:
            tflops = per_device / (days * _DAY_SECONDS) / 1e12
        elif per_device and tflops:
            days = per_device / (tflops * 1e12) / _DAY_SECONDS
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
            largest = (
                "" if card.largest_batch is None else f", up to a batch of {card.largest_batch:,}"
            )
            rows.append(
                ("device", f"{card.card}: {'fits' if card.fits else 'does not fit'}{largest}")
            )
        if found["days"] and found["tflops_per_device"]:
            label = "needs" if self.deadline_days else "speed"
            rows.append((label, f"{number(found['tflops_per_device'])} TFLOP/s per device"))
            hours = number(found["device_hours"])
            rows.append(("time", f"{number(found['days'])} days, {hours} device-hours{cost}"))
        else:
            rows.append(("note", "for days, give a length, and --tflops, --results or --days"))
        return "\n".join(f"{label + ':':<8}{text}" for label, text in rows)
