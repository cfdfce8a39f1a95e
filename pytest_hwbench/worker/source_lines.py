"""Naming the line and the module that a rank is in."""

import linecache
import re
import traceback
from collections import Counter
from collections.abc import Iterable
from functools import cache
from types import CodeType, FrameType
from typing import Any

from pytest_hwbench.worker.frames import Position, describe, own_path
from pytest_hwbench.worker.protocol import SourceLine, StackTime

_KEPT_LINES = 20
_WRAPPERS = re.compile(r"^(_orig_mod(\.|$))?(module(\.|$))?|\._checkpoint_wrapped_module")


class ModuleNames:
    """Names the module that a stack is in."""

    def __init__(self) -> None:
        import torch

        self._module_call = torch.nn.Module._call_impl.__code__
        self._within: dict[int, dict[int, str]] = {}

    def running(self, frames: Iterable[FrameType]) -> list[Any]:
        """The modules that are being called, innermost first."""
        return [x.f_locals["self"] for x in frames if x.f_code is self._module_call]

    def of(self, frames: Iterable[FrameType]) -> str:
        """The innermost module's name within the outermost, such as `blocks.3.mlp`."""
        calls = [x for x in frames if x.f_code is self._module_call]
        if not calls:
            return ""
        inner, outer = calls[0].f_locals["self"], calls[-1].f_locals["self"]
        if id(outer) not in self._within:
            self._within[id(outer)] = {
                id(x): _WRAPPERS.sub("", name) for name, x in outer.named_modules()
            }
        return self._within[id(outer)].get(id(inner), "")


@cache
def source_line(position: Position) -> SourceLine:
    return SourceLine(**describe(position))


def place_of(error: BaseException) -> str:
    """The project's line at which an error arose, to follow its message."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if own_path(x.filename)]
    return f"\n  at {own_path(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""


@cache
def line_at(file: str, line: int) -> SourceLine:
    """A line that is known only by its number, in the innermost function that has it."""
    codes = [compile("".join(linecache.getlines(file)), file, "exec", dont_inherit=True)]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    having = [code for code in codes if any(number == line for *_, number in code.co_lines())]
    return source_line(((having or codes[:1])[-1], line))


def by_own_line(blocks: Iterable[tuple[list[tuple[str, int]], int]]) -> list[StackTime]:
    """Sum blocks of memory, each with its stack from the innermost frame, by the project's line."""
    sizes: Counter[SourceLine] = Counter()
    for frames, size in blocks:
        if own := next((frame for frame in frames if own_path(frame[0])), None):
            sizes[line_at(*own)] += size
    return [
        StackTime(frames=[line], seconds=0, within=None, background=False, grown_bytes=size)
        for line, size in sizes.most_common(_KEPT_LINES)
    ]
