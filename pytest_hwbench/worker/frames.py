"""Telling the project's own frames from its libraries', and naming their lines.

Every Python of a command imports this as it starts, so it needs neither torch nor the protocol.
"""

import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from pytest_hwbench.worker.boot import is_installed
from pytest_hwbench.worker.private.paths import original, project_root

_PACKAGE = original(Path(__file__).parent.parent)
_INNER_SCOPES = r"\.<locals>|\.<(\w+comp|genexpr|lambda)>"
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>")
_LINE_CHARACTERS = 200

Position = tuple[CodeType, int]


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def own_positions(frame: FrameType | None, until: CodeType | None = None) -> list[Position]:
    """The project's frames in a stack, innermost first."""
    found = []
    while frame and frame.f_code is not until:
        code = frame.f_code
        # Before Python 3.12, a comprehension has a frame of its own inside its statement's.
        if own_path(code.co_filename) and code.co_name not in _COMPREHENSIONS:
            found.append((code, frame.f_lineno or code.co_firstlineno))
        frame = frame.f_back
    return found


def whole_stack(frame: FrameType | None, until: CodeType | None) -> list[Position]:
    """The frames of the project and of its libraries, outermost first."""
    found = []
    while frame and (code := frame.f_code) is not until:
        if _is_shown(code.co_filename) and code.co_name not in _COMPREHENSIONS:
            found.append((code, frame.f_lineno or code.co_firstlineno))
        frame = frame.f_back
    return found[::-1]


@cache
def _is_shown(file: str) -> bool:
    return bool(library_path(file) or own_path(file))


@cache
def library_path(file: str) -> str | None:
    """An installed file's path from its site folder. Our own hooks are no library of the job's."""
    _, site, path = file.rpartition("-packages/")
    is_ours = path.startswith("pytest_hwbench/") and "/workloads/" not in path
    return path if site and not is_ours else None


def describe_function(code: CodeType) -> list[Any]:
    """A library's function: its file, name, first and last lines, and a digest of what it does."""
    from zlib import crc32

    first, name = code.co_firstlineno, _name_of(code)
    if name == "<module>":  # Its constants are all the module's functions.
        return [library_path(code.co_filename), name, first, first, crc32(code.co_code)]
    last = max((number for *_, number in code.co_lines() if number), default=first)
    constants = [each for each in code.co_consts[1:] if isinstance(each, int | float | str)]
    digest = crc32(code.co_code + ascii([code.co_names, constants]).encode())
    return [library_path(code.co_filename), name, first, last, digest]


def _name_of(code: CodeType) -> str:
    return re.sub(r"^<\w+>", "<module>", re.sub(_INNER_SCOPES, "", code.co_qualname))


@cache
def own_path(file: str) -> str | None:
    """The name that both sides give to a file of the project, or None for any other file."""
    if "-packages/" in file or not os.path.isfile(file):  # noqa: PTH113 - it takes any string
        return None
    path = original(Path(os.path.abspath(file)))  # noqa: PTH100 - it also takes out `..`
    generated = original(Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", os.devnull)))
    # torch may be installed from its source, and a console script is in its environment.
    torch = Path(getattr(sys.modules.get("torch"), "__file__", None) or f"{os.devnull}/_").parent
    if is_installed(path) or any(map(path.is_relative_to, [torch, generated])):
        return None
    if path.parent == Path(sys.prefix, "bin"):
        return None
    if path.is_relative_to(_PACKAGE) and not path.is_relative_to(_PACKAGE / "workloads"):
        return None
    root = project_root()
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


@cache
def describe(position: Position) -> dict[str, Any]:
    """The fields of a `SourceLine`."""
    import linecache

    code, line = position
    numbers = [number for _, _, number in code.co_lines() if number]
    return {
        "file": own_path(code.co_filename) or code.co_filename,
        "line": line,
        "function": _name_of(code),
        "text": linecache.getline(code.co_filename, line).strip()[:_LINE_CHARACTERS],
        "span": (code.co_firstlineno, max(numbers, default=line)),
    }
