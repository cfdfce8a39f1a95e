"""Run a module with the files and the imports of one side of a comparison.

    python -P boot.py IMPORTS_JSON MODULE [ARGUMENT ...]

This file is run by path and uses only the standard library: the interpreter may have neither
pytest_hwbench nor pytest, or may have the project installed from the user's tree when it is
another ref that must run. IMPORTS_JSON holds:

entry     the fields of an `Entry` (private/view.py), or null to see the real files
path      folders to put first on `sys.path`
pinned    {package: folder}, taken from that folder whatever is installed
borrowed  {package: folder}, taken from that folder only if it is not installed
moved     [the project's own path, the path at which this side has it], or null
copied    {installed file: its source in the ref, or null}, for a project that is installed
renamed   {package: its file in the ref}, for one that the tree keeps in another folder

All but `path` also holds in each Python that the module starts, through startup/sitecustomize.py.
"""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from functools import cache, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

_VARIABLE = "HWBENCH_IMPORTS"
_STARTUP = Path(__file__).with_name("startup")
_PRIVATE = "hwbench_private"


def is_installed(path: str | Path) -> bool:
    """Whether a path belongs to the interpreter or its packages, and not to a project."""
    path = Path(path)
    return (
        "site-packages" in path.parts
        or "dist-packages" in path.parts
        or any(path.is_relative_to(Path(sys.base_prefix, lib)) for lib in ("lib", "lib64"))
    )


class FolderFinder:
    """Finds the named top-level packages in the given folders."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


class ProjectFinder:
    """Takes a project's modules from this side's files, however the project is installed."""

    def __init__(self, imports: dict[str, Any]) -> None:
        self._tree, self._own = map(Path, imports["moved"])
        self._copied: dict[str, str | None] = imports["copied"]
        self._renamed: dict[str, str] = imports["renamed"]
        # The temporary folder may lie in the tree, with this side's files in it.
        view = imports["entry"]["view"]
        self._neutral = [
            x for x in [view["checkout"], *view["real"]] if x and self._tree in Path(x).parents
        ]

    def counterpart(self, path: str) -> Path | None:
        """Where this side has a path of the project's tree. None for any other path."""
        if _holds_libraries(path.rpartition(os.sep)[0]):
            return None
        real = Path(path).resolve()
        if not real.is_relative_to(self._tree) or is_installed(real):
            return None
        if any(map(real.is_relative_to, self._neutral)):
            return None
        return self._own / real.relative_to(self._tree)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec is None:
            # The folder that an install points to may not be in the ref.
            file = self._renamed.get(name)
            return spec_from_file_location(name, file) if file else None
        if not spec.has_location or spec.origin is None:
            if name in self._renamed and self._renamed[name].endswith("/__init__.py"):
                # All that the ref sees of the tree's package is its ignored files.
                return spec_from_file_location(name, self._renamed[name])
            if spec.submodule_search_locations:  # a namespace package
                spec.submodule_search_locations = [
                    str(self.counterpart(folder) or folder)
                    for folder in spec.submodule_search_locations
                ]
            return spec
        if spec.origin in self._copied:
            source = self._copied[spec.origin]
        elif moved := self.counterpart(spec.origin):
            source = str(moved) if moved.exists() else self._renamed.get(name)
        else:
            return spec
        if source is None:
            raise ModuleNotFoundError(
                f"No module named {name!r} in the other ref; {spec.origin} is the working tree's",
                name=name,
            )
        return spec if source == spec.origin else spec_from_file_location(name, source)


@cache
def _holds_libraries(folder: str) -> bool:
    """Asked once a folder, so that the ref's processes start as fast as the other side's."""
    return os.sep in folder and is_installed(Path(folder).resolve())


def _private(module: str) -> Any:
    """A module of the package `private` that lies beside this file."""
    if _PRIVATE not in sys.modules:
        spec = spec_from_file_location(
            _PRIVATE, Path(__file__).with_name("private") / "__init__.py"
        )
        assert spec
        sys.modules[_PRIVATE] = module_from_spec(spec)
    return import_module(f"{_PRIVATE}.{module}")


def _hand_down(imports: dict[str, Any]) -> None:
    """Have every Python that this process starts import as it does, whatever its environment."""

    def with_ours(environ: Mapping[str, str]) -> dict[str, str]:
        ours = {name: value for name, value in os.environ.items() if name.startswith("HWBENCH_")}
        given = os.fspath(environ.get("PYTHONPATH", ""))
        entries = given.split(os.pathsep) if given else []
        kept = [entry for entry in entries if not entry.endswith("/worker/startup")]
        return {
            **ours,
            **environ,
            _VARIABLE: json.dumps(imports),
            "HWBENCH_STARTUP": str(_STARTUP),
            "PYTHONPATH": os.pathsep.join([str(_STARTUP), *kept]),
        }

    def wrap(subprocess: Any) -> None:
        start = subprocess.Popen.__init__

        @wraps(start)
        def start_with_imports(*arguments: Any, **keywords: Any) -> None:
            if keywords.get("env") is not None:
                keywords["env"] = with_ours(keywords["env"])
            start(*arguments, **keywords)

        subprocess.Popen.__init__ = start_with_imports

    os.environ.update(with_ours(os.environ))
    _private("imports").when_imported("subprocess", wrap)


def _redirect(imports: dict[str, Any]) -> None:
    if imports["moved"]:
        finder = ProjectFinder(imports)
        # A folder that the ref lacks stays, so that a package that has moved is still found.
        counterparts = [(finder.counterpart(entry), entry) for entry in sys.path]
        sys.path[:] = [str(new) if new and new.exists() else old for new, old in counterparts]
        sys.meta_path.insert(0, finder)
    sys.meta_path.append(FolderFinder(imports["borrowed"]))
    if imports["entry"]:
        _private("inside").adapt(imports["entry"])
    _hand_down(imports)
    sys.meta_path.insert(0, FolderFinder(imports["pinned"]))


def inherit() -> None:
    """In a Python that a side has started: import as that side does, and attach to its launch."""
    if _VARIABLE not in os.environ or any(word.endswith("/worker/boot.py") for word in sys.argv):
        return
    imports = json.loads(os.environ[_VARIABLE])
    _redirect(imports)
    if "HWBENCH_LAUNCH" in os.environ:
        import_module("pytest_hwbench.worker.command.attach").attach()
    elif "HWBENCH_SAMPLES" in os.environ:
        import_module("pytest_hwbench.worker.sampler").start_if_inherited()


def main() -> None:
    import runpy

    imports = json.loads(sys.argv[1])
    path = imports.pop("path")
    if imports["entry"]:
        _private("view").Entry.from_fields(imports["entry"]).enter()
    _redirect(imports)
    sys.path[:0] = path
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
