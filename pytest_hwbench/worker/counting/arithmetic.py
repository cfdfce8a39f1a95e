"""The FLOPs of matrix products, convolutions and attention, as for MFU.

torch's own formulas leave out a convolution's groups in the backward pass, add what a fused
attention kernel computes twice, and lack several operators, so these are ours.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from pytest_hwbench.worker.counting.operators import Call, parts

Read = Callable[[Tensor], Tensor | None]
"""Gives a tensor's values on the host, or None if they can't be known."""

# By an operator's name, the places of its two factors among its arguments.
_FACTORS = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm"], (0, 1)),
    **dict.fromkeys(["_scaled_mm_v2", "_weight_int4pack_mm", "_weight_int8pack_mm"], (0, 1)),
    **dict.fromkeys(["addmm", "addmv", "addbmm", "baddbmm", "_addmm_activation"], (1, 2)),
    "_sparse_addmm": (1, 2),
    "_euclidean_dist": (0, 1),
}
_GROUPED = ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
_CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward")
_RECURRENT = ("_cudnn_rnn", "_cudnn_rnn_backward", "mkldnn_rnn_layer", "mkldnn_rnn_layer_backward")
_ATTENTION = r"_scaled_dot_product|_(flash|efficient|cudnn)_attention|_varlen_attn|flex_attention"
_HEAVY = (
    r"mm(_|$)|matmul|conv(?!ert)|attention|transformer|rnn(?!_flatten)|linear(_|$)|dist|fft"
    r"|linalg(?!_vector_norm|_cross|_check)|cholesky|solve|geqrf|ormqr|affine_grid"
)


class Product(NamedTuple):
    """Some of a call's arithmetic, as one kernel would do it."""

    kind: str
    flops: int
    shape: tuple[int, ...]
    """As a batch of matrix products: their number, then m, n and k."""


def products(call: Call, read: Read) -> list[Product] | None:
    """None for an operator that has such arithmetic, or may have, and has no rule here."""
    name = call.operator.short_name.removesuffix("_")
    if name in _FACTORS:
        return _matrix_product(call, *(call.arguments[index] for index in _FACTORS[name]))
    if name in _GROUPED:
        return _grouped_product(call, read)
    if name in _CONVOLUTIONS:
        return _convolution(call)
    if name in _RECURRENT:
        return _recurrent(call)
    if name == "_trilinear":
        return _bilinear(call)
    if re.match(_ATTENTION, name):
        return attention(name, call.named, read)
    if has_formula(call):
        formula = flop_registry[call.function.overloadpacket]
        keywords = {k: v for k, v in call.keywords.items() if k not in call.operator.written}
        return [
            Product("other", int(formula(*call.arguments, **keywords, out_val=call.result)), ())
        ]
    return None if call.operator.is_foreign or re.search(_HEAVY, name) else []


def has_formula(call: Call) -> bool:
    """A library can register one for an operator of its own."""
    return getattr(call.function, "overloadpacket", None) in flop_registry


def in_generated_kernel(name: str, named: Mapping[str, Any]) -> list[Product] | None:
    """Of torch.compile's kernels, only those made from templates have such arithmetic."""
    if {"arg_Q", "arg_K", "arg_V"} <= named.keys():
        given = {"query": named["arg_Q"], "key": named["arg_K"], "value": named["arg_V"]}
        return attention("flex" + " backward" * ("arg_DO" in named), given, lambda _: None)
    if {"arg_A", "arg_B"} <= named.keys() and named["arg_A"].dim() == named["arg_B"].dim() > 1:
        *batch, m, k = named["arg_A"].shape
        return [matmul(math.prod(batch), m, named["arg_B"].shape[-1], k)]
    return [] if re.match("triton_(poi|red|per|for|unk|spl)", name) else None


def matmul(batch: int, m: int, n: int, k: int) -> Product:
    return Product("matmul", 2 * batch * m * n * k, (batch, m, n, k))


def _matrix_product(call: Call, left: Tensor, right: Tensor) -> list[Product] | None:
    *batch, m, k = left.shape if left.dim() > 1 else (1, *left.shape)
    n = call.result.shape[-1] if right.dim() > 1 else 1
    dense = matmul(math.prod(batch), m, n, k)
    sparse = [x for x in (left, right) if x.layout is not torch.strided]
    if sparse[1:]:
        return None
    if sparse:
        stored = parts(sparse[0])[-1].numel()
        return [Product("other", 2 * stored * (n if sparse[0] is left else m), ())]
    return [dense._replace(flops=dense.flops * (4 if left.is_complex() else 1))]


