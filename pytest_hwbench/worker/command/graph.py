"""What a step's autograd graph says of the job: its parameters, and its precision."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from pytest_hwbench.worker.batches import named_tensors

_PRODUCTS = ("Mm", "Addmm", "Bmm", "Linear", "Matmul", "Convolution")
_PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def nodes(outputs: Any) -> Iterator[Any]:
    waiting = [tensor.grad_fn for _, tensor in named_tensors(outputs)]
    seen = set(waiting)
    for node in filter(None, waiting):
        yield node
        following = dict.fromkeys(x for x, _ in node.next_functions if x not in seen)
        seen.update(following)
        waiting.extend(following)


def leaves(outputs: Any) -> list[torch.Tensor]:
    """The parameters that get gradients or, if there are none, the plain tensors that do."""
    found = [node.variable for node in nodes(outputs) if hasattr(node, "variable")]
    return [leaf for leaf in found if isinstance(leaf, torch.nn.Parameter)] or found


def products(outputs: Any) -> tuple[str | None, bool]:
    """The precision of most matrix products and convolutions, and whether there is a convolution.

    A compiled region is one node, which shows neither.
    """
    precisions: Counter[str | None] = Counter()
    has_convolutions = False
    for node in nodes(outputs):
        name = node.name()
        if name.startswith(_PRODUCTS):
            precisions[_PRECISIONS.get(node._input_metadata[0].dtype)] += 1
            has_convolutions |= name.startswith("Convolution")
    return (precisions.most_common(1)[0][0] if precisions else None), has_convolutions
