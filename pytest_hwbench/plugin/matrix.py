"""Expanding `@pytest.mark.hwbench` into cases."""

from collections import Counter

import pytest

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.plugin.marks import COMMON_WORLD_SIZES, register_added_devices
from pytest_hwbench.registry.devices import DEVICES
from pytest_hwbench.session.parameters import CaseParameters, expand


def parameters_of(item: pytest.Item) -> CaseParameters | None:
    parameters = item.callspec.params.get("hwbench") if hasattr(item, "callspec") else None
    return parameters if isinstance(parameters, CaseParameters) else None


def parametrize(metafunc: pytest.Metafunc) -> None:
    found = list(metafunc.definition.iter_markers_with_node("hwbench"))
    try:
        if "hwbench" not in metafunc.fixturenames:
            if found and found[0][0] is metafunc.definition:
                raise HwbenchError("a benchmark must take the `hwbench` fixture")
            return
        register_added_devices(metafunc.config)
        # Stacked markers add up, in the order written; a function's hide its module's.
        markers = [marker for node, marker in found if node is found[0][0]]
        if found and not isinstance(found[0][0], pytest.Module):
            markers.reverse()  # Decorators apply from the bottom up.
        matrix = [
            parameters
            for marker in markers
            for parameters in expand(marker.args, dict(marker.kwargs))
        ]
        matrix = matrix or expand((), {})
        if repeated := [name for name, count in Counter(x.id for x in matrix).items() if count > 1]:
            raise HwbenchError(f"{', '.join(repeated)} is listed twice")
    except HwbenchError as error:
        message = f"{metafunc.definition.nodeid}: @pytest.mark.hwbench: {error}"
    else:
        cases = [pytest.param(c, id=c.id, marks=_marks_of(c, metafunc.config)) for c in matrix]
        metafunc.parametrize("hwbench", cases, indirect=True)
        return
    pytest.fail(message, pytrace=False)


def _marks_of(parameters: CaseParameters, config: pytest.Config) -> list[pytest.MarkDecorator]:
    if parameters.world_size not in COMMON_WORLD_SIZES:
        config.addinivalue_line(
            "markers", f"ws{parameters.world_size}: hwbench cases at this world size"
        )
    names = {
        parameters.device,
        DEVICES[parameters.device].backend,
        parameters.precision,
        f"ws{parameters.world_size}",
        "compile" if parameters.compile else "eager",
        *(["multinode"] if parameters.nodes > 1 else []),
        *(["deepspeed"] if parameters.layout.engine == "deepspeed" else []),
        *([f"zero{parameters.layout.zero}"] if parameters.layout.zero else []),
    }
    return [getattr(pytest.mark, name) for name in sorted(names)]
