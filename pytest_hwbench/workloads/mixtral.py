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
from pytest_hwbench.workloads.gpt2 import block_training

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
    met = replace(size, feed_forward=CHOSEN * size.feed_forward)
    outputs = size.vocabulary + size.layers * EXPERTS  # Each router is one more small map.
    return block_training(case, model, stream, met, outputs)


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
