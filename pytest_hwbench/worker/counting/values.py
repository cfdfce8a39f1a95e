"""Values on a simulated card, which computes none.

Small tensors that follow from the batch alone, such as masks and lengths, are also computed on the
host, so a library that looks at one takes its real path. Code that needs any other value is
refused, or gets a stand-in whose effect on the work is checked by a second launch.
"""

import math
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_map

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.worker.counting.operators import Call
from pytest_hwbench.worker.counting.places import Places, called_by_engine

_MOST_INTEGERS = 2**22
_MOST_FLOATS = 2**16
# A threshold on a loss or a norm is likely to lie between 1 and one of these.
_OTHER_FLOATS = (500.0, 1e-6, 20.0, 0.01, 3.0, 0.3)
_OTHER_INTEGERS = (2, 0, 3)
_SCALAR_READS = ("_local_scalar_dense", "allclose", "equal", "is_nonzero", "item")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


class Values:
    """Follows the values that can be known, and stands in for the others."""

    def __init__(self, places: Places, *, others: bool) -> None:
        self.refusal: HwbenchError | None = None
        """Kept, since the code under test may swallow it."""
        self.unknown_reads: dict[str, None] = {}
        self._places = places
        self._others = others
        self._step = 0
        self._copies: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()
        self._writes: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()

    def end_step(self) -> None:
        self._step += 1

    def forget(self) -> None:
        """After a kernel whose outputs are not known."""
        self._copies.clear()

    def writes(self, tensor: Tensor) -> int:
        """How often a tensor's memory has been written."""
        return self._writes.get(tensor.untyped_storage(), 0)

    def check(self, call: Call) -> None:
        """Refuse a call whose work depends on values."""
        if any(x.is_cuda for x in call.inputs) and _is_data_dependent(call):
            self._refuse(f"calls {call.operator.name}, whose size depends on a tensor's values")

    def follow(self, call: Call) -> None:
        """After a call, work out its outputs on the host, and correct what it read."""
        name = call.operator.short_name
        if name == "lift_fresh" and call.result.is_cuda and call.result.nbytes <= _MOST_FLOATS:
            self._keep(call.result, call.result.cpu())  # The card keeps a small copy's bytes.
        if not call.operator.works and not name.startswith(("empty", "new_empty")):
            return
        outputs = [*call.written, *call.made, *call.inputs * call.operator.is_collective]
        if on_card := [x for x in outputs if x.is_cuda]:
            for storage in (x.untyped_storage() for x in call.written):
                self._writes[storage] = self._writes.get(storage, 0) + 1
            if not (all(map(_is_small, on_card)) and self._compute(call)):
                for tensor in on_card:
                    self._copies.pop(tensor.untyped_storage(), None)
        elif any(x.is_cuda for x in call.inputs) and (outputs or name in _SCALAR_READS):
            self._read(call, outputs)

    def _compute(self, call: Call) -> bool:
        if (answer := _if_finite(call)) is not None:
            self._keep(call.result, torch.tensor(answer))
            return True
        if (found := self._on_host(call)) is None:
            return False
        for tensor, value in zip(call.made, found.made, strict=True):
            if tensor.is_cuda:
                self._keep(tensor, value)
        return True

    def _on_host(self, call: Call) -> Call | None:
        random = torch.Tag.nondeterministic_seeded in call.operator.tags
        known = all(
            not x.requires_grad and (not x.is_cuda or x.untyped_storage() in self._copies)
            for x in call.inputs
        )
        if known and not random and call.operator.name.startswith("aten::"):
            with suppress(RuntimeError, IndexError):  # The host may lack its kernel.
                twin = Call(call.function, *tree_map(self._copy, (call.arguments, call.keywords)))
                twin.run()
                return twin
        return None

    def _copy(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not (isinstance(value, Tensor) and value.is_cuda):
            return value
        storage, layout = self._copies[value.untyped_storage()], (value.shape, value.stride())
        empty = torch.empty(0, dtype=value.dtype, device="cpu")
        return empty.set_(storage, value.storage_offset(), *layout)

    def _keep(self, tensor: Tensor, value: Tensor) -> None:
        storage = tensor.untyped_storage()
        room = torch.zeros(storage.nbytes(), dtype=torch.uint8, device="cpu")
        self._copies[storage] = room.untyped_storage()
        self._copy(tensor).copy_(value)

    def _read(self, call: Call, outputs: list[Tensor]) -> None:
        if twin := self._on_host(call):
            for tensor, value in zip(call.made, twin.made, strict=True):
                tensor.copy_(value)
            call.result = call.result if outputs else twin.result
            return
        if called_by_engine():
            return
        if isinstance(call.result, bool):
            self._refuse("branches on a value that the model computes")
        self.unknown_reads[str(self._places.here())] = None
        for tensor in outputs:
            tensor.fill_(self._stand_in(tensor.is_floating_point()))
        if not outputs:
            call.result = self._stand_in(isinstance(call.result, float))

    def _stand_in(self, is_float: bool) -> float:
        choices = (_OTHER_FLOATS if is_float else _OTHER_INTEGERS) if self._others else (1,)
        value = choices[self._step % len(choices)]
        return float(value) if is_float else value

    def _refuse(self, deed: str) -> None:
        if not called_by_engine():
            self.refusal = self.refusal or HwbenchError(
                f"it can't be counted: {self._places.here()} {deed}, and a simulated GPU computes "
                "no values. Count it on the CPU, time it, or use a form of fixed size such as "
                "torch.where"
            )
            raise self.refusal


def _is_small(tensor: Tensor) -> bool:
    most = _MOST_FLOATS if tensor.is_floating_point() else _MOST_INTEGERS
    return tensor.untyped_storage().nbytes() <= most * tensor.element_size()


def _is_data_dependent(call: Call) -> bool:
    name, named = call.operator.short_name, call.named
    if name in _INDEXING:
        given = [x for x in named["indices"] if x is not None]
        masks = [x for x in given if x.is_cuda and x.dtype in (torch.bool, torch.uint8)]
        # One number put under one mask is a masked_fill.
        value = named.get("values")
        fills = value is not None and value.is_cpu and value.numel() == 1 and len(given) == 1
        return bool(masks) and not (fills and not named.get("accumulate"))
    dynamic = torch.Tag.dynamic_output_shape in call.operator.tags
    return dynamic and named.get("output_size") is None


def _if_finite(call: Call) -> bool | None:
    """The answer to a test for NaN or infinity. A run that is worth counting has neither."""
    name, arguments = call.operator.short_name, call.arguments
    if name in ("isnan", "isinf", "isposinf", "isneginf") and call.made:
        return False
    if name in ("eq", "ne") and call.made:
        one, other = arguments[:2]
        if one is other:
            return name == "eq"
        if isinstance(other, float) and math.isinf(other) and one.numel() == 1:
            return name == "ne"
    return None
