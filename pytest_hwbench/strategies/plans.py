"""Reading what a model says about how it splits."""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from pytest_hwbench.errors import HwbenchError


def declared(model: nn.Module, attribute: str, option: str) -> Any:
    if not hasattr(model, attribute):
        raise HwbenchError(
            f"{option} needs the model to say how it splits, and {type(model).__name__} has no "
            f"`{attribute}`; see pytest_hwbench/strategies/README.md. ZeRO works without one"
        )
    return getattr(model, attribute)


def matching(model: nn.Module, pattern: str, attribute: str) -> list[str]:
    """The paths of the modules that a pattern names. As in torch, `*` stops at a dot."""
    wanted = pattern.split(".")
    paths = [
        path
        for path, _ in model.named_modules()
        if len(parts := path.split(".")) == len(wanted) and all(map(fnmatchcase, parts, wanted))
    ]
    if not paths:
        raise HwbenchError(f"{attribute}: {pattern!r} matches no module of {type(model).__name__}")
    return paths
