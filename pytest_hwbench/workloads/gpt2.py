"""GPT-2."""

from dataclasses import dataclass

from transformers import AttentionInterface, GPT2Config, GPT2LMHeadModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from pytest_hwbench.case import Case, Scale, Training
from pytest_hwbench.workloads.data.sources import WIKITEXT_103
from pytest_hwbench.workloads.data.text import text_batches
from pytest_hwbench.workloads.optimizers import adamw
from pytest_hwbench.workloads.transformer import MAX_GRAD_NORM, TransformerSize, dropout_or

# Under the name "sdpa", transformers looks for packed sequences in every forward pass: a host
# sync when eager, and a dense mask that rules out the flash kernel when compiled. It builds no
# mask for a name without a mask function, and SDPA is then called with `is_causal=True`.
UNMASKED_SDPA = "hwbench_unmasked"


@dataclass(frozen=True, kw_only=True)
class Size(TransformerSize):
    vocabulary: int = 50257
    length: int = 1024


SIZES: dict[Scale, Size] = {
    "small": Size(hidden=128, layers=2, heads=4, vocabulary=2048, length=128, learning_rate=1e-3),
    "full": Size(hidden=768, layers=12, heads=12, learning_rate=5e-5),
}


def causal_lm(case: Case, *, tokenizer: str, dropout: float | None) -> Training:
    size = SIZES[case.scale]
    batches = text_batches(
        case, WIKITEXT_103, tokenizer=tokenizer, length=size.length, vocabulary=size.vocabulary
    )
    flops = size.layer_flops(size.length) + size.projection_flops(size.length, size.vocabulary)
    return Training(
        model=_model(size, dropout_or(0.1, dropout)),
        batches=batches,
        loss=lambda model, batch: model(batch["input_ids"], labels=batch["input_ids"]).loss,
        optimizer=adamw(case, size.learning_rate),
        max_grad_norm=MAX_GRAD_NORM,
        flops=lambda batch: len(batch["input_ids"]) * flops,
    )


def _model(size: Size, dropout: float) -> GPT2LMHeadModel:
    AttentionInterface.register(UNMASKED_SDPA, sdpa_attention_forward)
    config = GPT2Config(
        vocab_size=size.vocabulary,
        n_positions=size.length,
        n_embd=size.hidden,
        n_layer=size.layers,
        n_head=size.heads,
        embd_pdrop=dropout,
        attn_pdrop=dropout,
        resid_pdrop=dropout,
        bos_token_id=size.vocabulary - 1,
        eos_token_id=size.vocabulary - 1,
        use_cache=False,
    )
    model = GPT2LMHeadModel(config)
    model.set_attn_implementation(UNMASKED_SDPA)
    model.loss_type = "ForCausalLM"  # transformers can't tell from this class's name, and warns
    return model
