"""Factories for the counting tests. One function builds them all, so they share a fork server."""

import itertools

from pytest_hwbench import Operation, Training

WIDTH, HEADS, LENGTH, BLOCKS = 64, 2, 32, 3


def build(case, name="transformer", **arguments):
    return globals()[name](case, **arguments)


def transformer(case, fault=None):
    import torch
    from torch import nn
    from torch.nn import functional
    from torch.nn.attention import SDPBackend, sdpa_kernel

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

        def forward(self, x):
            q, k, v = self.qkv(x).view(len(x), LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
            backend = SDPBackend.MATH if fault == "math" else SDPBackend.FLASH_ATTENTION
            with sdpa_kernel(backend):
                mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            return mixed.transpose(1, 2).flatten(2)

    class Block(nn.Module):
        def __init__(self, index):
            super().__init__()
            self.index, self.attention, self.mlp = index, Attention(), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            x = x + self.attention(x)
            if fault == "copy" and self.index == 1:
                x = x.clone()
            if fault == "upcast":
                x = x.double().float()
            if fault == "checkpoint":
                return torch.utils.checkpoint.checkpoint(self.deep, x, use_reentrant=False)
            return self.deep(x)

        def deep(self, x):
            return x + self.mlp(self.mlp(x).tanh().sin().cos())

    model = nn.Sequential(*map(Block, range(BLOCKS)))
    seen = []

    def loss(wrapped, batch):
        if fault == "no_sync":
            wrapped.require_backward_grad_sync = True
        value = wrapped(batch["x"]).float().square().mean(-1)
        if fault == "mask":
            value = value[value > 0]
        if fault == "nonzero":
            seen.append(value.nonzero())
        if fault == "swallowed":
            try:
                value = value[value > 0]
            except Exception:
                seen.append(None)
        value = value.mean()
        if fault == "item":
            seen.append(value.item())
        if fault == "synchronize":
            torch.cuda.synchronize()
        if fault == "branch" and value > 3:
            value = value / 2
        if fault == "branch_on_item" and value.item() > 3:
            value = value / 2
        if fault == "finite":
            assert torch.isfinite(value)
            assert not torch.isnan(value)
        if fault == "lengths":
            assert (batch["lengths"] - 1).max().item() == 6
            assert not batch["lengths"].eq(7).all()
            assert torch.tensor([4, 5], device="cuda").sum().tolist() == 9
        return value

    x = torch.randn(1, LENGTH, WIDTH).repeat(case.batch_size, 1, 1)
    batch = {"x": x, "lengths": torch.tensor([3, 7])}
    return Training(
        model=model,
        batches=itertools.repeat(batch),
        loss=loss,
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.01),
    )


def product(case, side=256, infer=False):
    import torch

    run = torch.inference_mode(infer)(torch.nn.functional.linear)
    return Operation(run=run, inputs=(torch.ones(side, side), torch.ones(side, side)))


def recipe(case, step):
    """One linear layer, and a `step` of this module that goes from its output to a loss."""
    import torch

    model = torch.nn.ModuleDict({"first": torch.nn.Linear(WIDTH, WIDTH)})
    extra = globals()[step](torch, model)
    batch = {"x": torch.ones(LENGTH, WIDTH), "labels": torch.arange(LENGTH) % 4 - 1}
    return Training(
        model=model,
        batches=itertools.repeat(batch),
        loss=lambda _, batch: extra(model.first(batch["x"]), batch["labels"]).float().mean(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.01),
    )


def labelled(torch, model):
    """A mask that follows from the batch, as in TRL's loss."""
    head = model["head"] = torch.nn.Linear(WIDTH, 10)

    def step(x, labels):
        assert labels.unique().tolist() == [-1, 0, 1, 2]
        assert len(x.masked_select(labels[:, None] == 0)) == LENGTH // 4 * WIDTH
        if not (x.abs() >= 0).all():
            raise ValueError("a check that passes in any sane run")
        if not x.isfinite().all():
            x = x.clamp(-1, 1)
        return head(x[labels >= 0])

    return step


def routed(torch, model):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = torch.nn.ModuleList(torch.nn.Linear(WIDTH, 10) for _ in range(4))

        def forward(self, x):
            chosen = x[:, :4].topk(2).indices
            return torch.cat([f(x[(chosen == n).any(1)]) for n, f in enumerate(self.experts)])

    layer = model["layer"] = Layer()
    return lambda x, labels: layer(x)


def recurrent(torch, model):
    layer = model["layer"] = torch.nn.LSTM(WIDTH, 10)
    return lambda x, labels: layer(x[:, None])[0]


def compiled_at_run_time(torch, model):
    def step(x, labels):
        return x.float().erfinv().erfc().lgamma().digamma().prod(0).cfloat().abs()

    return step


def scattered(torch, model):
    """The backward pass reads a size, at an address that some large number has had."""
    mask = torch.tensor([True, False, True, False], device="cuda")

    def step(x, labels):
        y = x.new_zeros(4).masked_scatter(mask, x.flatten()[:2])
        [torch.tensor([2**30], dtype=torch.int32).cuda() for _ in range(64)]
        return x + y.sum()

    return step


def solved(torch, model):
    def step(x, labels):
        square = x.float()[:, :LENGTH]
        return torch.fft.rfft(torch.linalg.eigh(square).eigenvalues).abs()

    return step


def sparse(torch, model):
    matrix = torch.eye(LENGTH).to_sparse_csr().cuda()
    return lambda x, labels: matrix @ x.detach().float() + x


def graphed(torch, model):
    graph, square = torch.cuda.CUDAGraph(), torch.ones(16, 16, device="cuda")
    with torch.cuda.graph(graph):
        for _ in range(50):
            square @ square

    def step(x, labels):
        graph.replay()
        return x

    return step


def custom(torch, model):
    @torch.library.custom_op("tests::squared", mutates_args=())
    def squared(x: torch.Tensor) -> torch.Tensor:
        return x @ x.T

    return lambda x, labels: x + squared(x.detach()).sum()


def unsupported(torch, model):
    matrix = torch.eye(4).to_sparse_csr().cuda()
    return lambda x, labels: x + (matrix @ matrix).values().sum()


def summed(torch, model):
    def step(x, labels):
        length = torch.tensor(5, device=x.device)
        torch.distributed.all_reduce(length)
        assert length.item() == 5 * torch.distributed.get_world_size()
        return x

    return step


def embedded(torch, model):
    table = model["table"] = torch.nn.Embedding(100, WIDTH)
    return lambda x, labels: x + table(labels.abs().repeat(200, 1))


def pinned(torch, model, pins=True):
    data = torch.ones(2**16, pin_memory=pins)
    return lambda x, labels: x + data.to("cuda", non_blocking=True).sum()


def pageable(torch, model):
    return pinned(torch, model, pins=False)


def in_tf32(torch, model, precision="high"):
    torch.set_float32_matmul_precision(precision)
    return lambda x, labels: x


def in_fp32(torch, model):
    return in_tf32(torch, model, "highest")
