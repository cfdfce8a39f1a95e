"""Telling the project's own frames from its libraries', and naming their lines."""

import linecache
import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FrameType

import torch

from pytest_hwbench.worker.boot import is_installed
from pytest_hwbench.worker.private.view import original, project_root
from pytest_hwbench.worker.protocol import SourceLine

_PACKAGE = original(Path(__file__).parent.parent)
_INNER_SCOPES = re.compile(r"\.<locals>|\.<(\w+comp|genexpr|lambda)>")
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>")
_LINE_CHARACTERS = 200
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_WRAPPERS = re.compile(r"^(_orig_mod(\.|$))?(module(\.|$))?|\._checkpoint_wrapped_module")

Position = tuple[CodeType, int]


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def own_positions(frame: FrameType | None, until: CodeType | None = None) -> Iterator[Position]:
    """The project's frames in a stack, innermost first."""
    for each in outward(frame):
        if each.f_code is until:
            return
        # Before Python 3.12, a comprehension has a frame of its own inside its statement's.
        if own_path(each.f_code.co_filename) and each.f_code.co_name not in _COMPREHENSIONS:
            yield each.f_code, each.f_lineno or each.f_code.co_firstlineno


class ModuleNames:
    """Names the module that a stack is in."""

    def __init__(self) -> None:
        self._within: dict[int, dict[int, str]] = {}

    def of(self, frames: Iterable[FrameType]) -> str:
        """The innermost module's name within the outermost, such as `blocks.3.mlp`."""
        calls = [x for x in frames if x.f_code is _MODULE_CALL]
        if not calls:
            return ""
        inner, outer = calls[0].f_locals["self"], calls[-1].f_locals["self"]
        if id(outer) not in self._within:
            self._within[id(outer)] = {
                id(x): _WRAPPERS.sub("", name) for name, x in outer.named_modules()
            }
        return self._within[id(outer)].get(id(inner), "")


@cache
def own_path(file: str) -> str | None:
    """The name that both sides give to a file of the project, or None for any other file."""
    path = original(Path(file).absolute())
    generated = os.environ.get("TORCHINDUCTOR_CACHE_DIR", os.devnull)
    if is_installed(path) or not os.path.isfile(file):  # noqa: PTH113 - it takes any string
        return None
    if any(map(path.is_relative_to, [Path(torch.__file__).parent, Path(generated)])):
        return None
    if path.is_relative_to(_PACKAGE) and not path.is_relative_to(_PACKAGE / "workloads"):
        return None
    root = project_root()
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


@cache
def source_line(position: Position) -> SourceLine:
    code, line = position
    lines = [number for _, _, number in code.co_lines() if number]
    return SourceLine(
        file=own_path(code.co_filename) or code.co_filename,
        line=line,
        function=re.sub(r"^<\w+>", "<module>", _INNER_SCOPES.sub("", code.co_qualname)),
        text=linecache.getline(code.co_filename, line).strip()[:_LINE_CHARACTERS],
        span=(code.co_firstlineno, max(lines, default=line)),
    )


@cache
def line_at(file: str, line: int) -> SourceLine:
    """A line that is known only by its number, in the innermost function that has it."""
    codes = [compile("".join(linecache.getlines(file)), file, "exec", dont_inherit=True)]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    having = [code for code in codes if any(number == line for *_, number in code.co_lines())]
    return source_line(((having or codes[:1])[-1], line))
