"""What the commands that call the engine share. pytest only tells them what a case is."""

import os
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from pytest_hwbench.engine.hosts import HostSettings
from pytest_hwbench.engine.request import Request
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.plugin.second_pytest import described
from pytest_hwbench.processes.signals import unwinding_on
from pytest_hwbench.scratch import scratch_folder
from pytest_hwbench.workspace.side import Interpreter


@contextmanager
def workspace(command: str) -> Iterator[Path]:
    """A temporary folder, for a command that ends in good order when it is told to stop."""
    with (
        unwinding_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP),
        scratch_folder(f"hwbench-{command}-") as folder,
    ):
        yield folder


def as_python_m() -> Interpreter:
    """This interpreter, with the working folder first on its path, as for `python -m pytest`."""
    here = Interpreter.here()
    return replace(here, path=[here.cwd, *here.path])


def serial_flags(arguments: list[str]) -> list[str]:
    """What keeps pytest in one process, whatever its ini file says."""
    words = " ".join([*arguments, os.environ.get("PYTEST_ADDOPTS", "")])
    return ["-n0"] if find_spec("xdist") and "no:xdist" not in words else []


def keywords(case: str) -> str:
    """A `-k` expression for an id. pytest matches its folders, file and name one at a time."""
    words = re.findall(r"[\w+\-.\[\]]+", re.sub(r"^[^\[]*/", "", case))
    return " and ".join(word for word in words if word not in ("and", "or", "not"))


@contextmanager
def call_of(
    case_id: str, interpreter: Interpreter, arguments: list[str], label: str | None = None
) -> Iterator[tuple[Request, HostSettings]]:
    """What a case's test asks of the engine. Its fixtures stay alive for the block."""
    words = [*arguments, *serial_flags(arguments), "--color=no", "-k", keywords(case_id)]
    words.append(f"--hw-describe-id={case_id}")
    with described(interpreter, words, case_id.partition("::")[2], label or "the test") as found:
        if found is None:
            raise HwbenchError("no such case was collected")
        yield replace(found.request, side=found.side(interpreter, label)), found.hosts
