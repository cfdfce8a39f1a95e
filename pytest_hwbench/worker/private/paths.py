"""What a launch's variables say of its paths. Every Python of a launch may import this."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

PROJECT_VARIABLE = "HWBENCH_PROJECT_ROOT"
MIRROR_VARIABLE = "HWBENCH_MIRROR"
REAL_VARIABLE = "HWBENCH_REAL_PATHS"
BYTECODE_VARIABLE = "HWBENCH_BYTECODE"


def project_root() -> Path:
    """The top of the project, at its own path."""
    return Path(os.environ.get(PROJECT_VARIABLE) or Path.cwd())


def is_real(path: Path) -> bool:
    """Whether this process's writes under a path reach the real files."""
    real = json.loads(os.environ.get(REAL_VARIABLE, '["/"]'))
    return any(map(path.resolve().is_relative_to, real))


def original(path: Path, environ: Mapping[str, str] = os.environ) -> Path:
    """The path that a path in a process's mirror stands for."""
    mirror = environ.get(MIRROR_VARIABLE)
    if mirror and path.is_relative_to(mirror):
        return "/" / path.relative_to(mirror)
    return path
