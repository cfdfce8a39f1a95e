"""Registering the marks that cases carry. Every pytest run loads this."""

import pytest

from pytest_hwbench.precisions import NUMBER_FORMATS
from pytest_hwbench.registry.devices import DEVICES

COMMON_WORLD_SIZES = (1, 2, 4, 8, 16, 32, 64)
_DEVICE_MARK = "{}: hwbench cases for this kind of device"


def register_marks(config: pytest.Config) -> None:
    lines = [
        "hwbench(device, precision, world_size, ...): benchmark every combination of these",
        *map(_DEVICE_MARK.format, DEVICES.built_in),
        *(f"{precision}: hwbench cases at this precision" for precision in NUMBER_FORMATS),
        *(f"ws{size}: hwbench cases at this world size" for size in COMMON_WORLD_SIZES),
        "compile: hwbench cases under torch.compile",
        "eager: hwbench cases without torch.compile",
        "headline: hwbench cases that go first under --hw-total-budget",
        "health: hwbench cases that measure the hardware itself",
        "multinode: hwbench cases that span several nodes",
        "deepspeed: hwbench cases that run on DeepSpeed",
        *(f"zero{stage}: hwbench cases at this ZeRO stage" for stage in (1, 2, 3)),
    ]
    for line in lines:
        config.addinivalue_line("markers", line)


def register_added_devices(config: pytest.Config) -> None:
    """Other packages' devices are looked for only once there is a benchmark."""
    for line in map(_DEVICE_MARK.format, DEVICES.all):
        if line not in config.getini("markers"):
            config.addinivalue_line("markers", line)
