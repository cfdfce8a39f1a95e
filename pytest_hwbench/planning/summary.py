"""A plan as text, and as JSON values."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from tabulate import tabulate

from pytest_hwbench.planning.memory import Job, estimate
from pytest_hwbench.planning.models import RECOMPUTE
from pytest_hwbench.planning.schedule import Plan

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


def as_json(plan: Plan, notes: list[str]) -> dict[str, Any]:
    def memory(job: Job) -> dict[str, Any]:
        found = estimate(job)
        return {"memory_bytes": asdict(found) | {"total": found.total}, "fits": plan.fits(job)}

    model = plan.job.model
    return {
        "parameters": model.parameters,
        **{name: getattr(plan, name) for name in _FIGURES},
        **memory(plan.job),
        "shape": model.shape and asdict(model.shape),
        "gpus": plan.job.gpus,
        "device": plan.device and asdict(plan.device),
        "alternatives": [
            {"zero": job.layout.zero, "recompute": job.recompute, **memory(job)}
            for row in _alternatives(plan.job)
            for job in row
        ],
        "notes": [*notes, *_cautions(plan)],
    }


def as_text(plan: Plan, notes: list[str]) -> str:
    rows = _alternatives(plan.job)
    headers = ["GB per device", *(f"recompute {job.recompute}" for job in rows[0])]
    if plan.job.model.shape is None:
        headers[1] = "states"
    cells = [[f"ZeRO {row[0].layout.zero}", *(_cell(plan, job) for job in row)] for row in rows]
    facts = [*_facts(plan), *(("note", note) for note in [*notes, *_cautions(plan)])]
    lines = [f"{label + ':':<8}{text}" for label, text in facts]
    return "\n".join([*lines, "", tabulate(cells, headers, disable_numparse=True)])


def _alternatives(job: Job) -> list[list[Job]]:
    kinds = RECOMPUTE if job.model.shape else (job.recompute,)
    return [
        [replace(job, layout=replace(job.layout, zero=zero), recompute=kind) for kind in kinds]
        for zero in range(4)
    ]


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
