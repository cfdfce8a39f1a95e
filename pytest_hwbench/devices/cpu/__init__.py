"""The host's CPU cores."""

from typing import Any

from pytest_hwbench.registry.devices import Device


def _refuses(precision: str, layout: Any) -> str | None:
    unable = layout.engine == "deepspeed" and precision == "fp16"
    return "DeepSpeed has no fp16 on a CPU" if unable else None


DEVICES = [
    Device(
        name="cpu",
        backend="cpu",
        worker=f"{__name__}.backend:CpuBackend",
        precisions=("fp32", "fp16", "bf16"),
        refuses=_refuses,
        computes_in_caller=True,
    )
]
