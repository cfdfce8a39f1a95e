"""A plan: from a speed to days and cost, or from a deadline to a speed, as text and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from tabulate import tabulate

from pytest_hwbench.hardware.catalogue import card_name, known_cards
from pytest_hwbench.planning.gpt_kernels import micro_batches, step_kernels
from pytest_hwbench.planning.models import RECOMPUTE, Job, estimate
from pytest_hwbench.planning.prediction import days_range, predict
from pytest_hwbench.records.counts import Prediction
from pytest_hwbench.registry.devices import DEVICES

DAY_SECONDS = 86400
# The estimate leaves out the runtime's context, communication buffers and fragmentation.
_TIGHT_SHARE = 0.8
_FIGURES = (
    "days",
    "cost",
    "device_hours",
    "tokens",
    "samples",
    "steps",
    "flops",
    "flops_per_step",
    "flops_per_token",
    "tflops_per_device",
    "mfu",
    "tokens_per_second",
    "samples_per_second",
    "samples_per_second_per_device",
)


@dataclass(frozen=True, kw_only=True)
class Device:
    """A card, as far as a plan needs to know it."""

    name: str
    memory_bytes: int | None = None
    peak_tflops: float | None = None
    """Dense, in half precision."""


def named_device(given: str) -> Device:
    """By its whole name, or as `a100-80gb`, or as `a100`, which is the one with least memory."""
    found = card_name(given)
    card = known_cards()[found]
    return Device(name=found, memory_bytes=card.memory_gib << 30, peak_tflops=card.half_tflops)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A figure is None if something that it follows from is."""

    job: Job
    tokens: float | None = None
    device: Device | None = None
    tflops: float | None = None
    """What each device sustains, recomputation included."""
    deadline_days: float | None = None
    """In place of `tflops`."""
    price: float | None = None
    """Of a device-hour."""
    prediction: Prediction | None = None
    """Of a step, where `tflops` has come from that."""

    @property
    def flops_per_token(self) -> int:
        return self.job.model.flops_per_token(self.job.recompute)

    @property
    def flops(self) -> float | None:
        return self.tokens and self.tokens * self.flops_per_token

    @property
    def flops_per_step(self) -> int | None:
        batch = self.job.global_batch
        return batch and batch * self.job.model.seq_length * self.flops_per_token

    @property
    def samples(self) -> float | None:
        return self.tokens and self.tokens / self.job.model.seq_length

    @property
    def steps(self) -> float | None:
        return self.samples and self.job.global_batch and self.samples / self.job.global_batch

    @property
    def tflops_per_device(self) -> float | None:
        if self.deadline_days and self.flops:
            return self.flops / (self.deadline_days * DAY_SECONDS * self.job.gpus) / 1e12
        return self.tflops

    @property
    def tokens_per_second(self) -> float | None:
        tflops = self.tflops_per_device
        return tflops and tflops * 1e12 * self.job.gpus / self.flops_per_token

    @property
    def samples_per_second(self) -> float | None:
        return self.tokens_per_second and self.tokens_per_second / self.job.model.seq_length

    @property
    def samples_per_second_per_device(self) -> float | None:
        return self.samples_per_second and self.samples_per_second / self.job.gpus

    @property
    def mfu(self) -> float | None:
        tflops, peak = self.tflops_per_device, self.device.peak_tflops if self.device else None
        useful = self.job.model.flops_per_token() / self.flops_per_token
        return tflops and peak and useful * tflops / peak

    @property
    def days(self) -> float | None:
        rate = self.tokens_per_second
        return self.deadline_days or (self.tokens and rate and self.tokens / rate / DAY_SECONDS)

    @property
    def device_hours(self) -> float | None:
        return self.days and self.days * 24 * self.job.gpus

    @property
    def cost(self) -> float | None:
        return self.device_hours and self.price and self.device_hours * self.price

    def memory_share(self, job: Job) -> float | None:
        """The share of this plan's device that a job would take."""
        room = self.device.memory_bytes if self.device else None
        return room and estimate(job).total / room

    def fits(self, job: Job) -> bool | None:
        """Unknown without a device, or if the states fit and the activations are unknown."""
        share = self.memory_share(job)
        if share is None or (share <= 1 and job.model.shape is None):
            return None
        return share <= 1


def with_predicted_speed(plan: Plan) -> Plan:
    """For a plan that was given no speed, if its model has a shape and its card is a GPU."""
    job, name = plan.job, plan.device.name if plan.device else ""
    card, shape = known_cards().get(name), job.model.shape
    if plan.tflops_per_device or not (card and shape and DEVICES[card.family].can_be_simulated):
        return plan
    # A pipeline's stages idle while it fills and drains.
    passes = micro_batches(job)
    stretch = 1 + (job.pipeline_parallel - 1) / passes
    kernels = [x.model_copy(update={"calls": x.calls * stretch}) for x in step_kernels(job, shape)]
    prediction = predict(kernels, sum(kernel.calls for kernel in kernels), name, card)
    flops = passes * job.replicas * job.micro_batch * shape.seq_length * plan.flops_per_token
    tflops = flops / job.gpus / prediction.step_seconds / 1e12
    return replace(plan, tflops=tflops, prediction=prediction)


