"""What one call of an operator reads, writes, computes and sends."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

_NO_WORK = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "is_pinned", "is_same_size", "record_stream", "resize_", "set_"),
    *("_reinterpret_tensor", "_wrap_tensor_autograd", "wait_tensor"),
}
_OVERWRITING = {"bernoulli_", "copy_", "fill_", "normal_", "random_", "uniform_", "zero_"}
_OVERWRITING |= {"_foreach_copy_", "_foreach_zero_"}
_GATHERING = {"embedding", "gather", "index", "index_select", "nll_loss_forward", "take"}
_SCATTERING = {"_index_put_impl_", "index_add_", "index_copy_", "index_put_"}
_SCATTERING |= {"scatter_", "scatter_add_"}
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")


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

    @property
    def works(self) -> bool:
        return not (self.is_view or self.short_name in _NO_WORK)


@cache
def describe(function: Any) -> Operator:
    if not isinstance(function, torch._ops.OpOverload):  # It takes functions as arguments.
        name = function.name()
        return Operator(name, name, (), frozenset(), False, False, frozenset())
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

    def run(self) -> None:
        self.result = self.function(*self.arguments, **self.keywords)
        given = set(map(id, self.inputs))
        self.made = [x for x in tensors([self.result]) if id(x) not in given]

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
        return 2 * (read - written) if name in _SCATTERING else read + written + made

    def flops(self) -> int:
        """Those of matrix products, convolutions and attention, as for MFU."""
        name = self.operator.short_name
        if name.startswith("_scaled_dot_product") and "value" in self.named:
            # torch's own formula adds what a fused backward pass computes again, and has no CPU.
            query, key, value = (self.named[x].shape for x in ("query", "key", "value"))
            forward = 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
            return int(forward * (2 if "backward" in name else 1))
        formula = flop_registry.get(getattr(self.function, "overloadpacket", self.function))
        keywords = {k: v for k, v in self.keywords.items() if k not in self.operator.written}
        return int(formula(*self.arguments, **keywords, out_val=self.result)) if formula else 0

    def collective_bytes(self) -> int:
        """The size of the whole array, as nccl-tests counts it."""
        if not self.operator.is_collective or "barrier" in self.operator.short_name:
            return 0
        return max(_bytes(tensors([x])) for x in [*self.named.values(), self.made])


def tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            if value.layout is torch.strided and not value.is_nested:
                yield value
        elif isinstance(value, list | tuple):
            yield from tensors(value)


def size_in_bytes(tensor: Tensor) -> int:
    """An expanded tensor's repeats take no room."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor.nbytes
    sizes = (size for size, stride in zip(tensor.shape, strides, strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


def _bytes(among: Any) -> int:
    return sum(map(size_in_bytes, among))
