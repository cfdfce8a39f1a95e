"""What a process sees of the file system, and how it enters that view.

This package uses only the standard library and relative imports, since worker/boot.py loads it by
path, before it is settled which pytest_hwbench a side imports.
"""

import json
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from . import landlock, overlay

Method = Literal["overlay", "landlock", "none"]
"""How the kernel protects the user's files. Without overlays, a side works in a mirror."""


@dataclass(frozen=True, kw_only=True)
class View:
    """The files that one side sees, and which of its writes are real."""

    method: Method
    project: str
    checkout: str | None = None
    """For another ref, the folder that workspace/checkout.py has prepared."""
    real: tuple[str, ...] = ()
    """Where writes reach the real files."""
    named: tuple[str, ...] = ()
    """Folders that the job is likely to write in."""

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "View":
        fields = fields | {name: tuple(fields[name]) for name in ("real", "named")}
        return cls(**fields)

    @property
    def layer(self) -> Path | None:
        return layer_of(Path(self.checkout)) if self.checkout else None

    def enter(self, folder: Path, *, forks_launches: bool = False) -> None:
        """Make this process's files private. What it writes goes to `folder`, which must be real.

        The process must have one thread. If it `forks_launches`, each of those enters a new view,
        with nothing in it of what this one wrote.
        """
        real = [Path(path) for path in self.real]
        if self.method == "overlay":
            named = [Path(path) for path in self.named]
            overlay.cover_everything(folder, Path(self.project), self.layer, real, named)
            if not forks_launches:
                overlay.give_up_mounting()
                overlay.guard_automounts(real)
        elif self.method == "landlock":
            # The rules for reading would also hide files that are made later, for a later launch.
            unreadable = [] if forks_launches else self.changed_files()
            landlock.restrict([*overlay.DRIVERS, *real], unreadable)

    def join(self, pid: int) -> None:
        """Share the files of a process that has entered this view."""
        if self.method == "overlay":
            overlay.join(pid)
        else:
            self.enter(Path())  # A mirror is shared already, and only the rules are needed.

    def enter_for_tests(self, folder: Path) -> None:
        """Protect only the project, as another ref's pytest needs.

        Its fixtures are real, like those of the code under test. What they write in the project
        goes to the ref's layer, where its launches find it.
        """
        project = Path(self.project)
        assert self.layer
        if self.method == "overlay":
            overlay.cover_project(folder, project, self.layer)
            overlay.give_up_mounting()
        elif self.method == "landlock":
            writable = [*landlock.all_but([project]), *map(Path, self.real)]
            landlock.restrict(writable, self.changed_files())

    def changed_files(self) -> list[Path]:
        """The working tree's files and folders that are otherwise in this side's ref."""
        if not self.checkout:
            return []
        names = json.loads(changes_of(Path(self.checkout)).read_text())
        return [Path(self.project, name) for name in names]


@dataclass(frozen=True, kw_only=True)
class Entry:
    """How a new Python is to enter a view, before it imports anything of its side's."""

    view: View
    folder: str
    role: Literal["server", "keeper", "tests"]
    """A fork server, a command's keeper, or another ref's pytest."""

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Entry":
        fields = fields | {"view": View.from_fields(fields["view"])}
        return cls(**fields)

    def enter(self) -> None:
        if self.role == "keeper":
            self.view.enter(Path(self.folder))
        elif self.role == "server":
            # Libraries keep their bytecode, or each launch would compile all that it imports.
            folders = [Path(x) for x in sys.path if x.endswith("-packages")]
            libraries = tuple(str(x.resolve()) for x in [*folders, Path(os.__file__).parent])
            view = replace(self.view, real=self.view.real + libraries)
            view.enter(Path(self.folder), forks_launches=True)
        else:
            self.view.enter_for_tests(Path(self.folder))


def layer_of(checkout: Path) -> Path:
    """What turns the working tree into a ref: an overlay's layer, or else a whole mirror."""
    return checkout / "layer"


def changes_of(checkout: Path) -> Path:
    return checkout / "changes.json"


def refusals_of(checkout: Path) -> Path:
    """The list of the working tree's changed files that a ref's processes tried to read."""
    return checkout / "refusals"
