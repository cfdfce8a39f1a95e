"""The rules for FLOPs, against a count that owes them nothing.

A product of ones sums to the number of its multiplications, and so does each of its gradients.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_hwbench.worker.counting import arithmetic
from pytest_hwbench.worker.counting.operators import Call


class Counted(TorchDispatchMode):
    flops = moved = 0

    def __init__(self):
        super().__init__()
        self.named = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        call = Call(function, arguments, keywords or {})
        call.run()
        products = arithmetic.products(call, lambda tensor: tensor)
        self.flops += sum(each.flops for each in products or ())
        self.moved += call.operator.works and call.bytes_moved()
        self.named += [call.operator.name] * (products is None)
        return call.result


def counted_and_true(product, shapes, wanted):
    factors = [torch.ones(x, requires_grad=y) for x, y in zip(shapes, wanted, strict=True)]
    with Counted() as counted:
        result = product(*factors)
        if any(wanted):
            result.backward(torch.ones_like(result))
    sums = [result.sum(), *(x.grad.sum() for x in factors if x.requires_grad)]
    return counted.flops, 2 * sum(sums).item()


sizes = st.integers(1, 3)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.data(), sizes, sizes, st.booleans(), st.tuples(st.booleans(), st.booleans()))
def test_convolutions(data, dimensions, groups, transposed, wanted):
    batch, inputs, outputs, window, stride, dilation = (data.draw(sizes) for _ in range(6))
    convolve = getattr(functional, f"conv{'_transpose' * transposed}{dimensions}d")
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    shapes = (batch, groups * inputs, *[8] * dimensions), (*channels, *[window] * dimensions)
    how = {"stride": stride, "dilation": dilation, "groups": groups}
    counted, true = counted_and_true(lambda x, w: convolve(x, w, **how), shapes, wanted)
    assert counted == true


@pytest.mark.parametrize(
    ("product", "shapes"),
    [
        (torch.matmul, [(3, 5), (5, 7)]),
        (torch.matmul, [(2, 1, 3, 5), (4, 5, 7)]),
        (torch.mv, [(3, 5), (5,)]),
        (torch.dot, [(5,), (5,)]),
        (lambda a, b: torch.zeros(3, 7).addmm_(a, b), [(3, 5), (5, 7)]),
        (lambda a, b: torch.zeros(3, 7).addbmm(a, b), [(2, 3, 5), (2, 5, 7)]),
        (lambda a, b: torch.zeros(3).addmv(a, b), [(3, 5), (5,)]),
        (lambda a, b: torch.sparse.mm(a.triu().to_sparse(), b), [(3, 5), (5, 7)]),
        (lambda a, b: a.triu().to_sparse_csr() @ b, [(3, 5), (5, 7)]),
        (lambda a, b, w: functional.bilinear(a, b, w), [(2, 3), (2, 5), (7, 3, 5)]),
        (lambda a, b: torch._grouped_mm(a, b), [(2, 8, 16), (2, 16, 4)]),
        (lambda a, b: torch._grouped_mm(a, b, torch.tensor([3, 8]).int()), [(8, 16), (2, 16, 4)]),
        (lambda a, b: torch._grouped_mm(a, b, torch.tensor([4, 16]).int()), [(8, 16), (16, 4)]),
    ],
)
def test_products(product, shapes):
    counted, true = counted_and_true(product, shapes, [False] * len(shapes))
    assert counted == true > 0


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_a_fused_recurrent_layer_has_the_flops_of_its_products(layer):
    model = layer(6, 10, num_layers=2, bidirectional=True)
    with Counted() as counted:
        model(torch.ones(5, 3, 6))
    assert counted.flops == 2 * 15 * sum(x.numel() for x in model.parameters() if x.dim() == 2)


def test_attention_over_packed_sequences_counts_each_alone():
    packed, starts = torch.ones(10, 2, 8), torch.tensor([0, 3, 10])
    named = dict.fromkeys(["query", "key", "value"], packed)
    named |= {"cu_seq_q": starts, "cu_seq_k": starts, "max_k": 7}
    [known] = arithmetic.attention("_varlen_attn", named, lambda tensor: tensor)
    [unknown] = arithmetic.attention("_varlen_attn_backward", named, lambda tensor: None)
    assert (known.flops, unknown.flops) == (4 * 16 * (3 * 3 + 7 * 7), 8 * 16 * 10 * 7)


def test_a_bag_of_embeddings_moves_its_rows_and_not_its_table():
    table, rows = torch.zeros(100_000, 16), torch.zeros(4, 5, dtype=torch.long)
    with Counted() as counted:
        functional.embedding_bag(rows, table, mode="sum")
    assert 20 * 64 <= counted.moved < 2 * 20 * 64


def test_heavy_operators_with_no_rule_are_named():
    with Counted() as counted:
        torch.fft.rfft(torch.linalg.eigh(torch.eye(4)).eigenvectors).abs().lgamma().cummax(0)
    assert counted.named == ["aten::_linalg_eigh", "aten::_fft_r2c"]
