"""Fine-tuning the Llama-style model with PEFT's low-rank adapters on every linear map."""

from dataclasses import replace

from peft import LoraConfig, inject_adapter_in_model

from pytest_hwbench.case import Case, Training
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.workloads import llama
from pytest_hwbench.workloads.data.order import Batch


def fine_tuning(case: Case, *, tokenizer: str, rank: int) -> Training:
    if not isinstance(rank, int) or rank < 1:
        raise HwbenchError(f"rank must be a whole number of at least 1, not {rank!r}")
    size, whole = llama.SIZES[case.scale], llama.causal_lm(case, tokenizer=tokenizer)
    adapters = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    model = inject_adapter_in_model(adapters, whole.model)
    trained = sum(x.numel() for x in model.parameters() if x.requires_grad)

    def flops(batch: Batch) -> int:
        """A frozen weight needs no gradient, and neither does the first layer's input."""
        samples, length = batch["input_ids"].shape
        frozen = size.layers * size.layer_weights + size.hidden * size.vocabulary
        first_maps = size.hidden * (size.hidden + 2 * size.key_width + 3 * rank)
        attention = 12 * size.layers * length * size.hidden
        return samples * length * (4 * frozen + 6 * trained - 2 * first_maps + attention)

    return replace(whole, model=model, flops=flops)
