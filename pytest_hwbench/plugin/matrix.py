"""Expanding `@pytest.mark.hwbench` into cases."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import pytest

from pytest_hwbench import values
from pytest_hwbench.case import DEVICE_BACKENDS, Case, Precision, Scale
from pytest_hwbench.errors import HwbenchError, unknown
from pytest_hwbench.hardware.catalogue import PRECISIONS, supports
from pytest_hwbench.plugin.options import Options

T = TypeVar("T")

_DEFAULTS: dict[str, Any] = {
    "device": ["cpu"],
    "precision": ["fp32"],
    "world_size": [1],
    "compile": [False],
    "batch_size": Case.batch_size,
    "threshold": None,
}
_COMMON_WORLD_SIZES = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One case of a marker, before the run's options are applied."""

    device: str
    precision: Precision
    world_size: int
    compile: bool
    batch_sizes: dict[Scale, int]
    threshold: float | None

    @property
    def id(self) -> str:
        return f"{self.device}-{self.precision}-ws{self.world_size}" + "-compile" * self.compile

    def case(self, options: Options) -> Case:
        scale = options.scale or ("small" if self.device == "cpu" else "full")
        return Case(
            device=self.device,
            precision=self.precision,
            world_size=self.world_size,
            compile=self.compile,
            batch_size=options.batch_size or self.batch_sizes[scale],
            scale=scale,
            data=options.data,
        )


def cell_of(item: pytest.Item) -> Cell | None:
    cell = item.callspec.params.get("hwbench") if hasattr(item, "callspec") else None
    return cell if isinstance(cell, Cell) else None


def register_marks(config: pytest.Config) -> None:
    lines = [
        f"hwbench({', '.join(_DEFAULTS)}): benchmark every combination of these",
        *(f"{device}: hwbench cases for this kind of device" for device in DEVICE_BACKENDS),
        *(f"{precision}: hwbench cases at this precision" for precision in PRECISIONS),
        *(f"ws{size}: hwbench cases at this world size" for size in _COMMON_WORLD_SIZES),
        "compile: hwbench cases under torch.compile",
        "eager: hwbench cases without torch.compile",
    ]
    for line in lines:
        config.addinivalue_line("markers", line)


def parametrize(metafunc: pytest.Metafunc) -> None:
    found = list(metafunc.definition.iter_markers_with_node("hwbench"))
    try:
        if "hwbench" not in metafunc.fixturenames:
            if found and found[0][0] is metafunc.definition:
                raise HwbenchError("a benchmark must take the `hwbench` fixture")
            return
        # Stacked markers add up, in the order written; a function's hide its module's.
        markers = [marker for node, marker in found if node is found[0][0]][::-1]
        cells = [cell for marker in markers for cell in _expand(marker.args, dict(marker.kwargs))]
        cells = cells or list(_expand((), {}))
        ids = [cell.id for cell in cells]
        if repeated := sorted({name for name in ids if ids.count(name) > 1}):
            raise HwbenchError(f"{', '.join(repeated)} is listed twice")
    except HwbenchError as error:
        message = f"{metafunc.definition.nodeid}: @pytest.mark.hwbench: {error}"
    else:
        cases = [pytest.param(c, id=c.id, marks=_marks(c, metafunc.config)) for c in cells]
        metafunc.parametrize("hwbench", cases, indirect=True)
        return
    pytest.fail(message, pytrace=False)


def _expand(positional: tuple[Any, ...], given: dict[str, Any]) -> Iterator[Cell]:
    if positional:
        raise HwbenchError("it takes keyword arguments only, such as device=['cpu']")
    for name in given.keys() - _DEFAULTS.keys():
        raise unknown("argument", name, _DEFAULTS)
    arguments = _DEFAULTS | given

    def parsed(name: str, parse: Callable[[Any], T]) -> T:
        try:
            return parse(arguments[name])
        except HwbenchError as error:
            raise HwbenchError(f"{name}: {error}") from None

    def axis(name: str, parse: Callable[[Any], T]) -> list[T]:
        return parsed(name, lambda value: [parse(entry) for entry in _listed(value)])

    combinations = itertools.product(
        axis("device", values.one_of("device", *DEVICE_BACKENDS)),
        axis("precision", values.one_of("precision", *PRECISIONS)),
        axis("world_size", values.count),
        axis("compile", _switch),
    )
    possible = [each for each in combinations if supports(each[0], each[1])]
    if not possible:
        raise HwbenchError("none of these devices supports any of these precisions")
    for device, precision, world_size, compiled in possible:
        yield Cell(
            device=device,
            precision=precision,
            world_size=world_size,
            compile=compiled,
            batch_sizes=parsed("batch_size", _batch_sizes),
            threshold=parsed("threshold", lambda v: None if v is None else values.fraction(v)),
        )


def _listed(value: Any) -> list[Any]:
    entries = list(value) if isinstance(value, list | tuple | range) else [value]
    if not entries:
        raise HwbenchError("the list is empty")
    return entries


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise HwbenchError(f"expected True or False, not {value!r}")
    return value


def _batch_sizes(value: Any) -> dict[Scale, int]:
    sizes = value if isinstance(value, dict) else {"small": value, "full": value}
    if sizes.keys() != {"small", "full"}:
        raise HwbenchError("expected a number, or {'small': ..., 'full': ...}")
    return {"small": values.count(sizes["small"]), "full": values.count(sizes["full"])}


def _marks(cell: Cell, config: pytest.Config) -> list[pytest.MarkDecorator]:
    if cell.world_size not in _COMMON_WORLD_SIZES:
        config.addinivalue_line("markers", f"ws{cell.world_size}: hwbench cases at this world size")
    names = {
        cell.device,
        DEVICE_BACKENDS[cell.device],
        cell.precision,
        f"ws{cell.world_size}",
        "compile" if cell.compile else "eager",
    }
    return [getattr(pytest.mark, name) for name in sorted(names)]