def _grouped_product(call: Call, read: Read) -> list[Product]:
    """One of m, n and k is divided among the groups, unless both factors are batches."""
    left, right = call.arguments[:2]
    sizes = [left.shape[-2], right.shape[-1], left.shape[-1]]
    offsets = call.named.get("offs")
    if offsets is None:
        return [matmul(len(left), *sizes)]
    divided, ends = grouped_dimension(left, right), read(offsets)
    if ends is not None and len(ends):
        sizes[divided] = int(ends[-1])
    flops, groups = 2 * math.prod(sizes), max(1, len(offsets))
    sizes[divided] = math.ceil(sizes[divided] / groups)
    return [Product("matmul", flops, (groups, *sizes))]


def grouped_dimension(left: Tensor, right: Tensor) -> int:
    """0, 1 or 2, for m, n or k."""
    return 0 if right.dim() == 3 else 1 if left.dim() == 3 else 2


def _convolution(call: Call) -> list[Product]:
    named = call.named
    source, weight, groups = named["input"], named["weight"], named["groups"]
    target = named.get("grad_output", call.result)
    if named["transposed"]:  # It is the backward pass of one from the target to the source.
        source, target = target, source
    places, window = len(target) * math.prod(target.shape[2:]), math.prod(weight.shape[2:])
    filters, channels = weight.shape[0] // groups, weight.shape[1]
    flops = 2 * places * weight.numel()
    forward = (groups, places, filters, channels * window)
    if "output_mask" not in named:
        return [Product("convolution", flops, forward)]
    source_places = len(source) * math.prod(source.shape[2:])
    reach = math.ceil(filters * window * places / max(1, source_places))
    shapes = (groups, source_places, channels, reach), (groups, filters, channels * window, places)
    return [
        Product("convolution", flops, shape)
        for shape, is_wanted in zip(shapes, named["output_mask"], strict=False)
        if is_wanted
    ]


def _recurrent(call: Call) -> list[Product]:
    """Each token meets each matrix of weights once, in each direction."""
    named = call.named
    given = named.get("weight") or [x for key, x in named.items() if key.startswith("weight")][:2]
    source, passes = named["input"], 1
    if call.operator.short_name.endswith("backward"):
        passes = 1 + named.get("output_mask", [True])[-1]
    tokens, batch = math.prod(source.shape[:-1]), named["hx" if "hx" in named else "hx_"].shape[-2]
    return [
        Product("recurrent", passes * 2 * tokens * x.numel(), (1, batch, *x.shape))
        for x in given
        if x.dim() == 2
    ]


def _bilinear(call: Call) -> list[Product]:
    shapes = []
    for tensor, added in zip(call.arguments[:3], call.arguments[3:6], strict=True):
        shape = list(tensor.shape)
        for dimension in sorted(added):
            shape.insert(dimension, 1)
        shapes.append(shape)
    return [Product("other", 2 * math.prod(torch.broadcast_shapes(*shapes)), ())]


def attention(name: str, named: Mapping[str, Any], read: Read) -> list[Product]:
    """A mask takes nothing off the FLOPs. A causal one halves the shape, as kernels skip that."""
    query, key, value = (named[each] for each in ("query", "key", "value"))
    starts = [x for k, x in named.items() if k.startswith(("cum_seq", "cu_seq")) and x is not None]
    if starts and starts[0].numel():
        sequences, heads = len(starts[0]) - 1, query.shape[-2]
        queries = query.shape[-3] // max(1, sequences)
        ours, theirs = read(starts[0]), read(starts[-1])
        if ours is None or theirs is None:
            pairs = query.shape[-3] * (named.get("max_k") or named["max_seqlen_k"])
        else:
            pairs = int((ours.diff().long() * theirs.diff().long()).sum())
        keys = pairs // max(1, query.shape[-3])
    else:
        length, across = (-3, -2) if re.match("_(flash|efficient)_attention", name) else (-2, -3)
        sequences, heads = math.prod(query.shape[:-3]), query.shape[across]
        queries, keys = query.shape[length], key.shape[length]
        pairs = sequences * queries * keys
    is_backward = "backward" in name
    flops = 2 * pairs * heads * (query.shape[-1] + value.shape[-1]) * (1 + is_backward)
    if named.get("is_causal") or named.get("custom_mask_type"):
        keys = max(1, keys - queries // 2)
    kernel = next((x for x in ("efficient", "cudnn", "flex") if x in name), "flash")
    shape = sequences * heads, queries, keys, query.shape[-1]
    return [Product(f"{kernel} attention{' backward' * is_backward}", flops, shape)]
