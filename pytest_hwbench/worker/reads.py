"""Noting which of the project's settings files a job reads as it starts.

An audit hook would also be called for every `id()` and every look at a frame, which would change
what some libraries cost. Every Python of a command imports this, so it imports little.
"""

import builtins
import io
import json
import os
from typing import Any

from pytest_hwbench.worker.frames import own_path

SUFFIXES = (
    *(".yaml", ".yml", ".json", ".jsonc", ".jsonnet", ".toml", ".ini", ".cfg", ".conf", ".gin"),
    *(".py", ".args", ".sh"),
)
_VARIABLE = "HWBENCH_FILES_READ"
"""Through it a rank hears what its launcher has read."""
_MOST_FILES = 100
_OPEN = open


class _NotingOpen:
    """Not a function, which would become a method in a class that keeps `open` as an attribute."""

    def __call__(self, file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        opened = _OPEN(file, mode, *arguments, **keywords)
        if "r" in mode and isinstance(opened.name, str) and opened.name.endswith(SUFFIXES):
            # Not by the relative name, since the job may change its folder.
            name, known = own_path(os.path.abspath(opened.name)), files_read()  # noqa: PTH100
            if name and name not in known and len(known) < _MOST_FILES:
                os.environ[_VARIABLE] = json.dumps([*known, name])
        return opened

    def __getattr__(self, name: str) -> Any:
        return getattr(_OPEN, name)


def start() -> None:
    builtins.open = io.open = _NotingOpen()


def stop() -> None:
    for module in (builtins, io):
        if isinstance(module.open, _NotingOpen):
            module.open = _OPEN  # type: ignore[attr-defined]


def files_read() -> list[str]:
    return list(json.loads(os.environ.get(_VARIABLE, "[]")))
