"""Known devices: what each family can compute, and each card's dense peak."""

from dataclasses import dataclass

from pytest_hwbench.layout import Layout
from pytest_hwbench.names import DEVICE_BACKENDS, Precision

PRECISIONS: tuple[Precision, ...] = ("fp32", "tf32", "fp16", "bf16")

_LACKING = {
    "cpu": {"tf32"},
    "xla_cpu": {"tf32", "fp16"},
    "t4": {"tf32", "bf16"},
    "v100": {"tf32", "bf16"},
    "neuron": {"tf32", "fp16"},
    "trn1": {"tf32", "fp16"},
    "trn2": {"tf32", "fp16"},
}


WORLD_SIZES = {"trn1": (1, 2, 8, 32), "trn2": (1, 4, 16, 64), "xla_cpu": (1,)}
"""Ranks on one node, for the devices that don't take any number."""


def objection(device: str, precision: str, ranks_a_node: int, layout: Layout) -> str | None:
    """Why no machine could run a combination."""
    backend = DEVICE_BACKENDS[device]
    if precision in _LACKING.get(device, ()):
        return f"{device} has no {precision}"
    if ranks_a_node not in WORLD_SIZES.get(device, (ranks_a_node,)):
        return f"{device} runs only {', '.join(map(str, WORLD_SIZES[device]))} ranks on a node"
    if layout.engine == "deepspeed" and (backend == "neuron" or device == "xla_cpu"):
        return f"DeepSpeed doesn't run on {device}"
    if layout.engine == "deepspeed" and (backend, precision) == ("cpu", "fp16"):
        return "DeepSpeed has no fp16 on a CPU"
    if not layout.runs_on_xla and device in ("trn1", "xla_cpu"):
        return f"{device} has only ZeRO 0 and 1, and accumulation"
    return None


@dataclass(frozen=True)
class Card:
    """A GPU, or the part of a Trainium chip that one rank uses."""

    family: str
    fp32_tflops: float | None
    tf32_tflops: float | None
    half_tflops: float
    memory_gib: int

    def peak_flops(self, precision: Precision) -> float | None:
        tflops = {"fp32": self.fp32_tflops, "tf32": self.tf32_tflops}.get(
            precision, self.half_tflops
        )
        return tflops and tflops * 1e12


# Whole names only: an A10 is not an A100, and a vGPU or MIG slice has only part of a card's peak.
CARDS = {
    "Tesla T4": Card("t4", 8.1, None, 65, 16),
    "Tesla V100-SXM2-16GB": Card("v100", 15.7, None, 125, 16),
    "Tesla V100-SXM2-32GB": Card("v100", 15.7, None, 125, 32),
    "Tesla V100-PCIE-16GB": Card("v100", 14, None, 112, 16),
    "Tesla V100-PCIE-32GB": Card("v100", 14, None, 112, 32),
    "Tesla V100S-PCIE-32GB": Card("v100", 16.4, None, 130, 32),
    "NVIDIA A100-SXM4-40GB": Card("a100", 19.5, 156, 312, 40),
    "NVIDIA A100-SXM4-80GB": Card("a100", 19.5, 156, 312, 80),
    "NVIDIA A100-PCIE-40GB": Card("a100", 19.5, 156, 312, 40),
    "NVIDIA A100 80GB PCIe": Card("a100", 19.5, 156, 312, 80),
    "NVIDIA H100 80GB HBM3": Card("h100", 66.9, 494.7, 989.4, 80),
    "NVIDIA H100 PCIe": Card("h100", 51.2, 378, 756, 80),
    "NVIDIA H200": Card("h200", 67, 494.5, 989, 141),
    "Trainium": Card("trn1", None, None, 95, 16),
    "Trainium2": Card("trn2", None, None, 166.75, 24),
}
