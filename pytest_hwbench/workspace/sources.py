"""Which of a checkout's packages are installed, or lie elsewhere in the user's tree."""

import filecmp
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from urllib.parse import unquote, urlparse

from pytest_hwbench.errors import HwbenchError

_INIT = "__init__.py"


class Sources:
    """The top-level packages and modules of a checkout, each known by the file that it runs."""

    def __init__(self, tree: Path, checkout: Path) -> None:
        self._tree = tree
        self._checkout = checkout
        self._tops = sorted(_tops(checkout), key=lambda file: (len(file.parts), file))
        self._sites = [Path(entry) for entry in sys.path if entry.endswith("-packages")]

    def renamed(self) -> dict[str, str]:
        """By name, those that the tree does not have in the same place."""
        gone = (file for file in reversed(self._tops) if not self._in_tree(file).exists())
        return {_body(file).stem: str(file) for file in gone}

    def copied(self) -> dict[str, str | None]:
        """The source of each that an install copied, or None if the checkout has none."""
        projects = dict(self._installed_projects())
        namesakes = self._namesakes()
        found: dict[str, str | None] = {}
        for installed in projects.keys() | namesakes.keys():
            source = max(namesakes[installed], key=lambda x: _common(x, installed), default=None)
            if installed in projects:
                home = projects[installed]
            elif source and self._is_copy(installed, source):
                home = _body(source)
            else:
                continue
            # A vendored library that no side changed keeps its compiled parts.
            same = home != self._checkout and not _differing(home, self._in_tree(home), whole=True)
            if not same or (source and _differing(_body(source), _body(installed))):
                found[str(installed)] = str(source) if source else None
        return found

    def check_installed_is_current(self, path: list[str]) -> None:
        """Raise if the code under test would import a copy that lacks the tree's changes."""
        for installed, source in self.copied().items():
            if source is None:
                continue
            copy, theirs = _body(Path(installed)), _body(Path(source))
            ours = self._in_tree(theirs)
            if PathFinder.find_spec(copy.stem, path):
                continue  # The tree's own comes first.
            if stale := _differing(ours, theirs) & _differing(ours, copy):
                raise HwbenchError(
                    f"the code under test would not be your working tree's: it imports {copy}, "
                    f"which lacks your change to {ours / min(stale)}. Install the project again, "
                    "or install it with `pip install -e`"
                )

    def _in_tree(self, path: Path) -> Path:
        return self._tree / path.relative_to(self._checkout)

    def _namesakes(self) -> defaultdict[Path, list[Path]]:
        """Installed files, with those of the checkout that could be imported by the same name."""
        found = defaultdict(list)
        for file in self._tops:
            parts = file.relative_to(self._checkout).parts
            for start in range(len(parts) - (file.name == _INIT)):  # It may be in a namespace.
                for site in self._sites:
                    if _is_top(installed := site.joinpath(*parts[start:]), site):
                        found[installed].append(file)
        return found

    def _installed_projects(self) -> Iterator[tuple[Path, Path]]:
        """What `pip install FOLDER` copied from the tree, with the checkout's FOLDER."""
        for distribution in metadata.distributions(path=list(map(str, self._sites))):
            origin = json.loads(distribution.read_text("direct_url.json") or "{}")
            if "dir_info" not in origin or origin["dir_info"].get("editable"):
                continue
            folder = Path(unquote(urlparse(origin["url"]).path)).resolve()
            if not folder.is_relative_to(self._tree):
                continue
            home = self._checkout / folder.relative_to(self._tree)
            site = Path(str(distribution.locate_file("")))
            for file in distribution.files or ():
                if file.suffix in (".py", ".so") and _is_top(site / file, site):
                    yield site / file, home

    def _is_copy(self, installed: Path, source: Path) -> bool:
        """Tell a copy of unknown origin from a library that only shares the name."""
        common = _common(source, installed)
        if 2 * common <= _common(installed, installed):
            return False
        ours = self._in_tree(source)
        return common > 1 or (ours.is_file() and filecmp.cmp(ours, installed, shallow=False))


def _tops(checkout: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(checkout):
        folders[:] = [name for name in folders if name != ".git"]
        if _INIT in files and Path(folder) != checkout:
            folders.clear()
            yield Path(folder, _INIT)
        else:
            yield from (Path(folder, x) for x in files if x.endswith(".py") and x != _INIT)


def _is_top(file: Path, site: Path) -> bool:
    """Whether an installed file is there, and no package holds its module."""
    if not file.is_file():
        return False
    folders = _body(file).relative_to(site).parents[:-1]
    return not any((site / folder / _INIT).exists() for folder in folders)


def _body(top: Path) -> Path:
    """A package's folder, or a module's file."""
    return top.parent if top.name == _INIT else top


def _files(body: Path) -> list[Path]:
    found = (path for path in [body, *body.rglob("*")] if path.is_file() and path.suffix != ".pyc")
    return [path.relative_to(body) for path in found]


def _common(source: Path, installed: Path) -> int:
    """How many of a source's modules are installed."""
    if source.name != _INIT:
        return 1
    names = (file.relative_to(source.parent) for file in source.parent.rglob("*.py"))
    return sum((installed.parent / name).exists() for name in names)


def _differing(one: Path, other: Path, *, whole: bool = False) -> set[Path]:
    """The files of one folder that differ in another. With `whole`, missing ones count too."""

    def differs(name: Path) -> bool:
        if not (other / name).is_file():
            return whole
        return not filecmp.cmp(one / name, other / name, shallow=False)

    return set(filter(differs, _files(one)))
