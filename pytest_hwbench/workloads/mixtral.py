"""A Mixtral-style model: the Llama-style one, whose feed-forward layers are eight experts each."""

from dataclasses import replace

from transformers import MixtralForCausalLM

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
    # The grouped product ignores autocast, and would multiply the fp32 weights as they are.
    model.set_experts_implementation("eager")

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
