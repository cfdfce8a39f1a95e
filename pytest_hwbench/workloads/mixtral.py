"""A Mixtral-style model: the Llama-style one, whose feed-forward layers are eight experts each."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers import MixtralForCausalLM
from transformers.integrations.moe import ExpertsInterface
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from pytest_hwbench.case import Case, Training
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.workloads import llama
from pytest_hwbench.workloads.data.order import Batch
from pytest_hwbench.workloads.gpt2 import block_loss
from pytest_hwbench.workloads.optimizers import adamw
from pytest_hwbench.workloads.transformer import MAX_GRAD_NORM

EXPERTS, CHOSEN = 8, 2
# A token meets as many weights in a layer as it does in the Llama-style model.
SIZES = {
    scale: replace(size, feed_forward=size.feed_forward // CHOSEN, layers=min(size.layers, 12))
    for scale, size in llama.SIZES.items()
}


def causal_lm(case: Case, *, tokenizer: str) -> Training:
    if case.static_shapes:
        raise HwbenchError(f"the experts' batches vary, so {case.device} would compile every step")
    size = SIZES[case.scale]
    stream = llama.blocks(case, size, size.length, tokenizer)
    routing = {"num_local_experts": EXPERTS, "num_experts_per_tok": CHOSEN}
    model = llama.built(MixtralForCausalLM, size, routing)
    ExpertsInterface.register("each_in_turn", _each_in_turn)
    model.set_experts_implementation("each_in_turn")

    def flops(batch: Batch) -> int:
        samples, length = batch["input_ids"].shape
        met = replace(size, feed_forward=CHOSEN * size.feed_forward)
        outputs = size.vocabulary + size.layers * EXPERTS
        return samples * (met.layer_flops(length) + size.projection_flops(length, outputs))

    return Training(
        model=model,
        batches=stream.batches,
        loss=block_loss,
        optimizer=adamw(case, size.learning_rate),
        max_grad_norm=MAX_GRAD_NORM,
        flops=flops,
        epoch_samples=stream.epoch_samples,
        notes=stream.notes,
    )


def _each_in_turn(experts: MixtralExperts, hidden: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
    """Sort the tokens by expert, and call every expert, even one that gets none.

    transformers' grouped product ignores autocast. Its loop skips idle experts, so on a simulated
    card, which routes nothing, it would take no memory and give DDP no gradients.
    """
    owners, order = chosen.flatten().sort()
    starts = torch.searchsorted(owners, torch.arange(1, EXPERTS, device=owners.device))
    tokens = order // CHOSEN
    groups = hidden[tokens].tensor_split(starts.tolist())
    outputs = []
    for group, inward, outward in zip(groups, experts.gate_up_proj, experts.down_proj, strict=True):
        gate, up = linear(group, inward).chunk(2, dim=-1)
        outputs.append(linear(experts.act_fn(gate) * up, outward))
    weighted = torch.cat(outputs) * gates.flatten()[order, None]
    return torch.zeros_like(hidden).index_add_(0, tokens, weighted.to(hidden.dtype))
