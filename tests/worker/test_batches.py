import collections
import itertools

import pytest
import torch
from transformers import BatchEncoding

from pytest_hwbench import HwbenchError
from pytest_hwbench.worker import batches

Pair = collections.namedtuple("Pair", "x y")


def test_batches_start_again_as_epochs_do():
    assert list(itertools.islice(batches.endless([1, 2]), 5)) == [1, 2, 1, 2, 1]


@pytest.mark.parametrize(("given", "message"), [([], "is empty"), (iter([1, 2]), "after 2")])
def test_batches_that_run_out_are_an_error(given, message):
    with pytest.raises(HwbenchError, match=message):
        list(batches.endless(given))


def test_moving_keeps_a_batchs_structure():
    one = torch.ones(1)
    batch = [Pair(one, "text"), BatchEncoding({"input_ids": one}), {"a": (one, None)}]
    pair, encoding, plain = batches.map_tensors(lambda tensor: tensor * 2, batch)
    assert (pair.x, pair.y, encoding.input_ids, plain) == (2, "text", 2, {"a": (2, None)})


@pytest.mark.parametrize(
    ("batch", "samples"),
    [
        ({"positions": torch.zeros(128), "x": torch.zeros(8, 128)}, 8),
        ([torch.zeros(3, 128), torch.zeros(3)], 3),
        ({"weight": torch.tensor(1.0)}, 8),
    ],
)
def test_samples_are_counted_not_assumed(batch, samples):
    assert batches.count_samples(batch, declared=8) == samples


def test_padding_is_not_counted_as_tokens():
    ids = torch.zeros(2, 3)
    mask = torch.tensor([[1, 1, 1], [1, 0, 0]])
    assert batches.count_tokens({"input_ids": ids, "attention_mask": mask}) == 4
    assert batches.count_tokens({"input_ids": ids}) == 6
    assert batches.count_tokens([ids]) is None
