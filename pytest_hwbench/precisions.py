"""The precisions that a case can name, and what each one means."""

from typing import Literal, NamedTuple

Precision = Literal["fp32", "tf32", "fp16", "bf16"]


class NumberFormat(NamedTuple):
    """How the harness computes at one precision."""

    dtype: str
    """The name of torch's type for arithmetic, and for an `Operation`'s inputs."""
    peak: str
    """The field of a `Card` that has its peak."""
    loss_tolerance: float
    """The share by which rounding alone may move a loss."""
    is_half: bool = False
    """Whether training runs under autocast, with weights in fp32."""
    scales_loss: bool = False
    least_capability: tuple[int, int] = (0, 0)
    """The first CUDA compute capability that has it."""


NUMBER_FORMATS: dict[str, NumberFormat] = {
    "fp32": NumberFormat("float32", "fp32_tflops", 0.01),
    "tf32": NumberFormat("float32", "tf32_tflops", 0.015, least_capability=(8, 0)),
    "fp16": NumberFormat("float16", "half_tflops", 0.025, is_half=True, scales_loss=True),
    "bf16": NumberFormat("bfloat16", "half_tflops", 0.04, is_half=True, least_capability=(8, 0)),
}


FLOP_WEIGHTS = {"fp8": 0.5, "half": 1, "tf32": 2, "fp32": 16, "fp64": 32}
"""What a FLOP costs in each kind of arithmetic, as the peaks of an A100 and an H100 suggest."""


def precisions_of(capability: tuple[int, ...]) -> tuple[str, ...]:
    """The precisions of a CUDA compute capability."""
    return tuple(
        name for name, each in NUMBER_FORMATS.items() if capability >= each.least_capability
    )
