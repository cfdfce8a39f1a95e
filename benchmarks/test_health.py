"""The hardware itself. `hwbench health` runs the same operations with no baseline."""

import pytest

from pytest_hwbench.workloads import hardware

pytestmark = pytest.mark.health
ACCELERATORS = ["v100", "a100", "h100", "cuda", "trn1", "trn2"]
EVERY_DEVICE = pytest.mark.hwbench(device=["cpu", *ACCELERATORS])
MESSAGE_BYTES = {"short": 2**16, "medium": 2**22, "long": 2**28}
"""At small scale they are a sixteenth of this."""


@pytest.mark.hwbench(device=["cpu", "trn1", "trn2"], precision=["fp32", "bf16"])
@pytest.mark.hwbench(
    device=["v100", "a100", "h100", "cuda"], precision=["fp32", "tf32", "fp16", "bf16"]
)
def test_matrix_product(hwbench):
    hwbench(hardware.matrix_product)


@EVERY_DEVICE
def test_memory_bandwidth(hwbench):
    hwbench(hardware.memory_bandwidth)


@pytest.mark.hwbench(device=ACCELERATORS, variant="to_device")
@pytest.mark.hwbench(device=ACCELERATORS, variant="to_host")
def test_host_copy(hwbench):
    hwbench(hardware.host_copy, direction=hwbench.case.variant)


@EVERY_DEVICE
def test_launch_latency(hwbench):
    hwbench(hardware.launch_latency)


@pytest.mark.parametrize("size", MESSAGE_BYTES)
@pytest.mark.parametrize("kind", hardware.BUS_FACTORS)
@pytest.mark.hwbench(device="cpu", world_size=2)
@pytest.mark.hwbench(device=["v100", "a100", "h100", "cuda"], world_size=8)
@pytest.mark.hwbench(device="trn1", world_size=32)
def test_collective(hwbench, kind, size):
    small = hwbench.case.scale == "small"
    hwbench(hardware.collective, kind=kind, size=MESSAGE_BYTES[size] // (16 if small else 1))


@pytest.mark.hwbench(device="cpu", threshold="25%")
def test_read_data(hwbench):
    hwbench(hardware.read_data)


@pytest.mark.hwbench(device=["cpu", *ACCELERATORS], threshold="25%")
def test_write_checkpoint(hwbench):
    hwbench(hardware.write_checkpoint)


@EVERY_DEVICE
def test_sustained_load(hwbench):
    hwbench(hardware.sustained_load)


@pytest.mark.hwbench(device="cpu", world_size=[1, 2], limits=["wrong_answers<=0"])
@pytest.mark.hwbench(device=ACCELERATORS, world_size=[1, 8], limits=["wrong_answers<=0"])
def test_right_answers(hwbench):
    hwbench(hardware.right_answers)
