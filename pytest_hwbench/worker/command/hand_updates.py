"""Finding the steps of a script that updates its parameters itself."""

from collections.abc import Callable
from typing import Any

import torch

from pytest_hwbench.worker.command import graph

_PATIENT_PASSES = 16
"""A script that has built an optimizer gets this many backward passes to use it."""


class HandUpdates:
    """Learns how many backward passes make a step, from when the weights change.

    An update through `.data` leaves no trace but the values. Reading those syncs the device, so
    it is done only until two updates have been seen.
    """

    def __init__(self, writes: Callable[[torch.Tensor], int] | None = None) -> None:
        """`writes` counts a tensor's updates, on a device that has no values."""
        self._writes = writes
        self.parameters: list[torch.Tensor] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        """Those that were built. If one of them steps, this is no longer needed."""
        self._norms: list[float] = []
        self._updates = 0
        self._passes = 0
        self._all_passes = 0
        self._passes_per_step = 0

    def step_has_ended(self, outputs: Any) -> bool:
        """Whether there was an update before this backward pass, which starts from `outputs`."""
        self._all_passes += 1
        if self.optimizers and self._all_passes <= _PATIENT_PASSES:
            return False
        if self._passes_per_step:
            ended = self._passes == self._passes_per_step
        else:
            ended = self._norms != self._measure()
            self._updates += ended
            self._passes_per_step = self._passes if self._updates == 2 else 0
            if not self._updates:
                self.parameters = self._optimized() or graph.leaves(outputs)
            self._norms = self._measure()
        self._passes = 1 if ended else self._passes + 1
        return ended

    def _optimized(self) -> list[torch.Tensor]:
        """Unlike the graph's own leaves, these still have their memory under FSDP."""
        groups = [group for each in self.optimizers for group in each.param_groups]
        return [parameter for group in groups for parameter in group["params"]]

    def _measure(self) -> list[float]:
        tensors = [x.to_local() if hasattr(x, "to_local") else x for x in self.parameters]
        if self._writes:
            return list(map(self._writes, tensors))
        figures = []
        for tensor in tensors:
            values = tensor.detach().float()
            figures += [float(values.norm().nan_to_num()), float(values.sum().nan_to_num())]
        return figures
