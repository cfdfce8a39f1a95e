"""BERT."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import BertConfig, BertForTokenClassification

from pytest_hwbench.case import Case, Scale, Training
from pytest_hwbench.workloads.data.conll import TAGS
from pytest_hwbench.workloads.data.ner import ner_batches
from pytest_hwbench.workloads.data.order import Batch
from pytest_hwbench.workloads.data.sources import CONLL_2003
from pytest_hwbench.workloads.optimizers import adamw
from pytest_hwbench.workloads.transformer import MAX_GRAD_NORM, TransformerSize, dropout_or


@dataclass(frozen=True, kw_only=True)
class Size(TransformerSize):
    vocabulary: int = 30522
    max_length: int = 512


SIZES: dict[Scale, Size] = {
    "small": Size(hidden=128, layers=3, heads=4, vocabulary=2048, learning_rate=1e-3),
    "full": Size(hidden=1024, layers=24, heads=16, learning_rate=5e-5),
}


def token_classification(case: Case, *, tokenizer: str, dropout: float | None) -> Training:
    size = SIZES[case.scale]
    batches = ner_batches(
        case,
        CONLL_2003,
        tokenizer=tokenizer,
        max_length=size.max_length,
        vocabulary=size.vocabulary,
    )

    def flops(batch: Batch) -> int:
        samples, length = batch["input_ids"].shape
        return samples * (size.layer_flops(length) + size.projection_flops(length, len(TAGS)))

    config = _config(size, dropout_or(0.1, dropout))
    config.num_labels = len(TAGS)
    return Training(
        model=BertForTokenClassification(config),
        batches=batches,
        loss=_tagging_loss,
        optimizer=adamw(case, size.learning_rate),
        max_grad_norm=MAX_GRAD_NORM,
        flops=flops,
    )


def _config(size: Size, dropout: float) -> BertConfig:
    config = BertConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.hidden,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        intermediate_size=4 * size.hidden,
        max_position_embeddings=size.max_length,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        use_cache=False,
    )
    config._attn_implementation = "sdpa"
    return config


def _tagging_loss(model: nn.Module, batch: Batch) -> Tensor:
    # transformers takes a 4D mask as it is, but syncs with the host to see if a 2D one is all ones.
    mask = batch["attention_mask"].bool()[:, None, None, :]
    logits = model(batch["input_ids"], attention_mask=mask).logits
    losses = cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="none")
    return (losses.view_as(batch["labels"]) * batch["loss_weight"]).sum()
