"""A Llama-style model: RMSNorm, rotary positions, SwiGLU and grouped-query attention."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import AttentionInterface, LlamaForCausalLM
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward

from pytest_hwbench.case import Case, Generation, Training
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.names import Scale
from pytest_hwbench.workloads.checkpoints import build_model, require_seeded
from pytest_hwbench.workloads.data.data_sets import WIKITEXT_103
from pytest_hwbench.workloads.data.feed import Stream
from pytest_hwbench.workloads.data.text import Blocks
from pytest_hwbench.workloads.gpt2 import block_training
from pytest_hwbench.workloads.transformer import TransformerSize

_ATTENTION = "hwbench_grouped"


@dataclass(frozen=True, kw_only=True)
class Size(TransformerSize):
    """The dimensions of the model, of its batches and of its answers."""

    key_value_heads: int
    feed_forward: int
    vocabulary: int
    length: int
    prompt_length: int
    new_tokens: int

    @property
    def key_width(self) -> int:
        return self.hidden * self.key_value_heads // self.heads

    @property
    def layer_weights(self) -> int:
        return self.hidden * (2 * self.hidden + 2 * self.key_width + 3 * self.feed_forward)

    def layer_flops(self, length: int) -> int:
        return 3 * length * self.layers * (2 * self.layer_weights + 4 * length * self.hidden)


SIZES: dict[Scale, Size] = {
    "small": Size(
        hidden=128,
        layers=2,
        heads=4,
        key_value_heads=2,
        feed_forward=352,
        vocabulary=2048,
        length=128,
        prompt_length=32,
        new_tokens=16,
        learning_rate=1e-3,
    ),
    "full": Size(
        hidden=1024,
        layers=24,
        heads=16,
        key_value_heads=4,
        feed_forward=2816,
        vocabulary=50304,
        length=1024,
        prompt_length=512,
        new_tokens=64,
        learning_rate=1e-4,
    ),
}


def causal_lm(case: Case, *, tokenizer: str) -> Training:
    size = SIZES[case.scale]
    stream = blocks(case, size, size.length, tokenizer)
    model = built(LlamaForCausalLM, size)
    return block_training(case, model, stream, size, size.vocabulary)


def continuation(case: Case, *, tokenizer: str, new_tokens: int | None) -> Generation:
    size = SIZES[case.scale]
    if case.static_shapes:
        raise HwbenchError(
            f"llama_generation's cache grows, and {case.device} would compile for every token"
        )
    stream = blocks(case, size, size.prompt_length, tokenizer)
    return Generation(
        model=built(LlamaForCausalLM, size),
        prompts=stream.batches,
        new_tokens=size.new_tokens if new_tokens is None else new_tokens,
        notes=stream.notes,
    )


def blocks(case: Case, size: Size, length: int, tokenizer: str) -> Stream:
    require_seeded(case, "the Llama-style model")
    return Blocks(
        data_set=WIKITEXT_103, tokenizer=tokenizer, length=length, vocabulary=size.vocabulary
    ).training(case)


def _attention(module: Any, query: Any, key: Any, value: Any, *rest: Any, **more: Any) -> Any:
    """Only the flash kernel takes grouped heads, so without this a V100 would use the math one."""
    key, value = (repeat_kv(each, module.num_key_value_groups) for each in (key, value))
    causal = module.is_causal
    return sdpa_attention_forward(
        nn.Identity(), query, key, value, *rest, **more | {"is_causal": causal}
    )


def built(model_class: Any, size: Size, settings: Mapping[str, Any] = {}) -> Any:
    AttentionInterface.register(_ATTENTION, _attention)  # With no mask, as for GPT-2.
    model, _ = build_model(
        model_class,
        None,
        size={
            "vocab_size": size.vocabulary,
            "max_position_embeddings": size.length,
            "hidden_size": size.hidden,
            "head_dim": size.hidden // size.heads,
            "intermediate_size": size.feed_forward,
            "num_hidden_layers": size.layers,
            "num_attention_heads": size.heads,
            "num_key_value_heads": size.key_value_heads,
        },
        settings={"tie_word_embeddings": True, "use_cache": False, **settings},
    )
    model.set_attn_implementation(_ATTENTION)
    return model
