"""Running text, joined and cut into blocks of tokens."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from pytest_hwbench.case import Case
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.workloads.data import order
from pytest_hwbench.workloads.data.cache import Arrays, cached
from pytest_hwbench.workloads.data.order import Batch
from pytest_hwbench.workloads.data.sources import DataSet, Source, locate, numbered_lines
from pytest_hwbench.workloads.data.tokens import load_tokenizer, tokenizer_identity, zipf_ids

LINES_AT_A_TIME = 2000


def text_batches(
    case: Case, data_set: DataSet, *, tokenizer: str, length: int, vocabulary: int
) -> Iterator[Batch]:
    """Endless batches of `input_ids`, `length` tokens a sample."""

    def synthetic(indices: list[int]) -> Batch:
        own = order.rank_share(case, indices)
        blocks = [_synthetic_block(case, index, length, vocabulary) for index in own]
        return {"input_ids": torch.from_numpy(np.stack(blocks))}

    if case.data == "synthetic":
        return order.prebuilt(case, synthetic)

    source = locate(case.data, data_set)
    key = (source.identity, tokenizer_identity(tokenizer))
    ids = cached(data_set.name, key, lambda: _tokenize(source, tokenizer))["ids"]
    blocks = ids[: len(ids) - len(ids) % length].reshape(-1, length)

    def real(indices: list[int]) -> Batch:
        own = blocks[order.rank_share(case, indices)].astype(np.int64)
        return order.pinned(case, {"input_ids": torch.from_numpy(own % vocabulary)})

    unit = f"blocks of {length} tokens"
    return map(real, order.shuffled(case, len(blocks), unit=unit, source=source))


def _synthetic_block(case: Case, index: int, length: int, vocabulary: int) -> NDArray[np.int64]:
    """Every second token follows from the one before it, so context is worth learning."""
    ids = zipf_ids(order.generator(case, "text", index), length, vocabulary)
    ids[1::2] = (7 * ids[:-1:2] + 1) % vocabulary
    return ids


def _tokenize(source: Source, tokenizer_name: str) -> Arrays:
    tokenizer = load_tokenizer(tokenizer_name)
    dtype = np.min_scalar_type(max(tokenizer.get_vocab().values()))
    lines = (line.rstrip("\r\n") + "\n" for line in _lines(source) if line.strip())
    chunks = [np.empty(0, dtype)]
    while chunk := list(itertools.islice(lines, LINES_AT_A_TIME)):
        encodings = tokenizer.encode_batch_fast(chunk, add_special_tokens=False)
        chunks.append(np.fromiter(itertools.chain(*(each.ids for each in encodings)), dtype))
    return {"ids": np.concatenate(chunks)}


def _lines(source: Source) -> Iterator[str]:
    if not source.is_tabular:
        yield from (line for file in source.text_files() for _, line in numbered_lines(file))
        return
    (column,) = source.data_set.columns
    for table in source.tables():
        chunks = table.rows.select_columns(column).iter(LINES_AT_A_TIME)
        for number, text in enumerate((text for chunk in chunks for text in chunk[column]), 1):
            if not isinstance(text, str | None):
                raise HwbenchError(f"{table.name}, row {number}: {text!r:.60} is not text")
            yield text or ""
