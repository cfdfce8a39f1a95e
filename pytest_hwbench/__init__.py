"""Benchmark training with pytest, and fail when it gets slower."""

from pytest_hwbench.case import Case, Result, Training
from pytest_hwbench.errors import HwbenchError

__all__ = ["Case", "HwbenchError", "Result", "Training"]
