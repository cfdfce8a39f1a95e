"""The built-in workloads' factories.

The pytest process imports this module, so it imports no torch. Each factory imports its family
with a plain statement, which the launcher reads in order to preload that module.
"""

from pytest_hwbench.case import Case, Evaluation, Generation, Training

__all__ = [
    "bert_mlm",
    "bert_ner",
    "bert_ner_evaluation",
    "cifar_cnn",
    "cifar_resnet50",
    "gpt2_clm",
    "gpt2_clm_evaluation",
    "gpt2_lm",
    "llama_clm",
    "llama_generation",
    "llama_lora",
    "megatron_gpt",
    "mixtral_clm",
    "mnist_lenet",
    "polynomial_regression",
    "vit_food101",
    "vit_food101_evaluation",
]

_GPT2_TOKENIZER = "openai-community/gpt2"
_BERT_TOKENIZER = "google-bert/bert-large-uncased"


def gpt2_clm(
    case: Case,
    *,
    tokenizer: str = _GPT2_TOKENIZER,
    dropout: float | None = None,
    checkpoint: str | None = None,
) -> Training:
    """GPT-2 predicting the next token of WikiText-103."""
    from pytest_hwbench.workloads.gpt2 import causal_lm

    return causal_lm(case, tokenizer=tokenizer, dropout=dropout, checkpoint=checkpoint)


def gpt2_clm_evaluation(
    case: Case,
    *,
    tokenizer: str = _GPT2_TOKENIZER,
    training_batch_size: int | None = None,
    checkpoint: str | None = None,
) -> Evaluation:
    """The perplexity of `gpt2_clm`'s model on held-out text."""
    from pytest_hwbench.workloads.gpt2 import perplexity

    return perplexity(
        case, tokenizer=tokenizer, training_batch_size=training_batch_size, checkpoint=checkpoint
    )


def gpt2_lm(
    case: Case,
    *,
    model: str = "tiny",
    data_set: str = "wikitext-2",
    tokenizer: str = _GPT2_TOKENIZER,
    dropout: float | None = None,
) -> Training:
    """GPT-2 `tiny`, `mini` or `small` on `wikitext-2`, `wikitext-103` or `wmt16`."""
    from pytest_hwbench.workloads.gpt2 import cluster_lm

    return cluster_lm(case, model=model, data_set=data_set, tokenizer=tokenizer, dropout=dropout)


def llama_clm(case: Case, *, tokenizer: str = _GPT2_TOKENIZER) -> Training:
    """A Llama-style model predicting the next token of WikiText-103."""
    from pytest_hwbench.workloads.llama import causal_lm

    return causal_lm(case, tokenizer=tokenizer)


def llama_lora(case: Case, *, tokenizer: str = _GPT2_TOKENIZER, rank: int = 16) -> Training:
    """The model of `llama_clm`, frozen, with LoRA adapters of this rank that are trained."""
    from pytest_hwbench.workloads.lora import fine_tuning

    return fine_tuning(case, tokenizer=tokenizer, rank=rank)


def mixtral_clm(case: Case, *, tokenizer: str = _GPT2_TOKENIZER) -> Training:
    """A Mixtral-style mixture of experts predicting the next token of WikiText-103."""
    from pytest_hwbench.workloads.mixtral import causal_lm

    return causal_lm(case, tokenizer=tokenizer)


def llama_generation(
    case: Case, *, tokenizer: str = _GPT2_TOKENIZER, new_tokens: int | None = None
) -> Generation:
    """The model of `llama_clm`, continuing passages of WikiText-103."""
    from pytest_hwbench.workloads.llama import continuation

    return continuation(case, tokenizer=tokenizer, new_tokens=new_tokens)


def bert_ner(
    case: Case,
    *,
    tokenizer: str = _BERT_TOKENIZER,
    dropout: float | None = None,
    checkpoint: str | None = None,
) -> Training:
    """BERT-large tagging the named entities of CoNLL-2003."""
    from pytest_hwbench.workloads.bert import token_classification

    return token_classification(case, tokenizer=tokenizer, dropout=dropout, checkpoint=checkpoint)


def bert_ner_evaluation(
    case: Case,
    *,
    tokenizer: str = _BERT_TOKENIZER,
    training_batch_size: int | None = None,
    checkpoint: str | None = None,
) -> Evaluation:
    """The entity F1 of `bert_ner`'s model on held-out sentences."""
    from pytest_hwbench.workloads.bert import entity_f1

    return entity_f1(
        case, tokenizer=tokenizer, training_batch_size=training_batch_size, checkpoint=checkpoint
    )


def bert_mlm(
    case: Case,
    *,
    model: str = "tiny",
    data_set: str = "wikitext-2",
    tokenizer: str = _BERT_TOKENIZER,
    dropout: float | None = None,
) -> Training:
    """BERT `tiny`, `mini` or `small` restoring masked tokens of `wikitext-2` or `wikitext-103`."""
    from pytest_hwbench.workloads.bert import masked_lm

    return masked_lm(case, model=model, data_set=data_set, tokenizer=tokenizer, dropout=dropout)


def vit_food101(
    case: Case,
    *,
    dropout: float | None = None,
    loader_workers: int | None = None,
    checkpoint: str | None = None,
) -> Training:
    """ViT-B/16 classifying Food-101."""
    from pytest_hwbench.workloads.vit import image_classification

    return image_classification(
        case, dropout=dropout, loader_workers=loader_workers, checkpoint=checkpoint
    )


def vit_food101_evaluation(
    case: Case,
    *,
    loader_workers: int | None = None,
    training_batch_size: int | None = None,
    checkpoint: str | None = None,
) -> Evaluation:
    """The accuracy of `vit_food101`'s model on held-out images."""
    from pytest_hwbench.workloads.vit import accuracy

    return accuracy(
        case,
        loader_workers=loader_workers,
        training_batch_size=training_batch_size,
        checkpoint=checkpoint,
    )


def cifar_resnet50(case: Case, *, loader_workers: int | None = None) -> Training:
    """ResNet-50 classifying CIFAR-10."""
    return cifar_cnn(case, model="resnet50", loader_workers=loader_workers)


def cifar_cnn(
    case: Case, *, model: str = "resnet50", loader_workers: int | None = None
) -> Training:
    """One of six networks, by its name in torchvision, classifying CIFAR-10."""
    from pytest_hwbench.workloads.cifar import classification

    return classification(case, model=model, loader_workers=loader_workers)


def mnist_lenet(case: Case) -> Training:
    """A LeNet variant classifying MNIST."""
    from pytest_hwbench.workloads.mnist import lenet

    return lenet(case)


def polynomial_regression(case: Case) -> Training:
    """A linear fit of a polynomial of degree 4, always on generated points."""
    from pytest_hwbench.workloads.polynomial import regression

    return regression(case)


def megatron_gpt(case: Case, *, tokenizer: str = _GPT2_TOKENIZER) -> Training:
    """A GPT of the marker's `shape`, which can be split in every way, on WikiText-103."""
    from pytest_hwbench.workloads.megatron import pretraining

    return pretraining(case, tokenizer=tokenizer)
