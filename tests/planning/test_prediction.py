"""The model of a step's time: what physics requires of it, and what it admits."""

import json

import pytest

from pytest_hwbench.cli import main
from pytest_hwbench.devices.cuda.cards import CARDS
from pytest_hwbench.hardware.catalogue import card_name, price_of
from pytest_hwbench.planning.prediction import predict
from pytest_hwbench.records.profile import Kernel
from pytest_hwbench.values import prices


def matmul(m, n, k, precision="half", calls=100):
    moved = 2 * (m * n + n * k + k * m)
    sizes = {"shape": [1, m, n, k], "flops": 2 * m * n * k, "bytes": moved}
    return Kernel(kind="matmul", precision=precision, calls=calls, **sizes)


def on(card, *kernels, launches=0):
    name = card_name(card)
    return predict(kernels, launches, name, CARDS[name])


def efficiency(kernel):
    return kernel.calls * kernel.flops / on("a100", kernel).step_seconds / 312e12


def test_a_product_is_under_the_peak_and_further_under_it_if_its_shape_is_poor():
    large = efficiency(matmul(8192, 8192, 8192))
    assert 0.6 < large < 1
    assert efficiency(matmul(8192, 8191, 8192)) < 0.9 * large
    assert efficiency(matmul(256, 256, 256)) < 0.2 * large


def test_precision_matters_only_where_the_card_has_it():
    seconds = {
        (card, precision): on(card, matmul(4096, 4096, 4096, precision)).step_seconds
        for card in ("a100", "v100")
        for precision in ("tf32", "fp32")
    }
    assert seconds["a100", "fp32"] > 5 * seconds["a100", "tf32"]
    assert seconds["v100", "fp32"] == seconds["v100", "tf32"]


def test_a_collective_hides_behind_other_work_only_if_it_overlaps():
    work = matmul(8192, 8192, 8192)
    alone, blocking, hidden = (
        on("a100", work, *(Kernel(kind=x, shape=[8], bytes=10**10) for x in kinds)).step_seconds
        for kinds in ([], ["all-reduce"], ["overlapped all-reduce"])
    )
    assert blocking - alone > 2 * 7 / 8 * 1e10 / 300e9
    assert alone < hidden < (alone + blocking) / 2


@pytest.mark.parametrize(
    ("card", "kernel", "launches", "words"),
    [
        ("v100", matmul(4096, 4096, 4096), 0, "no arithmetic in half precision was measured"),
        ("a10", matmul(4096, 4096, 4096), 0, "nothing was measured on NVIDIA A10"),
        ("a100", Kernel(kind="pageable upload", bytes=10**9), 0, "`pageable upload`"),
        ("a100", matmul(64, 64, 64), 10_000, "the host's launches"),
    ],
)
def test_what_was_never_measured_widens_the_range_and_is_named(card, kernel, launches, words):
    sure, unsure = on("a100", matmul(4096, 4096, 4096)), on(card, kernel, launches=launches)
    assert sure.doubts == []
    assert words in unsure.doubts[0]
    assert unsure.high / unsure.low > 1.1 * sure.high / sure.low


def test_a_plan_with_no_speed_predicts_one_and_a_given_speed_stands(capsys):
    def plan(*more):
        job = "gpt2-xl --tokens 1B --gpus 8 --micro-batch 8 --device a100 --fused-attention --json"
        assert main(["plan", *job.split(), *more]) == 0
        return json.loads(capsys.readouterr().out)

    predicted, given = plan(), plan("--tflops=100")
    assert 0.3 < predicted["mfu"] < 0.7
    assert "the speed is a prediction" in predicted["notes"][0]
    assert (given["tflops_per_device"], given["prediction"]) == (100, None)


def test_a_card_has_its_own_price_or_its_familys():
    given = prices("a100=4, a100-80gb=40/8")
    assert price_of(given, "NVIDIA A100-SXM4-80GB") == 5
    assert price_of(given, "NVIDIA A100-PCIE-40GB") == 4
    assert price_of(given, "Tesla T4") is None
    assert price_of(prices("$3"), "cpu") == 3
