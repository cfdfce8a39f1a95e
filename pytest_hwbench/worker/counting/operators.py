"""What one call of an operator reads, writes, computes and sends."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

_NO_WORK = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "is_pinned", "is_same_size", "record_stream", "resize_", "set_"),
    *("_reinterpret_tensor", "_wrap_tensor_autograd", "wait_tensor"),
}
_OVERWRITING = {"bernoulli_", "copy_", "fill_", "normal_", "random_", "uniform_", "zero_"}
_OVERWRITING |= {"_foreach_copy_", "_foreach_zero_"}
_GATHERING = {"embedding", "gather", "index", "index_select", "nll_loss_forward", "take"}
_SCATTERING = {"_index_put_impl_", "index_add_", "index_copy_", "index_put_"}
_SCATTERING |= {"index_reduce_", "put_", "scatter_", "scatter_add_", "scatter_reduce_"}
_BAGS = ("_embedding_bag", "_embedding_bag_forward_only")
# Their backward passes take the forward pass's input only for its shape.
_SHAPE_ONLY = r"(nll_loss(2d)?|\w*pool\dd\w*|\w+_pad\dd)_backward"
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_TORCHS_OWN = ("aten", "fsdp", "inductor", "prim", "prims", "profiler", "torch_attn", *_COLLECTIVES)


@dataclass(frozen=True)
class Operator:
    """What an operator's schema says of all its calls."""

    name: str
    short_name: str
    arguments: tuple[str, ...]
    written: frozenset[str]
    is_view: bool
    is_collective: bool
    tags: frozenset[Any]
    is_foreign: bool = False
    """Whether another library has defined it."""

    @property
    def works(self) -> bool:
        return not (self.is_view or self.short_name in _NO_WORK)


@cache
def describe(function: Any) -> Operator:
    if not isinstance(function, torch._ops.OpOverload):  # It takes functions as arguments.
        name = function.name()
        arguments = ("query", "key", "value") if name.startswith("flex_attention") else ()
        return Operator(name, name, arguments, frozenset(), False, False, frozenset())
    schema, tags = function._schema, frozenset(function.tags)
    return Operator(
        name=schema.name,
        short_name=schema.name.partition("::")[2],
        arguments=tuple(x.name for x in schema.arguments),
        written=frozenset(
            x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write
        ),
        is_view=function.is_view or torch.Tag.inplace_view in tags or function.namespace == "prim",
        is_collective=function.namespace in _COLLECTIVES,
        tags=tags,
        is_foreign=function.namespace not in _TORCHS_OWN,
    )


class Call:
    """One call of an operator, with its tensors."""

    def __init__(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> None:
        self.function, self.arguments, self.keywords = function, arguments, keywords
        self.operator = operator = describe(function)
        self.named = dict(zip(operator.arguments, arguments, strict=False)) | keywords
        self.inputs = list(tensors([arguments, list(keywords.values())]))
        self.written = list(tensors([self.named.get(name) for name in operator.written]))
        self.result: Any = None
        self.made: list[Tensor] = []
        """The tensors that it returned, other than those that it was given."""

    def run(self, arguments: Any = None) -> None:
        """Other `arguments` must ask for the same work."""
        self.finish(self.function(*(arguments or self.arguments), **self.keywords))

    def finish(self, result: Any) -> None:
        self.result = result
        given = set(map(id, self.inputs))
        self.made = [x for x in tensors([result]) if id(x) not in given]

    @property
    def factor(self) -> Tensor:
        """An input that has the type in which its arithmetic is done."""
        named = (self.named.get(name) for name in ("query", "input", "mat1", "batch1", "self"))
        return next((x for x in named if isinstance(x, Tensor)), self.inputs[0])

    def uploaded(self) -> list[Tensor]:
        """What it copies from the host. A scalar goes to a kernel as an argument."""
        if not any(x.is_cuda for x in [*self.written, *self.made]):
            return []
        is_copy = self.operator.short_name in ("_to_copy", "copy_")
        return [x for x in self.inputs if x.is_cpu and x.numel() and (is_copy or x.dim())]

    def bytes_moved(self) -> int:
        """As if each element were read or written once, and no cache kept any."""
        name, written, made = self.operator.short_name, _bytes(self.written), _bytes(self.made)
        read = _bytes(self.inputs)
        if name.endswith("_like") or name.startswith("new_"):
            return made
        if name in _OVERWRITING or "out" in self.operator.written:
            return read + made
        if name in _GATHERING:
            return _bytes(self.inputs[1:]) + 2 * made
        if name in _BAGS:
            table, indices = self.inputs[:2]
            return _bytes(self.inputs[1:]) + indices.numel() * _row_bytes(table) + made
        if name == "_embedding_bag_per_sample_weights_backward":
            table, indices = self.inputs[1:3]
            return read - size_in_bytes(table) + indices.numel() * _row_bytes(table) + made
        if name == "embedding_renorm_":
            table, indices = self.inputs
            return size_in_bytes(indices) + 2 * indices.numel() * _row_bytes(table)
        if re.fullmatch(_SHAPE_ONLY, name):
            return read - size_in_bytes(self.named["self"]) + made
        return 2 * (read - written) if name in _SCATTERING else read + written + made

    def collective_bytes(self) -> int:
        """The size of the whole array, as nccl-tests counts it."""
        if not self.operator.is_collective or "barrier" in self.operator.short_name:
            return 0
        return max(_bytes(tensors([x])) for x in [*self.named.values(), self.made])


def tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield from parts(value)
        elif isinstance(value, list | tuple):
            yield from tensors(value)


def parts(tensor: Tensor) -> list[Tensor]:
    """A sparse tensor is its indices, and then its values."""
    if tensor.layout is torch.strided:
        return [] if tensor.is_nested else [tensor]
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def size_in_bytes(tensor: Tensor) -> int:
    """An expanded tensor's repeats take no room."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor.nbytes
    sizes = (size for size, stride in zip(tensor.shape, strides, strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


def _row_bytes(table: Tensor) -> int:
    return table.shape[-1] * table.element_size()


def _bytes(among: Any) -> int:
    return sum(map(size_in_bytes, among))
