"""Which installed packages a process has imported, and the names and versions that pip knows."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pytest_hwbench.worker.boot import is_installed


@dataclass(frozen=True)
class Imported:
    """A top-level package, or one that lies directly in a namespace."""

    name: str
    version: str
    distribution: str
    site: str
    """The folder that it is installed in."""


def imported() -> Iterator[Imported]:
    modules = sys.modules.copy()
    for name in sorted(modules):
        parent = name.rpartition(".")[0]
        if name.startswith("_") or name.partition(".")[0] in sys.stdlib_module_names:
            continue
        # Not getattr: lazy modules import on access.
        found, outer = (getattr(modules.get(each), "__dict__", {}) for each in (name, parent))
        in_namespace = "." not in parent and "__path__" in outer and not outer.get("__file__")
        file = found.get("__file__")
        if (parent and not in_namespace) or not isinstance(file, str):
            continue
        if not (name == "torch" or is_installed(file)):
            continue
        body = Path(file).parent if "__path__" in found else Path(file)
        site = body.parents[name.count(".")]
        distribution, version = _distribution_of(name, site)
        own = found.get("__version__") or found.get("_objects", {}).get("__version__")
        if version := own if isinstance(own, str) else version:
            yield Imported(name, str(version), distribution, str(site))


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _distribution_of(name: str, site: Path) -> tuple[str, str | None]:
    """`importlib.metadata` would read every package's list of files, which takes a second."""
    if folder := _distributions(site).get(normalized(name)) or _owners(site).get(name):
        distribution, _, version = folder.stem.partition("-")
        return normalized(distribution), version
    return normalized(name), None


@cache
def _distributions(site: Path) -> dict[str, Path]:
    return {normalized(path.name.partition("-")[0]): path for path in site.glob("*-*.dist-info")}


@cache
def _owners(site: Path) -> dict[str, Path]:
    """The distributions that have no package of their own name, by the packages that they have."""
    owners = {}
    for name, folder in _distributions(site).items():
        if not (site / name.replace("-", "_")).exists():
            with suppress(OSError):
                listing = (folder / "RECORD").read_text(errors="replace")
                for path in re.findall(r"(?m)^(\w+(?:/\w+)?)(?:/__init__)?\.py,", listing):
                    owners[path.removesuffix("/__init__").replace("/", ".")] = folder
    return owners
