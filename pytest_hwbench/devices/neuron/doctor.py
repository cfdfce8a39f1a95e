"""What `hwbench doctor` checks on a machine with Trainium."""

import os
import platform
import re
import sys
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal

from pytest_hwbench.cache import cache_folder
from pytest_hwbench.hardware.machine import Accelerator


def findings(cores: list[Accelerator]) -> Iterator[tuple[Literal["warning", "PROBLEM"], str]]:
    compiler, islpy = _version("neuronx-cc"), _version("islpy")
    if not compiler:
        yield "PROBLEM", "neuronx-cc is not installed; install it from AWS's Neuron index"
    elif islpy and _release(islpy) >= (2026, 2):
        # Later compilers may work with it.
        kind: Literal["warning", "PROBLEM"]
        kind = "PROBLEM" if _release(compiler) <= (2, 27) else "warning"
        cure = "install 'islpy<2026.2', and empty the compile cache, which remembers failures"
        yield kind, f"islpy {islpy} is known to crash neuronx-cc (NCC_ISMP902); {cure}"
    cache = Path(os.environ.get("NEURON_COMPILE_CACHE_URL") or cache_folder() / "neuron")
    if locks := sorted(cache.glob("*/*/*.lock")):
        cure = "if no host is compiling, delete it; a launch removes only those left on its host"
        yield "warning", f"a case may wait for the compile cache's lock {locks[0]}; {cure}"
    if cores[0].name != "Trainium" and not _version("torch-xla"):
        yield from _native_flow()
        return
    if _is_native(library := _version("torch-neuronx")):
        yield "PROBLEM", f"torch-neuronx {library} is the native flow; uninstall torch-xla"
    if not _version("torch-xla"):
        yield "PROBLEM", "Trn1 has only the XLA flow, and torch-xla is not installed"
    python = platform.python_version()
    if _release(python) > (3, 12):
        yield "PROBLEM", f"the XLA flow needs Python 3.12 or older, and this is {python}"
    libc, version = platform.libc_ver()
    if libc == "glibc" and _release(version) < (2, 35):
        cure = "use Ubuntu 24.04, and not Amazon Linux 2023"
        yield "PROBLEM", f"the XLA flow needs glibc 2.35, and this is {version}; {cure}"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        cure = f"install python3.{sys.version_info.minor}-dev, which also brings libpython"
        yield "warning", f"Python's headers are missing, and the XLA flow may need them; {cure}"


def _native_flow() -> Iterator[tuple[Literal["warning", "PROBLEM"], str]]:
    library, torch, python = _version("torch-neuronx"), _version("torch"), platform.python_version()
    if library and not _is_native(library):
        cure = "install 'torch-neuronx==2.14.*' for the native flow, or torch-xla for that one"
        yield "PROBLEM", f"torch-neuronx {library} is the XLA flow, and lacks torch-xla; {cure}"
    elif library and torch and _release(library) != _release(torch):
        wanted = ".".join(map(str, _release(library)))
        yield "PROBLEM", f"torch-neuronx {library} needs torch {wanted}, and this is {torch}"
    if not (3, 12) <= _release(python) <= (3, 14):
        yield "PROBLEM", f"the native flow needs Python 3.12 to 3.14, and this is {python}"
    if os.environ.get("NEURON_LAUNCH_BLOCKING", "0") != "0":
        yield "warning", "NEURON_LAUNCH_BLOCKING makes the host wait for each operator; unset it"
    if os.environ.get("NEURON_NUMA_PIN", "0") != "0":
        yield "warning", "NEURON_NUMA_PIN moves ranks off the cores that they lease; unset it"


def _is_native(version: str | None) -> bool:
    """A version starts with that of its torch, and the XLA flow's last was for 2.9."""
    return version is not None and _release(version) >= (2, 10)


def _version(name: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=name)), None)


def _release(version: str) -> tuple[int, ...]:
    """A version's first two numbers."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
