"""Known devices: what each family can compute, and each card's dense peak."""

from dataclasses import dataclass

from pytest_hwbench.case import Precision

PRECISIONS: tuple[Precision, ...] = ("fp32", "tf32", "fp16", "bf16")

_LACKING = {
    "cpu": {"tf32"},
    "t4": {"tf32", "bf16"},
    "v100": {"tf32", "bf16"},
    "neuron": {"tf32", "fp16"},
    "trn1": {"tf32", "fp16"},
    "trn2": {"tf32", "fp16"},
}


def supports(device: str, precision: str) -> bool:
    return precision not in _LACKING.get(device, ())


@dataclass(frozen=True)
class Card:
    family: str
    fp32_tflops: float
    tf32_tflops: float | None
    half_tflops: float

    def peak_flops(self, precision: Precision) -> float | None:
        tflops = {"fp32": self.fp32_tflops, "tf32": self.tf32_tflops}.get(
            precision, self.half_tflops
        )
        return tflops and tflops * 1e12


_V100_SXM = Card("v100", 15.7, None, 125)
_V100_PCIE = Card("v100", 14, None, 112)
_A100 = Card("a100", 19.5, 156, 312)

# Whole names only: an A10 is not an A100, and a vGPU or MIG slice has only part of a card's peak.
CARDS = {
    "Tesla T4": Card("t4", 8.1, None, 65),
    "Tesla V100-SXM2-16GB": _V100_SXM,
    "Tesla V100-SXM2-32GB": _V100_SXM,
    "Tesla V100-PCIE-16GB": _V100_PCIE,
    "Tesla V100-PCIE-32GB": _V100_PCIE,
    "Tesla V100S-PCIE-32GB": Card("v100", 16.4, None, 130),
    "NVIDIA A100-SXM4-40GB": _A100,
    "NVIDIA A100-SXM4-80GB": _A100,
    "NVIDIA A100-PCIE-40GB": _A100,
    "NVIDIA A100 80GB PCIe": _A100,
    "NVIDIA H100 80GB HBM3": Card("h100", 66.9, 494.7, 989.4),
    "NVIDIA H100 PCIe": Card("h100", 51.2, 378, 756),
    "NVIDIA H200": Card("h200", 67, 494.5, 989),
}
