"""Copies on the host of the small tensors whose values follow from the batch alone."""

from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_map

from pytest_hwbench.worker.counting.operators import Call, parts

MOST_KEPT_BYTES = 2**16
"""The simulated card keeps the bytes of a copy that is no larger."""
_MOST_INTEGERS = 2**22
_MOST_FLOATS = 2**16


class Known:
    """The values that a real card would hold, for as many tensors as the host can follow."""

    def __init__(self) -> None:
        self._copies: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()

    def __contains__(self, tensor: Tensor) -> bool:
        return not tensor.requires_grad and (
            not tensor.is_cuda or tensor.untyped_storage() in self._copies
        )

    def get(self, tensor: Tensor) -> Tensor | None:
        return self._copy(tensor) if tensor in self else None

    def keep(self, tensor: Tensor, value: Tensor) -> None:
        storage = tensor.untyped_storage()
        room = torch.zeros(storage.nbytes(), dtype=torch.uint8, device="cpu")
        self._copies[storage] = room.untyped_storage()
        self._copy(tensor).copy_(value)

    def forget(self, tensors: list[Tensor] | None = None) -> None:
        """With no list, it forgets them all."""
        if tensors is None:
            self._copies.clear()
        for tensor in tensors or ():
            self._copies.pop(tensor.untyped_storage(), None)

    def upload(self, tensors: list[Tensor]) -> None:
        """Let the card itself answer when torch's own code reads these."""
        for tensor in tensors:
            if tensor.is_cuda and tensor in self and tensor.nbytes <= MOST_KEPT_BYTES:
                with suppress(RuntimeError):  # An expanded tensor can't be written to.
                    tensor.copy_(self._copy(tensor).clone())

    def on_host(self, call: Call, needed: list[Tensor] | None = None) -> Call | None:
        """The same call, made on the host. An input that is not `needed` is zeros if unknown."""
        random = torch.Tag.nondeterministic_seeded in call.operator.tags
        is_known = all(x in self for x in (call.inputs if needed is None else needed))
        if not is_known or random or not call.operator.name.startswith("aten::"):
            return None
        arguments, keywords = tree_map(self._copy, (call.arguments, call.keywords))
        if call.operator.short_name == "histc":  # Only a card takes integers.
            arguments = (arguments[0].double(), *arguments[1:])
        with suppress(RuntimeError, IndexError):  # The host may lack its kernel.
            twin = Call(call.function, arguments, keywords)
            twin.run()
            return twin
        return None

    def _copy(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not (isinstance(value, Tensor) and value.is_cuda):
            return value
        if value.layout is not torch.strided:
            return _sparse_like(value, list(map(self._copy, parts(value))))
        if (storage := self._copies.get(value.untyped_storage())) is None:
            return torch.zeros((), dtype=value.dtype, device="cpu").expand(value.shape)
        empty = torch.empty(0, dtype=value.dtype, device="cpu")
        return empty.set_(storage, value.storage_offset(), value.shape, value.stride())


def is_small(tensor: Tensor) -> bool:
    most = _MOST_FLOATS if tensor.is_floating_point() else _MOST_INTEGERS
    return tensor.untyped_storage().nbytes() <= most * tensor.element_size()


def _sparse_like(tensor: Tensor, pieces: list[Tensor]) -> Tensor:
    given: Any = [*(x.contiguous() for x in pieces), tensor.shape]
    if tensor.layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(
            *given, is_coalesced=tensor.is_coalesced(), check_invariants=False
        )
    return torch.sparse_compressed_tensor(*given, layout=tensor.layout, check_invariants=False)
