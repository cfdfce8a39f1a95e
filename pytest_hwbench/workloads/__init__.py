"""The built-in workloads' factories.

The pytest process imports this module, so it imports no torch. Each factory imports its family
with a plain statement, which the launcher reads in order to preload that module.
"""

from pytest_hwbench.case import Case, Training

__all__ = ["bert_ner", "cifar_resnet50", "gpt2_clm", "vit_food101"]


def gpt2_clm(
    case: Case, *, tokenizer: str = "openai-community/gpt2", dropout: float | None = None
) -> Training:
    """GPT-2 predicting the next token of WikiText-103."""
    from pytest_hwbench.workloads.gpt2 import causal_lm

    return causal_lm(case, tokenizer=tokenizer, dropout=dropout)


def bert_ner(
    case: Case, *, tokenizer: str = "google-bert/bert-large-uncased", dropout: float | None = None
) -> Training:
    """BERT-large tagging the named entities of CoNLL-2003."""
    from pytest_hwbench.workloads.bert import token_classification

    return token_classification(case, tokenizer=tokenizer, dropout=dropout)


def vit_food101(
    case: Case, *, dropout: float | None = None, loader_workers: int | None = None
) -> Training:
    """ViT-B/16 classifying Food-101."""
    from pytest_hwbench.workloads.vit import image_classification

    return image_classification(case, dropout=dropout, loader_workers=loader_workers)


def cifar_resnet50(case: Case, *, loader_workers: int | None = None) -> Training:
    """ResNet-50 classifying CIFAR-10."""
    from pytest_hwbench.workloads.cifar import resnet50

    return resnet50(case, loader_workers=loader_workers)
