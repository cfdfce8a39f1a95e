"""Sorting a call's work into the kinds of kernel whose time can be predicted."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_hwbench.worker.counting.arithmetic import Product
from pytest_hwbench.worker.counting.operators import Call, size_in_bytes, tensors
from pytest_hwbench.worker.counting.places import in_backward

_PRECISIONS = {1: "fp8", 2: "half", 4: "fp32", 8: "fp64"}
# The first that matches an operator's name gives its kind.
_KINDS = {
    "batch_norm": "batch norm",
    "(layer|group|rms)_norm_backward": "norm backward",
    "(layer|group|rms)_norm": "norm",
    "softmax": "softmax",
    "pool.*backward": "pooling backward",
    "pool": "pooling",
    "^_foreach|^_fused|^_amp|dropout|^(fill|zero)_|^(zeros|ones|full)": "elementwise",
    "^(cat|stack|roll|flip)$|pad|(slice|select)_backward|_copy_in|chunk_cat|split_with": "strided",
    "index|gather|scatter|embedding|nll_loss": "indexing",
}
_COPIES = ("_to_copy", "clone", "copy_")


class Kernel(NamedTuple):
    """One kernel's work."""

    kind: str
    bytes: int
    flops: int = 0
    precision: str = ""
    shape: tuple[int, ...] = ()


def precision_of(tensor: Tensor, operator: str) -> str:
    """That of an operator's arithmetic, on a card that has TF32."""
    width = tensor.element_size() // (2 if tensor.is_complex() else 1)
    if width != 4 or not tensor.is_cuda or re.search("attention|attn", operator):
        return _PRECISIONS.get(width, "fp64")
    library = "conv" if "conv" in operator else "rnn" if "rnn" in operator else None
    setting = getattr(torch.backends.cudnn, library) if library else torch.backends.cuda.matmul
    return "tf32" if setting.fp32_precision == "tf32" else "fp32"


def kernels(
    call: Call, products: Sequence[Product], precision: str, moved: int
) -> Iterator[Kernel]:
    """`moved` is the call's bytes."""
    name = call.operator.short_name
    if call.operator.is_collective:
        yield from _collective(call)
    elif products:
        if "convolution" in name:
            yield from _bias(call)
        for each in products:
            kind = _convolution(call, each) if each.kind == "convolution" else each.kind
            yield Kernel(kind, moved // len(products), each.flops, precision, each.shape)
    elif uploaded := call.uploaded():
        yield from (Kernel(_upload(x), size_in_bytes(x)) for x in uploaded)
    elif any(x.is_cpu for x in tensors([call.result])):
        yield Kernel("download", moved // 2)
    else:
        yield Kernel(_kind(call), moved)


def _upload(tensor: Tensor) -> str:
    return "upload" if tensor.is_pinned() else "pageable upload"


def _kind(call: Call) -> str:
    name, given = call.operator.short_name, [*call.inputs, *call.made]
    if kind := next((kind for pattern, kind in _KINDS.items() if re.search(pattern, name)), None):
        return f"nchw {kind}" if kind == "batch norm" and not _is_channels_last(given[0]) else kind
    if torch.Tag.pointwise in call.operator.tags or name in _COPIES or "_backward" in name:
        # Only tensors that are laid out alike are read and written in wide, consecutive runs.
        layouts = {_layout(x) for x in given if x.dim()}
        return "elementwise" if len(layouts) <= 1 else "strided"
    is_reduction = re.match("(sum|mean|var|std|a?max|a?min|arg|any|all|linalg_vector_norm)", name)
    return "reduction" if is_reduction else "other"


def _layout(tensor: Tensor) -> tuple[tuple[int, int], ...]:
    return tuple(x for x in zip(tensor.shape, tensor.stride(), strict=True) if x[0] > 1)


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() < 3 or tensor.stride(1) == 1


def _convolution(call: Call, product: Product) -> str:
    source, weight, groups = (call.named[x] for x in ("input", "weight", "groups"))
    is_last = _is_channels_last(source) or (_is_channels_last(weight) and weight.shape[1] > 1)
    if groups > 1 and weight.shape[1] == 1:
        kind = f"depthwise{' backward' * ('grad_output' in call.named)}"
    else:
        kind = f"{'grouped ' * (groups > 1)}convolution"
    return kind if is_last and source.dim() > 3 else f"nchw {kind}"


def _bias(call: Call) -> Iterator[Kernel]:
    """cuDNN leaves a bias and its gradient to kernels of torch's."""
    named = call.named
    if named.get("bias") is not None:
        yield Kernel("strided", 2 * size_in_bytes(call.result))
    elif named.get("output_mask", [False])[-1]:
        yield Kernel("reduction", size_in_bytes(named["grad_output"]))


def _collective(call: Call) -> Iterator[Kernel]:
    name, named = call.operator.short_name.replace("_", ""), call.named
    group: Any
    if "process_group" in named:
        group = torch.distributed.ProcessGroup.unbox(named["process_group"])
    elif isinstance(group := named.get("group_name"), str):
        group = torch.distributed.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type,attr-defined]
    if group is None or not (size := call.collective_bytes()):
        return
    # DDP starts its own in the backward pass and waits later. FSDP gives them a stream.
    has_own_stream = torch.cuda.is_initialized() and torch.cuda.current_stream().stream_id != 0
    overlaps = has_own_stream or (in_backward() and bool(named.get("async_op")))
    kind = "all-reduce" if "allreduce" in name else "collective"
    yield Kernel(f"{'overlapped ' * overlaps}{kind}", size, shape=(group.size(),))
