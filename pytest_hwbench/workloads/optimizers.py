"""The workloads' optimizers, fused wherever the back end has the kernels."""

from collections.abc import Callable
from functools import partial

from torch.optim import SGD, AdamW

from pytest_hwbench.case import Case

FUSED_BACKENDS = ("cpu", "cuda")


def adamw(case: Case, learning_rate: float) -> Callable[..., AdamW]:
    """Trainer's default: no weight decay."""
    return partial(AdamW, lr=learning_rate, weight_decay=0.0, fused=case.backend in FUSED_BACKENDS)


def sgd(case: Case, learning_rate: float) -> Callable[..., SGD]:
    """The usual CIFAR recipe."""
    fused = case.backend in FUSED_BACKENDS
    return partial(SGD, lr=learning_rate, momentum=0.9, weight_decay=5e-4, fused=fused)
