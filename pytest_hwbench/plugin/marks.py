"""The marks that cases carry. Every pytest run loads this."""

from typing import TYPE_CHECKING, get_args

import pytest

from pytest_hwbench.names import DEVICE_BACKENDS, Precision

if TYPE_CHECKING:
    from pytest_hwbench.plugin.matrix import Cell

_COMMON_WORLD_SIZES = (1, 2, 4, 8, 16, 32, 64)


def register_marks(config: pytest.Config) -> None:
    lines = [
        "hwbench(device, precision, world_size, ...): benchmark every combination of these",
        *(f"{device}: hwbench cases for this kind of device" for device in DEVICE_BACKENDS),
        *(f"{precision}: hwbench cases at this precision" for precision in get_args(Precision)),
        *(f"ws{size}: hwbench cases at this world size" for size in _COMMON_WORLD_SIZES),
        "compile: hwbench cases under torch.compile",
        "eager: hwbench cases without torch.compile",
        "headline: hwbench cases that go first under --hw-total-budget",
        "multinode: hwbench cases that span several nodes",
        "deepspeed: hwbench cases that run on DeepSpeed",
        *(f"zero{stage}: hwbench cases at this ZeRO stage" for stage in (1, 2, 3)),
    ]
    for line in lines:
        config.addinivalue_line("markers", line)


def marks_of(cell: "Cell", config: pytest.Config) -> list[pytest.MarkDecorator]:
    if cell.world_size not in _COMMON_WORLD_SIZES:
        config.addinivalue_line("markers", f"ws{cell.world_size}: hwbench cases at this world size")
    names = {
        cell.device,
        DEVICE_BACKENDS[cell.device],
        cell.precision,
        f"ws{cell.world_size}",
        "compile" if cell.compile else "eager",
        *(["multinode"] if cell.nodes > 1 else []),
        *(["deepspeed"] if cell.layout.engine == "deepspeed" else []),
        *([f"zero{cell.layout.zero}"] if cell.layout.zero else []),
    }
    return [getattr(pytest.mark, name) for name in sorted(names)]
