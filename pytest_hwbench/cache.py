"""Where prepared data and compiled code are kept between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pytest-hwbench"


def bytecode_folder() -> Path:
    """For libraries that were installed without any."""
    return cache_folder().resolve() / "bytecode"
