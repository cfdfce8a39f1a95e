"""Import, ahead of any launch, the libraries that a factory will need.

The project's own modules are read for their import statements but never run: what they do on
import (start a thread, touch a device, change a setting) must happen in each worker, as it does
in real training, and must not reach the probes.
"""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

from pytest_hwbench.worker.boot import is_installed
from pytest_hwbench.worker.protocol import Factory


def preload(factory: Factory) -> None:
    _follow(factory.file, factory.module.rpartition(".")[0], factory.name, set())


def _follow(file: str, package: str, function: str | None, seen: set[str]) -> None:
    if file in seen:
        return
    seen.add(file)
    for module, names in _imports(file, function):
        # A worker meets the same error where it matters, and reports it with its traceback.
        with suppress(Exception):
            absolute = resolve_name(module, package)
            if _is_library(absolute.partition(".")[0]):
                __import__(absolute, fromlist=names)
                continue
            for name in [absolute, *(f"{absolute}.{name}" for name in names)]:
                for spec in _project_modules(name):
                    _follow(str(spec.origin), spec.parent or "", None, seen)


def _imports(file: str, function: str | None) -> Iterator[tuple[str, list[str]]]:
    """The unconditional imports at the top of a file, in one function, and in those it names."""
    try:
        statements = ast.parse(Path(file).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return
    functions = {node.name: node for node in statements if isinstance(node, ast.FunctionDef)}
    wanted = [function]
    for name in wanted:
        if name and (found := functions.pop(name, None)):
            statements.extend(found.body)
            wanted.extend(node.id for node in ast.walk(found) if isinstance(node, ast.Name))
    for statement in statements:
        if isinstance(statement, ast.Try | ast.With):
            statements.extend(statement.body)
        elif isinstance(statement, ast.Import):
            yield from ((alias.name, []) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            module = "." * statement.level + (statement.module or "")
            yield module, [alias.name for alias in statement.names]


def _is_library(name: str) -> bool:
    if name in sys.modules or name in sys.stdlib_module_names:
        return True
    spec = find_spec(name)
    return spec is not None and any(
        is_installed(place) for place in spec.submodule_search_locations or [spec.origin or ""]
    )


def _project_modules(name: str) -> Iterator[ModuleSpec]:
    """The modules that importing a dotted name would run, found without running any."""
    top, *parts = name.split(".")
    spec = find_spec(top)
    while spec:
        if spec.has_location:
            yield spec
        if not parts or not spec.submodule_search_locations:
            return
        folders = list(spec.submodule_search_locations)
        spec = PathFinder.find_spec(f"{spec.name}.{parts.pop(0)}", folders)
