"""The files of another ref, and the way to run Python among them."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pytest_hwbench.cache import cache_folder
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.scratch import scratch_folder, writing_in
from pytest_hwbench.worker.boot import is_installed
from pytest_hwbench.worker.private import overlay
from pytest_hwbench.worker.private.mirror import PROJECT_ENTRIES, Mirror
from pytest_hwbench.worker.private.places import CACHE_VARIABLES, Places
from pytest_hwbench.worker.private.view import changes_of, layer_of, refusals_of
from pytest_hwbench.workspace import git
from pytest_hwbench.workspace.differences import Differences, differences
from pytest_hwbench.workspace.protection import protection
from pytest_hwbench.workspace.side import Interpreter, Ref
from pytest_hwbench.workspace.sources import Sources


class Checkout:
    """A commit's files in a temporary folder, and the layer that shows them in the user's tree."""

    def __init__(self, revision: git.Revision, scratch: Path, shared: Iterable[Path]) -> None:
        self.revision, self.tree = revision, revision.tree
        self._ref = Ref(
            project=str(self.tree), folder=str(scratch), method=protection(self.tree).method
        )
        self.folder = self._ref.export
        self._scratch = scratch
        self._shared = list(shared)
        self._hidden: list[Path] = []

    @classmethod
    @contextmanager
    def of(cls, revision: git.Revision, shared: Iterable[Path] = ()) -> Iterator["Checkout"]:
        """The commit also sees the tree's `shared` folders, though git may not know them."""
        with scratch_folder("hwbench-ref-") as scratch:
            checkout = cls(revision, scratch, shared)
            git.export(revision, checkout.folder)
            yield checkout

    def moved(self, path: str | Path) -> Path:
        """Where this process can read the commit's version of a path in the tree."""
        real = Path(path).resolve()
        if is_installed(real) or not real.is_relative_to(self.tree):
            return Path(path)
        return self.folder / real.relative_to(self.tree)

    def interpreter(
        self, start: Path, environ: Mapping[str, str], import_path: Sequence[str]
    ) -> Interpreter:
        """This Python, as it would be if the commit were checked out in the user's tree."""
        if not layer_of(self._scratch).exists():
            self.moved(start).mkdir(parents=True, exist_ok=True)
            with writing_in(self._scratch):
                self._make_layer(start, environ)
        return replace(
            Interpreter.here(),
            cwd=str(start.resolve()),
            environ=git.unbound_environ(environ),
            path=[entry for entry in import_path if not is_installed(entry)],
            ref=self._ref,
        )

    def check_tree_is_what_runs(self, ours: Interpreter) -> None:
        Sources(self.tree, self.folder).check_installed_is_current(ours.path)

    @contextmanager
    def kept_apart(self) -> Iterator[None]:
        """Fail if a process of this checkout tries to read a file that the working tree changed."""
        refusals = refusals_of(self._scratch)
        refusals.write_bytes(b"")
        try:
            yield
        except HwbenchError as error:
            _report_refusals(refusals)
            error.args = (self._with_hidden_files(str(error)),)
            raise
        _report_refusals(refusals)

    def _make_layer(self, start: Path, environ: Mapping[str, str]) -> None:
        places = Places(environ, start)
        # An environment or a cache may lie in the tree, and is neither side's.
        shared = [*self._shared, Path(sys.prefix), Path(tempfile.gettempdir()), cache_folder()]
        shared += [*places.named(*CACHE_VARIABLES).values(), *places.private_caches()]
        found = differences(self.tree, self.folder, [path.resolve() for path in shared])
        self._hidden = found.hidden
        changed = [str(name) for name in [*found.replaced, *found.hidden]]
        changes_of(self._scratch).write_text(json.dumps(changed))
        refusals_of(self._scratch).touch()
        build = self._lay_over if self._ref.method == "overlay" else self._mirror
        git.borrow(self.revision, build(found))

    def _lay_over(self, found: Differences) -> Path:
        top = layer_of(self._scratch)
        top.mkdir()
        for name in [*found.replaced, *found.hidden]:
            (top / name).parent.mkdir(parents=True, exist_ok=True)
        for name in found.replaced:
            _copy(self.folder / name, top / name)
        for name in found.hidden:
            overlay.hide(top / name)
        return top

    def _mirror(self, found: Differences) -> Path:
        mirror = Mirror(layer_of(self._scratch))
        mirror.copy(self.tree, PROJECT_ENTRIES)
        for name in found.replaced:
            _copy(self.folder / name, mirror.replace(self.tree / name))
        for name in [*found.hidden, Path(".git")]:
            mirror.replace(self.tree / name)
        return mirror.path_of(self.tree)

    def _with_hidden_files(self, message: str) -> str:
        """A script that was given a new file says only that the file is missing."""
        lines = [line for line in message.splitlines() if "No such file" in line or "find" in line]
        for name in self._hidden:
            if any(str(name) in line for line in lines):
                return (
                    f"{message}\n{name} is in your working tree and not in the ref. "
                    "If it is data for both sides, have git ignore it."
                )
        return message


def _copy(source: Path, target: Path) -> None:
    if source.is_dir() and not source.is_symlink():
        shutil.copytree(source, target, symlinks=True)
    else:
        shutil.copy2(source, target, follow_symlinks=False)


def _report_refusals(path: Path) -> None:
    if lines := set(path.read_bytes().splitlines()):
        raise HwbenchError(
            "the ref's side tried to read the working tree's version of "
            f"{', '.join(sorted(map(os.fsdecode, lines)))}. This machine has no overlays (see "
            "`hwbench doctor`), so the ref has its own files at another path. Reach them by a "
            "relative path, from `__file__`, or through an argument or a variable"
        )
