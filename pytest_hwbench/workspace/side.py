"""One side of a comparison: which code runs, on which interpreter, with which job."""

import inspect
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest_hwbench
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.worker import boot
from pytest_hwbench.worker.private.paths import MIRROR_VARIABLE, original
from pytest_hwbench.worker.private.view import Entry, Method
from pytest_hwbench.worker.protocol import Factory, Job
from pytest_hwbench.workspace.sources import Sources

# A benchmark file imports pytest, which another interpreter need not have. All are pure Python.
_PYTEST_PACKAGES = ("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments")


@dataclass(frozen=True, kw_only=True)
class Ref:
    """A commit whose files a side sees in place of the working tree's."""

    project: str
    """The top of the working tree."""
    folder: str
    """Where workspace/checkout.py has prepared the commit."""
    method: Method

    @property
    def export(self) -> Path:
        """All the commit's files."""
        return Path(self.folder, "files")


@dataclass(frozen=True, kw_only=True)
class Interpreter:
    """Where a side's processes run, how they find its code, and where they may really write."""

    python: str
    cwd: str
    environ: dict[str, str]
    path: list[str]
    package_parent: str
    """The folder that holds this side's pytest_hwbench."""
    ref: Ref | None = None
    writable: tuple[str, ...] = ()
    """The paths and the addresses of `--hw-writable`."""
    temporary: tuple[str, ...] = ()
    """pytest's temporary folders, in which a test and its launches can exchange files."""
    rootdir: str | None = None
    """pytest's, which may be in another clone than the working folder."""

    @classmethod
    def here(cls) -> "Interpreter":
        return cls(
            python=sys.executable,
            cwd=str(Path.cwd()),
            environ={k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"},
            path=[entry for entry in sys.path if not boot.is_installed(entry)],
            package_parent=str(Path(pytest_hwbench.__file__).parent.parent),
        )

    @property
    def project(self) -> Path:
        """The top of the repository, or else the working folder."""
        if self.ref:
            return Path(self.ref.project)
        return self._top_of(self.cwd)

    @property
    def clone(self) -> Path:
        """The same for the tests' files, wherever pytest was started."""
        if self.ref or not self.rootdir:
            return self.project
        return self._top_of(self.rootdir)

    def _top_of(self, folder: str) -> Path:
        start = original(Path(folder), self.environ).resolve()
        return next((x for x in [start, *start.parents] if (x / ".git").exists()), start)

    @property
    def files(self) -> Path:
        """Where the host can read this side's version of the project."""
        return self.ref.export if self.ref else self.project

    def on_python(self, python: str) -> "Interpreter":
        """The same files on another environment, whose programs a command finds first."""
        path = os.pathsep.join([str(Path(python).parent), *os.get_exec_path(self.environ)])
        return replace(self, python=python, environ=self.environ | {"PATH": path})

    def command(self, module: str, *arguments: str, entry: Entry | None = None) -> list[str]:
        """The command that runs a module here, in a view if it has an `entry`."""
        project, mirror = self.project, self.environ.get(MIRROR_VARIABLE)
        sources = Sources(project, self.ref.export) if self.ref else None
        moved = None
        if entry and (mirror or self.ref):
            moved = [str(project), f"{mirror or ''}{project}"]
        is_worker = entry is not None and entry.role != "tests"
        imports = {
            "entry": entry and asdict(entry),
            "path": self.path,
            # A pytest imports whichever plugin its environment and its files give it.
            "pinned": {"pytest_hwbench": self.package_parent} if is_worker else {},
            "borrowed": _folders(_PYTEST_PACKAGES),
            "moved": moved,
            "copied": sources.copied() if sources else {},
            "renamed": sources.renamed() if sources else {},
        }
        return [self.python, "-u", "-P", boot.__file__, json.dumps(imports), module, *arguments]


@dataclass(frozen=True, kw_only=True)
class Side:
    """One of the two programs that are compared."""

    interpreter: Interpreter
    job: Job
    label: str | None = None
    """What messages call the other side. The code under test has no label."""
    probes: bool = False
    """Whether to run the machine probes, from this side's server, in place of its job."""

    @property
    def worker_name(self) -> str:
        name = "the command" if self.job.command else "the worker"
        return f"{name} for {self.label}" if self.label else name


def locate(function: Callable[..., Any]) -> Factory:
    """Name a factory so that a worker can import it, or say why that can't be done."""
    name = getattr(function, "__qualname__", None)
    module = sys.modules.get(getattr(function, "__module__", ""))
    file = getattr(module, "__file__", None)
    if not callable(function) or not name or not module or not file:
        reason = f"{function!r} is not a function defined in a file"
    elif "<lambda>" in name:
        reason = "a lambda has no name"
    elif "<locals>" in name:
        reason = f"{name} is a closure, and what it captured can't travel with its name"
    elif inspect.ismethod(function) or getattr(module, name, None) is not function:
        reason = f"{name} is not at the top level of {module.__name__}"
    else:
        return Factory(module=module.__name__, name=name, file=str(Path(file).absolute()))
    raise HwbenchError(
        f"a factory is sent to the workers by name, and {reason}. Define it at module level, "
        "and pass its values as arguments: hwbench(factory, width=512)"
    )


def _folders(packages: tuple[str, ...]) -> dict[str, str]:
    specs = filter(None, map(find_spec, packages))
    return {
        spec.name: str(Path(spec.origin).parents[1 if spec.submodule_search_locations else 0])
        for spec in specs
        if spec.origin
    }
