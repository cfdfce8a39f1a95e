import pytest

from pytest_hwbench import Case
from pytest_hwbench.hardware.machine import AbsentHardware, Machine

V100, A100 = "Tesla V100-SXM2-32GB", "NVIDIA A100-SXM4-40GB"


@pytest.mark.parametrize(
    ("visible", "ids"),
    [
        (None, ("GPU-00ab", "GPU-11ab", "GPU-22ab")),
        ("2, 0", ("GPU-22ab", "GPU-00ab")),
        ("GPU-1,0", ("GPU-11ab", "GPU-00ab")),
        ("1,-1,2", ("GPU-11ab",)),
        ("0,7,1", ("GPU-00ab",)),
    ],
)
def test_only_visible_gpus_are_used(gpus, monkeypatch, visible, ids):
    gpus([V100] * 3)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert Machine().pool("v100", 1).ids == ids


@pytest.mark.parametrize(
    ("cards", "visible", "case", "reason"),
    [
        (None, None, Case(device="v100"), "version mismatch"),
        ([V100, None], "1", Case(device="v100"), "GPU 1 did not answer"),
        ([None, V100], None, Case(device="v100", world_size=2), f"only 1 x {V100}"),
        ([V100], "", Case(device="v100"), "hides every GPU"),
        ([V100], None, Case(device="v100", world_size=8), f"only 1 x {V100}"),
        ([V100], None, Case(device="cuda", precision="bf16"), "has no bf16"),
        (["NVIDIA A10"], None, Case(device="a100"), "has NVIDIA A10"),
        (["NVIDIA H100-1-10C"], None, Case(device="h100"), "has NVIDIA H100-1-10C"),
        ([V100, A100], "0", Case(device="v100"), "ambiguous"),
        ([], None, Case(world_size=100_000), "CPU cores"),
    ],
)
def test_absent_hardware_has_a_reason(gpus, monkeypatch, cards, visible, case, reason):
    gpus(cards)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(AbsentHardware, match=reason):
        Machine().pool_for(case)


def test_peaks_are_known_only_for_listed_cards(gpus):
    gpus([A100, "NVIDIA A10", "NVIDIA A10"])
    machine = Machine()
    card = machine.pool("a100", 1).card
    assert [card.peak_flops(p) for p in ("fp32", "tf32", "bf16")] == [19.5e12, 156e12, 312e12]
    assert machine.pool("cuda", 2).card is None


def test_a_mixed_machine_uses_the_cards_that_have_the_precision(gpus):
    gpus([V100, V100, A100])
    chosen = [Machine().pool_for(Case(device="cuda", precision=x)).name for x in ("fp16", "bf16")]
    assert chosen == [V100, A100]
