"""Benchmark training with pytest, and fail when it gets slower."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Case",
    "Evaluation",
    "Generation",
    "HwbenchError",
    "Layout",
    "Operation",
    "Result",
    "Shape",
    "Training",
    "record",
]

if TYPE_CHECKING:
    from pytest_hwbench.case import Case, Evaluation, Generation, Operation, Result, Training
    from pytest_hwbench.errors import HwbenchError
    from pytest_hwbench.layout import Layout, Shape
    from pytest_hwbench.recording import record
else:

    def __getattr__(name: str) -> object:
        """Every pytest run and every Python of a launch imports this, and few need its classes."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = {"record": "recording", "HwbenchError": "errors"}.get(name, "case")
        return getattr(import_module(f"{__name__}.{module}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
