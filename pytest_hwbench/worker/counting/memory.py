"""Which tensors are alive at the peak, and how much of their memory grows with the batch."""

import weakref
from collections import Counter
from collections.abc import Hashable

import torch
from torch import Tensor

from pytest_hwbench.worker.backend import Backend


class Memory:
    """Follows each storage on the device from the operator that made it until it is freed."""

    def __init__(self, backend: Backend) -> None:
        self.activation_bytes = 0
        self.bytes_beside_activations = 0
        self._backend = backend
        self._followed: dict[int, bool] = {}
        """By a storage's id, whether it grows with the batch."""
        self._weight_shapes: set[tuple[int, ...]] = set()
        self._by_owner: Counter[Hashable] = Counter()
        self._at_peak: Counter[Hashable] | None = None
        self._total = self._peak = self._scaling = 0

    def begin(self) -> None:
        """Forget the peaks so far."""
        self._backend.forget_autotuning()
        self._peak, self._at_peak = self._total, None

    @property
    def peak_bytes(self) -> int:
        return (self._backend.tensor_bytes() or (0, self._peak))[1]

    @property
    def at_peak(self) -> Counter[Hashable]:
        return self._by_owner if self._at_peak is None else self._at_peak

    def follow(
        self, inputs: list[Tensor], made: list[Tensor], owner: Hashable, *, in_step: bool
    ) -> None:
        """An input is new too if no operator made it, as in compiled code."""
        device = self._backend.device.type
        for tensor in inputs:
            if isinstance(tensor, torch.nn.Parameter):
                self._weight_shapes.add(tuple(sorted(tensor.shape)))
        for tensor in [*inputs, *made]:
            if tensor.device.type == device and id(tensor.untyped_storage()) not in self._followed:
                self._add(tensor, owner, in_step and self._scales(tensor, inputs))
        if self._scaling > self.activation_bytes:
            total = (self._backend.tensor_bytes() or [self._total])[0]
            self.activation_bytes = self._scaling
            self.bytes_beside_activations = max(0, total - self._scaling)

    def _scales(self, tensor: Tensor, inputs: list[Tensor]) -> bool:
        """A weight's shape marks its gradient or a copy, unless a forward pass just computed it."""
        if tuple(sorted(tensor.shape)) not in self._weight_shapes:
            return True
        from_batch = (self._followed.get(id(x.untyped_storage())) for x in inputs)
        return torch.is_grad_enabled() and any(from_batch)

    def _add(self, tensor: Tensor, owner: Hashable, scales: bool) -> None:
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        self._followed[id(storage)] = scales
        self._by_owner[owner] += size
        self._total += size
        self._scaling += size * scales
        if self._total > self._peak:
            self._peak, self._at_peak = self._total, None
        weakref.finalize(storage, self._free, id(storage), owner, size)

    def _free(self, storage: int, owner: Hashable, size: int) -> None:
        if self._at_peak is None:
            self._at_peak = self._by_owner.copy()
        self._by_owner[owner] -= size
        self._total -= size
        self._scaling -= size * self._followed.pop(storage, False)
