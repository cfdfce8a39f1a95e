"""Finding the steps of a script that updates its parameters itself, with no `torch.optim`."""

from collections.abc import Callable
from typing import Any

import torch

from pytest_hwbench.worker.batches import named_tensors


class HandUpdates:
    """Learns how many backward passes make a step, from when the weights change.

    An update through `.data` leaves no trace but the values. Reading those syncs the device, so
    it is done only until two updates have been seen.
    """

    def __init__(self, writes: Callable[[torch.Tensor], int] | None = None) -> None:
        """`writes` counts a tensor's updates, on a device that has no values."""
        self._writes = writes
        self.parameters: list[torch.Tensor] = []
        self._norms: list[float] = []
        self._updates = 0
        self._passes = 0
        self._passes_per_step = 0

    def step_has_ended(self, outputs: Any) -> bool:
        """Whether there was an update before this backward pass, which starts from `outputs`."""
        if self._passes_per_step:
            ended = self._passes == self._passes_per_step
        else:
            ended = self._norms != self._measure()
            self._updates += ended
            self._passes_per_step = self._passes if self._updates == 2 else 0
            if not self._updates:
                self.parameters = _leaves(outputs)
            self._norms = self._measure()
        self._passes = 1 if ended else self._passes + 1
        return ended

    def _measure(self) -> list[float]:
        if self._writes:
            return list(map(self._writes, self.parameters))
        flat = [x.detach().float() for x in self.parameters]
        return [float(figure.nan_to_num()) for x in flat for figure in (x.norm(), x.sum())]


def _leaves(outputs: Any) -> list[torch.Tensor]:
    """The parameters that get gradients or, if there are none, the plain tensors that do."""
    nodes = [tensor.grad_fn for _, tensor in named_tensors(outputs)]
    seen, leaves = set(nodes), []
    for node in filter(None, nodes):
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        following = dict.fromkeys(x for x, _ in node.next_functions if x not in seen)
        seen.update(following)
        nodes.extend(following)
    return [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)] or leaves
