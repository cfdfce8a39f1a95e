"""Every GPU case of the suite must fit the smallest card on which it would be started."""

from pathlib import Path

import pytest

HERE = Path(__file__).parent
CARDS = ["v100", "v100-32gb", "a100", "a100-80gb", "h100"]


@pytest.mark.parametrize(
    "selection", ["not test_large", pytest.param("test_large", marks=pytest.mark.exhaustive)]
)
def test_the_suite_fits_its_cards(python_on, selection):
    found = python_on(
        ",".join(f"{card}:slowdown=1e-6" for card in CARDS),
        str(HERE / "suite_memory.py"),
        str(HERE.parents[1] / "benchmarks"),
        ",".join(CARDS),
        f"-k{selection}",
        OMP_NUM_THREADS="1",
        PYTORCH_NVML_BASED_CUDA_CHECK="1",
        DS_ACCELERATOR="cuda",
    )
    assert len(found) > 20
    assert {x["case"]: x["error"] for x in found if "error" in x} == {}
