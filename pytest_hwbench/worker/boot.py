"""Run a module with the imports of one side of a comparison.

    python -P boot.py IMPORTS_JSON MODULE [ARGUMENT ...]

This file is run by path and uses only the standard library: the interpreter may have neither
pytest_hwbench nor pytest, or may have the project installed from the user's tree when it is a
checkout of another ref that must run. IMPORTS_JSON holds:

path      folders to put first on `sys.path`
pinned    {package: folder}, taken from that folder whatever is installed
borrowed  {package: folder}, taken from that folder only if it is not installed
moved     [tree, checkout] or null: what would come from the tree comes from the checkout
"""

import json
import runpy
import sys
from collections.abc import Sequence
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType


def is_installed(path: str | Path) -> bool:
    """Whether a path belongs to the interpreter or its packages, and not to a project."""
    path = Path(path)
    return (
        "site-packages" in path.parts
        or "dist-packages" in path.parts
        or any(path.is_relative_to(Path(sys.base_prefix, lib)) for lib in ("lib", "lib64"))
    )


def relocate(path: str | Path, tree: Path, checkout: Path) -> Path:
    """The checkout's counterpart of a path in the tree; any other path is returned as it is."""
    real = Path(path).resolve()
    if is_installed(real) or real.is_relative_to(checkout) or not real.is_relative_to(tree):
        return Path(path)
    return checkout / real.relative_to(tree)


class FolderFinder:
    """Finds the named top-level packages in the given folders."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


class CheckoutFinder:
    """Takes a project's modules from the checkout, however the project is installed."""

    def __init__(self, tree: Path, checkout: Path) -> None:
        self._tree = tree
        self._checkout = checkout

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec is None:
            return None
        if not spec.has_location or spec.origin is None:
            if spec.submodule_search_locations:  # a namespace package
                spec.submodule_search_locations = [
                    str(relocate(folder, self._tree, self._checkout))
                    for folder in spec.submodule_search_locations
                ]
            return spec
        if is_installed(spec.origin):
            return self._project_package(name) or spec
        moved = relocate(spec.origin, self._tree, self._checkout)
        if moved == Path(spec.origin):
            return spec
        if not moved.exists():
            raise ModuleNotFoundError(f"No module named {name!r} in the other ref", name=name)
        return spec_from_file_location(name, moved)

    def _project_package(self, name: str) -> ModuleSpec | None:
        """The checkout's source for a package that `pip install .` copied."""
        if "." in name or name in sys.stdlib_module_names:
            return None
        spec = PathFinder.find_spec(name, [str(self._checkout / "src"), str(self._checkout)])
        if spec is None or not spec.has_location:
            return None
        # A script such as evaluate.py may only share its name with a library.
        owners = metadata.packages_distributions().get(name, [])
        origins = [metadata.distribution(owner).read_text("direct_url.json") for owner in owners]
        from_tree = any(self._tree.as_uri() in (origin or "") for origin in origins)
        in_src = Path(str(spec.origin)).parent.parent == self._checkout / "src"
        return spec if from_tree or in_src else None


def main() -> None:
    imports = json.loads(sys.argv[1])
    if imports["moved"]:
        tree, checkout = map(Path, imports["moved"])
        sys.path[:] = [str(relocate(entry, tree, checkout)) for entry in sys.path]
        sys.meta_path.insert(0, CheckoutFinder(tree, checkout))
    sys.path[:0] = imports["path"]
    sys.meta_path.insert(0, FolderFinder(imports["pinned"]))
    sys.meta_path.append(FolderFinder(imports["borrowed"]))
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
