"""Values on a simulated card, which computes none.

Small tensors that follow from the batch alone, such as masks and lengths, are also computed on the
host, so a library that looks at one takes its real path. Code that needs any other value is
refused, or gets a stand-in whose effect on the work is checked by a second launch.
"""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_map_only

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.worker.backend import Backend
from pytest_hwbench.worker.counting import guards
from pytest_hwbench.worker.counting.arithmetic import grouped_dimension
from pytest_hwbench.worker.counting.known import MOST_KEPT_BYTES, Known, is_small
from pytest_hwbench.worker.counting.operators import Call, parts, tensors
from pytest_hwbench.worker.counting.places import Places, called_by_engine, caller

# A threshold on a loss or a norm is likely to lie between 1 and one of these.
_OTHER_FLOATS = (500.0, 1e-6, 20.0, 0.01, 3.0, 0.3)
_OTHER_INTEGERS = (2, 0, 3)
_SCALAR_READS = ("_local_scalar_dense", "allclose", "equal", "is_nonzero", "item")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_READS_ITS_INPUTS = "ctc_loss|grouped_mm"
_MAKES_SPARSE = "_to_sparse|_coalesce$|_sparse_sparse_matmul"
_CHOOSES = ("argmax", "max", "sort", "topk")
_MOST_EXPERTS = 1024
_CARRIES_VALUES = "all_?reduce|all_?gather|broadcast"
_SUMMED_TYPES = (torch.int32, torch.int64, torch.float32, torch.float64)


