"""Tagged sentences as padded batches of tokens."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from pytest_hwbench.case import Case
from pytest_hwbench.workloads.data import order
from pytest_hwbench.workloads.data.cache import Arrays, cached
from pytest_hwbench.workloads.data.conll import TAGS, read_sentences
from pytest_hwbench.workloads.data.order import Batch
from pytest_hwbench.workloads.data.sources import DataSet, Source, locate
from pytest_hwbench.workloads.data.tokens import load_tokenizer, tokenizer_identity, zipf_ids

UNLABELLED = -100
PAD_MULTIPLE = 8

Tagged = NDArray[np.int64]
"""A sentence in two rows: token ids, then their labels."""


def ner_batches(
    case: Case, data_set: DataSet, *, tokenizer: str, max_length: int, vocabulary: int
) -> Iterator[Batch]:
    """Endless batches of `input_ids`, `attention_mask`, `labels` and `loss_weight`.

    With each token's loss multiplied by `loss_weight`, the mean of the ranks' sums is the mean
    over the global batch's labelled tokens.
    """
    multiple = max_length if case.backend == "neuron" else PAD_MULTIPLE  # XLA compiles each shape

    def batch(sentence: Callable[[int], Tagged], indices: list[int]) -> Batch:
        return _collate(case, [sentence(index) for index in indices], multiple, vocabulary)

    if case.data == "synthetic":
        return order.prebuilt(case, partial(batch, _synthetic(case, max_length, vocabulary)))

    source = locate(case.data, data_set)
    key = (source.identity, tokenizer_identity(tokenizer), max_length)
    arrays = cached(data_set.name, key, lambda: _tokenize(source, tokenizer, max_length))
    tagged, bounds = np.asarray(arrays["tagged"]), np.asarray(arrays["bounds"])

    def real(index: int) -> Tagged:
        return tagged[:, bounds[index] : bounds[index + 1]]

    steps = order.shuffled(case, len(bounds) - 1, unit="sentences", source=source)
    return (order.pinned(case, batch(real, indices)) for indices in steps)


def _collate(case: Case, sentences: list[Tagged], multiple: int, vocabulary: int) -> Batch:
    labelled = sum(np.count_nonzero(labels != UNLABELLED) for _, labels in sentences)
    own = order.rank_share(case, sentences)
    longest = max(sentence.shape[1] for sentence in own)
    shape = (len(own), longest + -longest % multiple)
    batch = {
        "input_ids": np.zeros(shape, np.int64),
        "attention_mask": np.zeros(shape, np.int64),
        "labels": np.full(shape, UNLABELLED, np.int64),
        "loss_weight": np.full((len(own), 1), case.world_size / max(labelled, 1), np.float32),
    }
    for row, (ids, labels) in enumerate(own):
        batch["input_ids"][row, : len(ids)] = ids % vocabulary
        batch["attention_mask"][row, : len(ids)] = 1
        batch["labels"][row, : len(ids)] = labels
    return {name: torch.from_numpy(array) for name, array in batch.items()}


def _synthetic(case: Case, max_length: int, vocabulary: int) -> Callable[[int], Tagged]:
    """Sentences of about 21 tokens with a long tail, mostly `O`; a token's id decides its tag."""
    shares = [0.84] + [0.02] * (len(TAGS) - 1)
    tag_of = order.generator(case, "tags").choice(len(TAGS), vocabulary, p=shares)

    def sentence(index: int) -> Tagged:
        random = order.generator(case, "sentence", index)
        length = min(3 + int(random.gamma(2, 9)), max_length)
        ids = zipf_ids(random, length, vocabulary)
        starts_word = random.random(length) < 0.75
        starts_word[[0, 1, -1]] = False, True, False  # the ends stand for [CLS] and [SEP]
        return np.stack([ids, np.where(starts_word, tag_of[ids], UNLABELLED)])

    return sentence


def _tokenize(source: Source, tokenizer_name: str, max_length: int) -> Arrays:
    """A word's first sub-token carries its label; the rest and the special tokens have none."""
    sentences = read_sentences(source)
    tokenizer = load_tokenizer(tokenizer_name)
    tokenizer.enable_truncation(max_length)
    ids, labels, bounds = [], [], [0]
    for sentence in sentences:
        encoding = tokenizer.encode([word for word, _ in sentence], is_pretokenized=True)
        previous = None
        for word in encoding.word_ids:
            labels.append(UNLABELLED if word in (None, previous) else TAGS.index(sentence[word][1]))
            previous = word
        ids.extend(encoding.ids)
        bounds.append(len(ids))
    return {"tagged": np.array([ids, labels], np.int64), "bounds": np.array(bounds)}