def as_json(plan: Plan, notes: list[str]) -> dict[str, Any]:
    def memory(job: Job) -> dict[str, Any]:
        found = estimate(job)
        return {"memory_bytes": asdict(found) | {"total": found.total}, "fits": plan.fits(job)}

    alternatives = []
    for row in _alternatives(plan.job):
        for job in row:
            alternatives.append(
                {"zero": job.layout.zero, "recompute": job.recompute, **memory(job)}
            )
    model = plan.job.model
    return {
        "parameters": model.parameters,
        **{name: getattr(plan, name) for name in _FIGURES},
        **memory(plan.job),
        "shape": model.shape and asdict(model.shape),
        "gpus": plan.job.gpus,
        "device": plan.device and asdict(plan.device),
        "prediction": plan.prediction and plan.prediction.model_dump(exclude_none=True),
        "alternatives": alternatives,
        "notes": [*notes, *_cautions(plan)],
    }


def as_text(plan: Plan, notes: list[str]) -> str:
    rows = _alternatives(plan.job)
    headers = ["GB per device", *(f"recompute {job.recompute}" for job in rows[0])]
    if plan.job.model.shape is None:
        headers[1] = "states"
    cells = []
    for row in rows:
        sizes = [_cell(plan, job) for job in row]
        cells.append([f"ZeRO {row[0].layout.zero}", *sizes])
    facts = list(_facts(plan))
    facts += [("note", note) for note in [*notes, *_cautions(plan)]]
    lines = [f"{label + ':':<8}{text}" for label, text in facts]
    return "\n".join([*lines, "", tabulate(cells, headers, disable_numparse=True)])


def _alternatives(job: Job) -> list[list[Job]]:
    kinds = RECOMPUTE if job.model.shape else (job.recompute,)
    rows = []
    for zero in range(4):
        layout = replace(job.layout, zero=zero)
        rows.append([replace(job, layout=layout, recompute=kind) for kind in kinds])
    return rows


def _facts(plan: Plan) -> Iterator[tuple[str, str]]:
    job, shape = plan.job, plan.job.model.shape
    model = f"{job.model.parameters:,} parameters"
    if shape:
        model += " (" + ", ".join(f"{name} {size}" for name, size in asdict(shape).items()) + ")"
    yield "model", model
    spread = {
        "data": job.replicas,
        "tensor": job.layout.tensor_parallel,
        "Ulysses": job.layout.ulysses,
        "pipeline": job.pipeline_parallel,
    }
    parallel = "".join(f", {name} parallel {size}" for name, size in spread.items() if size > 1)
    yield (
        "layout",
        f"{job.gpus:,} x {plan.device.name if plan.device else 'device'}{parallel}, "
        f"ZeRO {job.layout.zero}, recompute {job.recompute}, micro-batch {job.micro_batch}",
    )
    if plan.tokens:
        yield "data", _listed(plan, tokens="{} tokens", samples="{} samples", steps="{} steps")
    yield (
        "FLOPs",
        _listed(
            plan, flops_per_token="{} per token", flops_per_step="{} per step", flops="{} in all"
        ),
    )
    if plan.tflops_per_device:
        rates = _listed(
            plan,
            samples_per_second="{} samples/s",
            samples_per_second_per_device="{} per device",
            tokens_per_second="{} tokens/s",
            tflops_per_device="{} TFLOP/s per device",
        )
        mfu = f", MFU {plan.mfu:.1%}" if plan.mfu else ""
        yield "needs" if plan.deadline_days else "speed", rates + mfu
    if plan.days:
        cost = f", ${plan.cost:,.2f}" if plan.cost else ""
        yield "time", _listed(plan, days="{} days", device_hours="{} device-hours") + cost
    memory = estimate(job)
    parts = ", ".join(f"{name} {_gb(size)}" for name, size in asdict(memory).items() if size)
    yield "memory", f"{_gb(memory.total)} GB per device ({parts})"
    if plan.device and (room := plan.device.memory_bytes):
        answer = _fit(plan, job) or "unknown without the activations"
        yield "device", f"{_gb(room)} GB, {memory.total / room:.0%} used: {answer}"


def _cautions(plan: Plan) -> Iterator[str]:
    if plan.prediction:
        yield days_range(plan.prediction, plan.days)
    if plan.job.model.shape is None:
        yield "from a parameter count alone, attention's FLOPs and the activations are left out"
    if plan.days is None:
        missing = {
            "--tokens, --samples or --steps": plan.tokens,
            "--tflops, --results or --days": plan.tflops,
        }
        yield "for days, give " + ", and ".join(k for k, given in missing.items() if not given)
    peak = plan.device.peak_tflops if plan.device else None
    if peak and (plan.tflops_per_device or 0) > peak:
        yield f"this speed is out of reach: the device's peak is {peak:g} TFLOP/s"


def _cell(plan: Plan, job: Job) -> str:
    return f"{_gb(estimate(job).total):>8}  {_fit(plan, job)}".rstrip()


def _fit(plan: Plan, job: Job) -> str:
    fits = plan.fits(job)
    if fits and (plan.memory_share(job) or 0) > _TIGHT_SHARE:
        return "tight"
    return {True: "fits", False: "does not fit", None: ""}[fits]


def _listed(plan: Plan, **templates: str) -> str:
    figures = {template: getattr(plan, name) for name, template in templates.items()}
    return ", ".join(text.format(_number(value)) for text, value in figures.items() if value)


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"


def _gb(size: int) -> str:
    return f"{size / 1e9:,.1f}" if size >= 1e9 else f"{size / 1e9:.2g}"
