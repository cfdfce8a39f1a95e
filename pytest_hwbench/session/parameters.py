"""The cases that a marker's arguments, or `hwbench run`'s options, stand for."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from pytest_hwbench import values
from pytest_hwbench.case import Case
from pytest_hwbench.errors import HwbenchError, unknown
from pytest_hwbench.layout import Layout, Shape
from pytest_hwbench.names import Scale
from pytest_hwbench.options import Options
from pytest_hwbench.precisions import NUMBER_FORMATS, Precision
from pytest_hwbench.registry.devices import DEVICES
from pytest_hwbench.registry.strategies import STRATEGIES

T = TypeVar("T")

_DEFAULTS: dict[str, Any] = {
    "device": ["cpu"],
    "precision": ["fp32"],
    "world_size": [1],
    "compile": [False],
    "batch_size": Case.batch_size,
    "threshold": None,
    "limits": (),
    "layout": [Layout()],
    "shape": None,
    "nodes": 1,
    "variant": None,
    "memory_gib": None,
}


@dataclass(frozen=True, kw_only=True)
class CaseParameters:
    """One case of a marker, before the run's options are applied."""

    device: str
    precision: Precision
    world_size: int
    compile: bool
    batch_sizes: dict[Scale, int]
    thresholds: dict[str | None, float]
    """By a metric's name. Throughput's is under None."""
    limits: tuple[values.Limit, ...]
    layout: Layout
    shapes: dict[Scale, Shape | None]
    nodes: int
    variant: str | None
    memory_gib: int | None = None
    """The least memory that a device must have for the case, at full scale."""
    names_world_size: bool = True
    """If not, a command has the world size that it is seen to have."""

    @property
    def id(self) -> str:
        nodes = f"nodes{self.nodes}" if self.nodes > 1 else None
        parts = [self.variant, self.device, self.precision, f"ws{self.world_size}", nodes]
        return "-".join(filter(None, [*parts, self.layout.id, "compile" * self.compile]))

    @property
    def named_metrics(self) -> tuple[str, ...]:
        return (*filter(None, self.thresholds), *(limit.name for limit in self.limits))

    def case(self, options: Options) -> Case:
        scale = options.scale or ("full" if DEVICES[self.device].is_accelerator else "small")
        return Case(
            device=self.device,
            precision=self.precision,
            world_size=self.world_size,
            compile=self.compile,
            batch_size=options.batch_size or self.batch_sizes[scale],
            scale=scale,
            data=options.data,
            weights=options.weights,
            variant=self.variant,
            layout=self.layout,
            shape=self.shapes[scale],
            nodes=self.nodes,
        )


def expand(positional: tuple[Any, ...], given: dict[str, Any]) -> list[CaseParameters]:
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

    nodes = parsed("nodes", values.count)
    if "world_size" not in given:
        arguments["world_size"] = nodes
    shapes = parsed("shape", lambda value: _by_scale(value, _shape))
    combinations = itertools.product(
        axis("device", DEVICES.__getitem__),
        axis("precision", values.one_of("precision", *NUMBER_FORMATS)),
        axis("world_size", values.count),
        axis("layout", _layout),
        axis("compile", _switch),
    )
    matrix, objections = [], []
    for device, precision, world_size, layout, compiled in combinations:
        if world_size % nodes:
            raise HwbenchError(f"world_size {world_size} is not divisible by nodes {nodes}")
        for shape in shapes.values():
            layout.check(world_size, shape)
        if reason := device.objection(precision, world_size // nodes, layout):
            objections.append(reason)
            continue
        parameters = CaseParameters(
            device=device.name,
            precision=cast(Precision, precision),
            world_size=world_size,
            compile=compiled,
            batch_sizes=parsed("batch_size", lambda value: _by_scale(value, values.count)),
            thresholds=parsed("threshold", _thresholds),
            limits=parsed("limits", _limits),
            layout=layout,
            shapes=shapes,
            nodes=nodes,
            variant=parsed("variant", _variant),
            memory_gib=parsed("memory_gib", lambda v: None if v is None else values.count(v)),
            names_world_size="world_size" in given,
        )
        matrix.append(parameters)
    if not matrix:
        reasons = "; ".join(dict.fromkeys(objections))
        raise HwbenchError(f"none of these devices supports any of these settings: {reasons}")
    return matrix


def _listed(value: Any) -> list[Any]:
    entries = list(value) if isinstance(value, list | tuple | range) else [value]
    if not entries:
        raise HwbenchError("the list is empty")
    return entries


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise HwbenchError(f"expected True or False, not {value!r}")
    return value


def _by_scale(value: Any, parse: Callable[[Any], T]) -> dict[Scale, T]:
    given = value if isinstance(value, dict) else {"small": value, "full": value}
    if given.keys() != {"small", "full"}:
        raise HwbenchError("expected one value, or {'small': ..., 'full': ...}")
    return {"small": parse(given["small"]), "full": parse(given["full"])}


def _thresholds(value: Any) -> dict[str | None, float]:
    if not isinstance(value, dict):
        return {} if value is None else dict([values.threshold(value)])
    return dict(itertools.starmap(values.named_threshold, value.items()))


def _limits(value: Any) -> tuple[values.Limit, ...]:
    return tuple(map(values.limit, value if isinstance(value, list | tuple) else [value]))


def _layout(value: Any) -> Layout:
    if not isinstance(value, Layout):
        raise HwbenchError(f"expected a Layout, such as Layout(zero=3), not {value!r}")
    if value.strategy is not None:
        STRATEGIES[value.strategy]  # It raises for a wrong name.
    return value


def _shape(value: Any) -> Shape | None:
    if not isinstance(value, Shape | None):
        raise HwbenchError(f"expected a Shape, not {value!r}")
    return value


def _variant(value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and re.fullmatch(r"[\w.-]+", value, re.A)):
        raise HwbenchError(f"expected a name of letters, digits, '.', '_' and '-', not {value!r}")
    return value
