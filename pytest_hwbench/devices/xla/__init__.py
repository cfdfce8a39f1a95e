"""torch-xla's CPU device, which runs Trainium's XLA flow on any machine."""

from typing import Any

from pytest_hwbench.registry.devices import Device


def refuses_deepspeed(precision: str, layout: Any) -> str | None:
    return "DeepSpeed doesn't run on {}" if layout.engine == "deepspeed" else None


def refuses_sharding(precision: str, layout: Any) -> str | None:
    lack = None if layout.runs_on_xla else "{} has only ZeRO 0 and 1, and accumulation"
    return refuses_deepspeed(precision, layout) or lack


DEVICES = [
    Device(
        name="xla_cpu",
        backend="cpu",
        worker=f"{__name__}.backend:XlaBackend",
        precisions=("fp32", "bf16"),
        world_sizes=(1,),
        refuses=refuses_sharding,
        requires="torch_xla",
        static_shapes=True,
        variables={"PJRT_DEVICE": "CPU"},
    )
]
