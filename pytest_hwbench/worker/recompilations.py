"""Which functions torch.compile compiled again, and which guard failed."""

import re
import sys
from collections.abc import Callable
from typing import Any

from torch._dynamo.callback import on_compile_start
from torch._dynamo.utils import get_compilation_metrics

from pytest_hwbench.worker.frames import own_path, own_positions
from pytest_hwbench.worker.protocol import Recompiled, SourceLine
from pytest_hwbench.worker.source_lines import source_line

_REASON_CHARACTERS = 240


class Recompilations:
    """Joins the line at which each compilation began to what dynamo later records of it."""

    def __init__(self, step: Callable[[], int]) -> None:
        self.any_compiled = False
        self._step = step
        self._begun: dict[str, tuple[int, SourceLine | None]] = {}
        on_compile_start(self._begin)

    def _begin(self, arguments: Any) -> None:
        self.any_compiled = True
        position = next(iter(own_positions(sys._getframe())), None)
        self._begun[arguments.compile_id] = self._step(), position and source_line(position)

    def take(self) -> list[Recompiled]:
        begun, self._begun = self._begun, {}
        found = []
        for each in get_compilation_metrics() if begun else ():
            if each.recompile_reason and str(each.compile_id) in begun:
                step, source = begun[str(each.compile_id)]
                function, line = each.co_name or "", each.co_firstlineno or 1
                if file := own_path(each.co_filename or ""):
                    source = SourceLine(
                        file=file, line=line, function=function, text="", span=(line, line)
                    )
                found.append(
                    Recompiled(
                        step=step,
                        function=function,
                        source=source,
                        reason=_guard(each.recompile_reason),
                        seconds=round((each.duration_us or 0) / 1e6, 3),
                    )
                )
        return found


def _guard(reason: str) -> str:
    """Without the compilation's number before it, and dynamo's own stack after it."""
    first = re.sub(r"^\S*\d/\d\S*: ", "", reason.strip()).partition("\n")[0]
    return " ".join(first.partition("  # ")[0].split())[:_REASON_CHARACTERS]