class Values:
    """Follows the values that can be known, and stands in for the others."""

    def __init__(
        self,
        backend: Backend,
        places: Places,
        uncounted: Callable[[], AbstractContextManager[Any]],
        *,
        others: bool,
    ) -> None:
        """What is launched inside `uncounted` is no part of the step."""
        self.known = Known()
        self.refusal: HwbenchError | None = None
        """Kept, since the code under test may swallow it."""
        self.unknown_reads: dict[str, None] = {}
        self.assumptions: dict[str, None] = {}
        self._backend = backend
        self._places = places
        self._uncounted = uncounted
        self._others = others
        self._step = 0
        self._writes: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()

    def end_step(self) -> None:
        self._step += 1

    def writes(self, tensor: Tensor) -> int:
        """How often a tensor's memory has been written."""
        return self._writes.get(tensor.untyped_storage(), 0)

    def run(self, call: Call) -> int:
        """Make a call. Return how often a real card would have been asked for a result's size."""
        name, sizes_read = call.operator.short_name, 0
        if not any(x.is_cuda for x in call.inputs):
            call.run()
        elif name in _INDEXING and (masks := _masks(call)):
            self._run_with_masks(call, masks)
            sizes_read = len(masks)
        elif _has_size_from_values(call):
            with self._uncounted():
                self._run_on_host(call)
            return 1
        elif call.operator.is_collective and re.search(_CARRIES_VALUES, name):
            self._run_collective(call)
            return 0
        elif re.search(_READS_ITS_INPUTS, name):
            with self._uncounted():
                self._upload(call)
            call.run()
        else:
            self._backend.hide_values(not (name in _SCALAR_READS or "copy" in name))
            try:
                call.run()
            finally:
                self._backend.hide_values(False)
        with self._uncounted():
            self._follow(call)
        return sizes_read

    def refuse(self, reason: str) -> NoReturn:
        message = f"it can't be counted: {self._places.asking()} {reason}"
        self.refusal = self.refusal or HwbenchError(message)
        raise self.refusal

    def _run_with_masks(self, call: Call, masks: list[Tensor]) -> None:
        """torch would turn each mask into indices, so only their number matters."""
        if not all(mask in self.known for mask in masks):
            return self._run_unless_refused(call)
        indices: list[Tensor | None] = []
        for index in call.named["indices"]:
            if any(index is mask for mask in masks):
                count = int(self.known.get(index).count_nonzero())  # type: ignore[union-attr]
                indices += torch.empty(index.dim(), count, dtype=torch.long, device=index.device)
            else:
                indices.append(index)
        return call.run((call.arguments[0], indices, *call.arguments[2:]))

    def _run_on_host(self, call: Call) -> None:
        name, needed = call.operator.short_name, call.inputs
        if name == "masked_select":
            needed = [call.named["mask"]]
        elif name == "bincount" or call.arguments[0].layout is not torch.strided:
            needed = [x for x in call.inputs if not x.is_floating_point()]
        twin = None if call.written else self.known.on_host(call, needed)
        if twin is None:
            return self._run_unless_refused(call)
        device = next(x.device for x in call.inputs if x.is_cuda)
        call.finish(tree_map_only(Tensor, lambda x: x.to(device), twin.result))
        is_exact = all(x in self.known for x in call.inputs)
        for tensor, value in zip(call.made, tensors([twin.result]), strict=True):
            is_index = name != "masked_select" and not tensor.is_floating_point()
            if is_small(tensor) and (is_exact or is_index):
                self.known.keep(tensor, value)
        return None

    def _run_unless_refused(self, call: Call) -> None:
        self._refuse(f"calls {call.operator.name}, whose size depends on a tensor's values")
        call.run()

    def _run_collective(self, call: Call) -> None:
        """The simulated NCCL takes it that every rank sent what this one did."""
        sent = list(tensors([x for key, x in call.named.items() if "output" not in key]))
        is_known = all(
            x in self.known and x.is_contiguous() and x.dtype in _SUMMED_TYPES for x in sent
        )
        with self._uncounted():
            self.known.upload(sent if is_known else [])
        call.run()
        received = [x for x in [*call.inputs, *call.made] if x.is_cuda]
        self.known.forget(received)
        if is_known and all(x.untyped_storage().nbytes() <= MOST_KEPT_BYTES for x in received):
            with self._uncounted():
                for tensor in received:
                    self.known.keep(tensor, tensor.cpu())

    def _upload(self, call: Call) -> None:
        offsets = call.named.get("offs")
        if offsets is not None and offsets not in self.known:
            left, right = call.arguments[:2]
            sizes = left.shape[-2], right.shape[-1], left.shape[-1]
            shares = torch.arange(1, len(offsets) + 1, device="cpu")
            self.known.keep(offsets, shares * sizes[grouped_dimension(left, right)] // len(offsets))
            self._assume_even_routing()
        self.known.upload([x for x in call.inputs if not x.is_floating_point()])

    def _follow(self, call: Call) -> None:
        """After a call, work out its outputs on the host, and correct what it read."""
        name = call.operator.short_name
        if name == "lift_fresh" and call.result.is_cuda and call.result.nbytes <= MOST_KEPT_BYTES:
            self.known.keep(call.result, call.result.cpu())
        if not call.operator.works and not name.startswith(("empty", "new_empty")):
            return
        outputs = [*call.written, *call.made, *call.inputs * call.operator.is_collective]
        if on_card := [x for x in outputs if x.is_cuda]:
            for storage in (x.untyped_storage() for x in call.written):
                self._writes[storage] = self._writes.get(storage, 0) + 1
            if not (all(map(is_small, on_card)) and self._compute(call)):
                self.known.forget(on_card)
                self._follow_part(call)
        elif any(x.is_cuda for x in call.inputs) and (outputs or name in _SCALAR_READS):
            self._read(call, outputs)

    def _compute(self, call: Call) -> bool:
        if (answer := guards.usual_answer(call)) is not None:
            self.known.keep(call.result, torch.tensor(answer, device="cpu"))
            return True
        if (twin := self.known.on_host(call)) is None or len(twin.made) != len(call.made):
            return False
        for tensor, value in zip(call.made, twin.made, strict=True):
            if tensor.is_cuda and tensor.shape == value.shape:
                self.known.keep(tensor, value)
        return True

    def _follow_part(self, call: Call) -> None:
        """Some indices can be known though the values beside them are not."""
        name, source = call.operator.short_name, next(iter(call.arguments), None)
        if not (isinstance(source, Tensor) and call.made):
            return
        if name in ("_to_copy", "clone") and source.layout is not torch.strided:
            for index, copy in zip(parts(source)[:-1], call.made, strict=False):
                if (value := self.known.get(index)) is not None and is_small(copy):
                    self.known.keep(copy, value)
        elif name in _CHOOSES and source.dim() > 1 and source.is_floating_point():
            self._route_evenly(call, source, call.made[-1])

    def _route_evenly(self, call: Call, scores: Tensor, chosen: Tensor) -> None:
        experts, along = scores.shape[-1], call.named.get("dim", -1)
        is_choice = chosen.dtype is torch.long and chosen.dim() and is_small(chosen)
        if not (is_choice and along in (-1, scores.dim() - 1) and 1 < experts <= _MOST_EXPERTS):
            return
        if self._places.is_among_experts():
            tokens = torch.arange(scores.numel() // experts, device="cpu")[:, None]
            each = chosen.numel() // max(1, len(tokens))
            first = tokens * (each if each < experts else 1)
            turns = (first + torch.arange(each, device="cpu")) % experts
            self.known.keep(chosen, turns.view(chosen.shape))
            self._assume_even_routing()

    def _assume_even_routing(self) -> None:
        self.assumptions["tokens are taken to be routed evenly among the experts"] = None

    def _read(self, call: Call, outputs: list[Tensor]) -> None:
        if twin := self.known.on_host(call):
            for tensor, value in zip(call.made, twin.made, strict=True):
                tensor.copy_(value)
            call.result = call.result if outputs else twin.result
            return
        if called_by_engine():
            return
        if isinstance(call.result, bool):
            frame = caller()
            call.result = frame and guards.passing_answer(frame.f_code.co_filename, frame.f_lineno)
            if call.result is None:
                self._refuse("branches on a value that the model computes")
            return
        self.unknown_reads[self._places.asking()] = None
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
            self.refuse(
                f"{deed}, and a simulated GPU computes no values. Count it on the CPU, time it, or "
                "use a form of fixed size such as torch.where"
            )


def _masks(call: Call) -> list[Tensor]:
    named = call.named
    given = [x for x in named["indices"] if x is not None]
    # One number put under one mask is a masked_fill.
    value = named.get("values")
    fills = value is not None and value.is_cpu and value.numel() == 1 and len(given) == 1
    if fills and not named.get("accumulate"):
        return []
    return [x for x in given if x.is_cuda and x.dtype in (torch.bool, torch.uint8)]


def _has_size_from_values(call: Call) -> bool:
    name = call.operator.short_name
    if name in _INDEXING or re.search(_READS_ITS_INPUTS, name):
        return False
    dynamic = torch.Tag.dynamic_output_shape in call.operator.tags or re.match(_MAKES_SPARSE, name)
    return bool(dynamic) and call.named.get("output_size") is None
