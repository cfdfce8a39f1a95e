"""Finding the line and the module that an operator belongs to, in the backward pass too."""

import re
import sys
import threading
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from pytest_hwbench.worker.frames import Position, outward, own_positions
from pytest_hwbench.worker.source_lines import ModuleNames, source_line

_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__
_TORCH = Path(torch.__file__).parent
# Between a caller and the counter, there are only these.
_PLUMBING = (
    str(Path(__file__).parent),
    *(str(_TORCH / name) for name in ("_compile.py", "_dynamo", "_ops.py", "_tensor.py")),
    *(str(_TORCH / name) for name in ("_jit_internal.py", "functional.py", "nn/functional.py")),
    *(str(_TORCH / name) for name in ("overrides.py", "utils/_device.py")),
)
_ENGINES = (f"{_TORCH}/", f"{_TORCH.parent}/deepspeed/")
_PACKAGE = f"{Path(__file__).parents[2]}/"


class Place(NamedTuple):
    """Where an operator was called from."""

    position: Position | None
    module: str
    backward: bool

    def __str__(self) -> str:
        module = f" (module {self.module})" if self.module else ""
        if self.position is None:
            return f"a library's code{module}"
        source = source_line(self.position)
        return f"{source.file}:{source.line} in {source.function}{module}, `{source.text}`,"


class Places:
    """Remembers where each node of the autograd graph was made."""

    def __init__(self) -> None:
        self._modules = ModuleNames()
        self._nodes: dict[int, Place] = {}
        self._model_call: Position | None = None

    def here(self) -> Place:
        backward = in_backward()
        frames = list(takewhile(lambda x: x.f_code is not _RUN_BACKWARD, outward(sys._getframe(1))))
        own = next(iter(own_positions(frames[0], _RUN_BACKWARD)), None)
        place = Place(own, self._modules.of(frames), backward)
        if not backward:
            if place.module and self._model_call is None:
                self._model_call = next(reversed(own_positions(frames[0])), None)
            # Autograd numbers an operator's node just before the operator runs.
            self._nodes.setdefault(torch._C._autograd._get_sequence_nr() - 1, place)
            return place
        node = torch._C._current_autograd_node()
        forward = self._nodes.get(node._sequence_nr()) if node else None
        if forward:
            return Place(place.position or forward.position, forward.module, True)
        main = sys._current_frames()[threading.main_thread().ident or 0]
        # A hook, such as DDP's, belongs to `backward()` or else to the call of the model.
        position = place.position or next(iter(own_positions(main)), self._model_call)
        return place._replace(position=position)

    def asking(self) -> str:
        """The line that asks for a value, in words. A library's follows the project's."""
        place, frame = self.here(), caller()
        if frame is None or (frame.f_code, frame.f_lineno) == place.position:
            return str(place)
        inner = Place((frame.f_code, frame.f_lineno), place.module, place.backward)
        return f"{place._replace(module='')} by way of {inner}" if place.position else str(inner)

    def is_among_experts(self) -> bool:
        """Whether the module that is running, or the one that called it, has experts."""
        for module in self._modules.running(outward(sys._getframe(1)))[:2]:
            names = [type(module).__name__, *vars(module), *module._modules, *module._parameters]
            if any(re.search("expert|^moe|moe$|moeblock|moelayer", x.lower()) for x in names):
                return True
        return False

    def end_step(self) -> None:
        self._nodes.clear()
        self._model_call = None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def caller() -> FrameType | None:
    """The frame whose code asked for the operator that is running."""
    frames = outward(sys._getframe(1))
    return next((x for x in frames if not x.f_code.co_filename.startswith(_PLUMBING)), None)


def called_by_engine() -> bool:
    """Whether torch, DeepSpeed or the harness made this call for its own ends."""
    file = frame.f_code.co_filename if (frame := caller()) else _PACKAGE
    in_harness = file.startswith(_PACKAGE) and not file.startswith(f"{_PACKAGE}workloads/")
    return in_harness or file.startswith(_ENGINES)
