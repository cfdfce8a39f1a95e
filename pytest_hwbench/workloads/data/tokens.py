"""Where token ids come from: a tokenizer, or a seeded imitation of one."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.workloads.data.cache import stamp


def load_tokenizer(name: str) -> Any:
    """The `tokenizers.Tokenizer` of a Hub name or a folder, neither padding nor truncating."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name).backend_tokenizer
    except Exception as error:  # the Hub client, its HTTP library and tokenizers share no base
        raise HwbenchError(
            f"can't load the tokenizer {name!r}: {error}\n"
            "Without a network, give the factory a saved one: tokenizer='/path/to/folder'."
        ) from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def tokenizer_identity(name: str) -> object:
    """A value that changes when the tokenizer does."""
    if not Path(name).is_dir():
        return name
    return [stamp(file) for file in sorted(Path(name).iterdir()) if file.is_file()]


def zipf_ids(random: np.random.Generator, count: int, vocabulary: int) -> NDArray[np.int64]:
    """Ids from 1 up, with a frequency that falls as 1/id, as that of words does."""
    return np.power(vocabulary, random.random(count)).astype(np.int64)
