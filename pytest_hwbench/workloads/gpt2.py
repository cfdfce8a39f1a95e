"""GPT-2."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, GPT2LMHeadModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from pytest_hwbench.case import Case, Evaluation, Training
from pytest_hwbench.names import Scale
from pytest_hwbench.workloads.checkpoints import build_model, choose_checkpoint, require_seeded
from pytest_hwbench.workloads.choices import chosen
from pytest_hwbench.workloads.data.data_sets import WIKITEXT_2, WIKITEXT_103, WMT16
from pytest_hwbench.workloads.data.feed import Stream
from pytest_hwbench.workloads.data.order import Batch
from pytest_hwbench.workloads.data.padding import UNLABELLED
from pytest_hwbench.workloads.data.pairs import Pairs
from pytest_hwbench.workloads.data.text import Blocks
from pytest_hwbench.workloads.evaluation import evaluation
from pytest_hwbench.workloads.optimizers import adamw
from pytest_hwbench.workloads.transformer import (
    CLUSTER_WEIGHT_DECAY,
    MAX_GRAD_NORM,
    TransformerSize,
    dropout_or,
    padded_loss,
    token_losses,
)

# Under the name "sdpa", transformers looks for packed sequences in every forward pass: a host
# sync when eager, and a dense mask that rules out the flash kernel when compiled. It builds no
# mask for a name without a mask function, and SDPA is then called with `is_causal=True`.
UNMASKED_SDPA = "hwbench_unmasked"
CHECKPOINT = "openai-community/gpt2"


@dataclass(frozen=True, kw_only=True)
class Size(TransformerSize):
    """The dimensions of GPT-2 and of its batches."""

    vocabulary: int = 50257
    length: int = 1024


_small = partial(Size, vocabulary=2048, length=128, learning_rate=1e-3)
_full = partial(Size, learning_rate=5e-5)

SIZES: dict[Scale, Size] = {
    "small": _small(hidden=128, layers=2, heads=4),
    "full": _full(hidden=768, layers=12, heads=12),
}
CLUSTER_SIZES: dict[str, dict[Scale, Size]] = {
    "tiny": {
        "small": _small(hidden=48, layers=2, heads=4),
        "full": _full(hidden=256, layers=4, heads=4),
    },
    "mini": {
        "small": _small(hidden=96, layers=2, heads=4),
        "full": _full(hidden=512, layers=8, heads=8),
    },
    "small": {"small": _small(hidden=144, layers=3, heads=4), "full": SIZES["full"]},
}
CLUSTER_DATA = {each.name: each for each in (WIKITEXT_2, WIKITEXT_103, WMT16)}
CLUSTER_BLOCK_TOKENS = 512
PAIR_TOKENS = 128


def causal_lm(
    case: Case, *, tokenizer: str, dropout: float | None, checkpoint: str | None = None
) -> Training:
    checkpoint = choose_checkpoint(case, checkpoint, public=CHECKPOINT)
    stream = _blocks(case, tokenizer).training(case)
    return _training(case, SIZES[case.scale], dropout, checkpoint, stream)


def perplexity(
    case: Case, *, tokenizer: str, training_batch_size: int | None, checkpoint: str | None = None
) -> Evaluation:
    checkpoint = choose_checkpoint(case, checkpoint, public=CHECKPOINT)
    return evaluation(
        case,
        _blocks(case, tokenizer),
        partial(_training, case, SIZES[case.scale], None, checkpoint),
        training_batch_size=training_batch_size,
        small_training_steps=20,
        sums=_sums,
        metrics=lambda totals: {"perplexity": math.exp(totals["loss_sum"] / totals["targets"])},
    )


def cluster_lm(
    case: Case, *, model: str, data_set: str, tokenizer: str, dropout: float | None
) -> Training:
    require_seeded(case, "gpt2_lm")
    size = chosen("model", model, CLUSTER_SIZES)[case.scale]
    wanted = chosen("data set", data_set, CLUSTER_DATA)
    kind, length = (Pairs, PAIR_TOKENS) if wanted is WMT16 else (Blocks, CLUSTER_BLOCK_TOKENS)
    feed = kind(
        data_set=wanted,
        tokenizer=tokenizer,
        length=min(length, size.length),
        vocabulary=size.vocabulary,
    )
    return replace(
        _training(case, size, dropout, None, feed.training(case)),
        loss=_pair_loss if wanted is WMT16 else block_loss,
        optimizer=adamw(case, size.learning_rate, CLUSTER_WEIGHT_DECAY),
        max_grad_norm=None,
    )


def _blocks(case: Case, tokenizer: str) -> Blocks:
    size = SIZES[case.scale]
    return Blocks(
        data_set=WIKITEXT_103, tokenizer=tokenizer, length=size.length, vocabulary=size.vocabulary
    )


def _training(
    case: Case, size: Size, dropout: float | None, checkpoint: str | None, stream: Stream
) -> Training:
    model, notes = _model(size, dropout_or(0.1, dropout), checkpoint)
    training = block_training(case, model, stream, size, size.vocabulary)
    return replace(training, notes=[*stream.notes, *notes])


def block_training(
    case: Case, model: nn.Module, stream: Stream, size: TransformerSize, outputs: int
) -> Training:
    """Predicting each block's next tokens. `outputs` are those of the maps outside the layers."""

    def flops(batch: Batch) -> int:
        samples, length = batch["input_ids"].shape
        return samples * (size.layer_flops(length) + size.projection_flops(length, outputs))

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


def block_loss(model: nn.Module, batch: Batch) -> Tensor:
    loss: Tensor = model(batch["input_ids"], labels=batch["input_ids"]).loss
    return loss


def _pair_loss(model: nn.Module, batch: Batch) -> Tensor:
    # The padding comes last, where causal attention hides it without a mask.
    return padded_loss(model(batch["input_ids"]).logits, batch)


def _sums(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    ids = batch["input_ids"]
    losses = token_losses(model(ids).logits, pad(ids[:, 1:], (0, 1), value=UNLABELLED)).sum(1)
    return {"loss_sum": losses, "targets": torch.full_like(losses, ids.shape[1] - 1)}


def _model(size: Size, dropout: float, checkpoint: str | None) -> tuple[nn.Module, list[str]]:
    AttentionInterface.register(UNMASKED_SDPA, sdpa_attention_forward)
    model, notes = build_model(
        GPT2LMHeadModel,
        checkpoint,
        size={
            "vocab_size": size.vocabulary,
            "n_positions": size.length,
            "n_embd": size.hidden,
            "n_layer": size.layers,
            "n_head": size.heads,
        },
        settings={
            "embd_pdrop": dropout,
            "attn_pdrop": dropout,
            "resid_pdrop": dropout,
            "bos_token_id": size.vocabulary - 1,
            "eos_token_id": size.vocabulary - 1,
            "use_cache": False,
        },
    )
    model.set_attn_implementation(UNMASKED_SDPA)
    model.loss_type = "ForCausalLM"  # transformers can't tell from this class's name, and warns
    return model, notes
