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
