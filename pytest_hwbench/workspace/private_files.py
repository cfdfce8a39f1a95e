"""The host's part of a side's private files: where they are kept, and what stays real."""

import itertools
import json
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pytest_hwbench.cache import bytecode_folder, cache_folder
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.scratch import remove, scratch_folder, writing_in
from pytest_hwbench.worker.private import trackers, uploads
from pytest_hwbench.worker.private.mirror import CACHE_ENTRIES, PROJECT_ENTRIES, Mirror
from pytest_hwbench.worker.private.paths import (
    BYTECODE_VARIABLE,
    MIRROR_VARIABLE,
    PROJECT_VARIABLE,
    REAL_VARIABLE,
)
from pytest_hwbench.worker.private.places import CACHE_VARIABLES, Places
from pytest_hwbench.worker.private.relocation import Relocation
from pytest_hwbench.worker.private.view import Method, View, refusals_of
from pytest_hwbench.worker.protocol import SIMULATED_GPUS, Factory, Job
from pytest_hwbench.workspace.protection import protection
from pytest_hwbench.workspace.side import Interpreter, Side

_STORAGE_CHECKS = ("pytest_hwbench.workloads.hardware", "pytest_hwbench.health.checks")
_FEW_MODULES = 60
"""Compiling these takes about a quarter of a second."""
_ABSOLUTE_PATH = re.compile(r"(?:^|(?<=[=:,]))/[^=:,]+")


class PrivateFiles(ExitStack):
    """The files of one side's launches, and of their fork server. They go when this is closed."""

    def __init__(self, side: Side) -> None:
        super().__init__()
        given = side.interpreter
        self._given = given
        self._project = given.project
        self._start = Path(given.cwd).resolve()
        self._places = Places(given.environ, self._start)
        self._numbers = itertools.count()
        self._running: set[Path] = set()
        method = given.ref.method if given.ref else protection(self._project).method
        _check_protected(side, method)
        self.folder = self.enter_context(scratch_folder())
        # The server's libraries have read these two paths, so they stay the same for all launches.
        self._held_back = self.folder / "held-back"
        self._mirror = None if method == "overlay" else self.folder / "mirror"
        self.view = View(
            method=method,
            project=str(self._project),
            checkout=given.ref.folder if given.ref else None,
        )
        self.view = replace(self.view, real=tuple(map(str, self._real_places(side))))
        self._relocate = Relocation(self._moves())
        self.interpreter = self._interpreter()

    @contextmanager
    def launch(self, job: Job) -> Iterator[Job]:
        """The job as its workers are to get it, with files that last for the block."""
        folder = self.folder / str(next(self._numbers))
        with ExitStack() as stack:
            stack.callback(remove, folder)
            with writing_in(self.folder):
                folder.mkdir()
            if job.factory is None and job.command is None:  # The probes are ours.
                yield replace(job, folder=str(folder))
                return
            named = list(self._named_folders(job))
            if not self._running:  # Only the health checks have several launches at once.
                self.renew(named)
            self._running.add(folder)
            stack.callback(self._running.remove, folder)
            yield replace(
                job,
                factory=job.factory and self.moved(job.factory),
                arguments=self._relocate(job.arguments),
                command=job.command
                and replace(job.command, words=self._relocate(job.command.words)),
                folder=str(folder),
                view=replace(self.view, named=tuple(map(str, named))),
                held_back_folder=str(self._held_back),
            )

    def moved(self, factory: Factory) -> Factory:
        return replace(factory, file=self._relocate(factory.file))

    def _real_places(self, side: Side) -> list[Path]:
        given, job, places = self._given, side.job, self._places
        caches = [cache_folder().resolve(), *places.downloads(), *places.neuron_caches()]
        if job.command is None:
            caches += places.compile_caches()
        for folder in caches:
            with suppress(OSError):  # The job finds out, if it needs the cache.
                folder.mkdir(parents=True, exist_ok=True)
        # A cache may be set to a folder that holds far more, as with `HF_HUB_CACHE=.`.
        found = [
            path
            for path in [*caches, *map(Path, given.temporary)]
            if not (self._project.is_relative_to(path) or places.home.is_relative_to(path))
        ]
        for path in [Path(each) for each in given.writable if "://" not in each]:
            found.append(path)
            try:
                if not path.exists():
                    path.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise HwbenchError(f"--hw-writable: can't make {path}: {error.strerror}") from None
        if job.factory and job.factory.module in _STORAGE_CHECKS and "/" in job.case.data:
            found.append(Path(job.case.data).resolve())  # It is this disk that they time.
        if SIMULATED_GPUS in given.environ:
            found.append(Path(given.environ[SIMULATED_GPUS]))
        if given.ref:
            # A real folder would show the ref the working tree's files.
            changed = self.view.changed_files()
            found = [
                path
                for path in found
                if not path.is_relative_to(self._project)
                or not any(x.is_relative_to(path) or path.is_relative_to(x) for x in changed)
            ]
            found.append(refusals_of(Path(given.ref.folder)))
        return [self.folder, *(path for path in found if path.exists())]

    def _named_folders(self, job: Job) -> Iterator[Path]:
        """Where the job starts, and what its arguments and its variables name."""
        words = [*(job.command.words if job.command else ()), *map(str, job.arguments.values())]
        paths = [self._start, self._places.home, Path("/var/tmp")]
        for word in [*words, *self._given.environ.values()]:
            paths += map(Path, _ABSOLUTE_PATH.findall(word))
        paths += [self._start / word.rpartition("=")[2] for word in words]
        found = set()
        for path in set(paths):
            with suppress(OSError, ValueError, StopIteration):  # Any text may look like a path.
                found.add(next(x for x in [path, *path.parents] if x.is_dir()).resolve())
        return iter(sorted(found))

    def _moves(self) -> dict[Path, Path]:
        """Where the mirror has the folders that a job knows by their whole paths."""
        if self._mirror is None:
            return {}
        moves = {}
        for folder in self._mirrored():
            moves[folder] = self._mirror.joinpath(*folder.parts[1:])
        # A shell spells a path as it was typed, perhaps through a link.
        typed = Path(self._given.environ.get("PWD", "/"))
        for spelling in [typed, *typed.parents]:
            if spelling.resolve() in moves:
                moves[spelling] = moves[spelling.resolve()]
        if self.view.layer:  # The ref's test ran there.
            moves[self.view.layer] = self._mirror
        return moves

    def _mirrored(self) -> list[Path]:
        folders = [self._project]
        in_layer = self.view.layer and self._start.is_relative_to(self.view.layer)
        if not (in_layer or self._start.is_relative_to(self._project)):
            folders.insert(0, self._start)
        return [folder for folder in folders if folder != Path("/")]

    def _interpreter(self) -> Interpreter:
        given = self._given
        addresses = [each for each in given.writable if "://" in each]
        environ = self._relocate(given.environ)
        cwd = self._relocate(str(self._start))
        if self._mirror:
            environ |= {MIRROR_VARIABLE: str(self._mirror), "PWD": cwd}
            for name, path in self._places.named(*CACHE_VARIABLES).items():
                if self._mirror not in Path(environ[name]).parents:
                    environ[name] = str(self._mirror.joinpath(*path.parts[1:]))
            environ["HOME"] = str(self._mirror.joinpath(*self._places.home.parts[1:]))
        environ |= trackers.offline_variables(environ, self._held_back, addresses)
        environ |= uploads.variables(self._held_back, addresses)
        environ |= {PROJECT_VARIABLE: str(self._project), "TMPDIR": str(self.folder)}
        environ[BYTECODE_VARIABLE] = str(bytecode_folder())
        environ[REAL_VARIABLE] = json.dumps(self.view.real)
        return replace(
            given,
            cwd=cwd,
            environ=environ,
            path=self._relocate(given.path),
            package_parent=self._relocate(given.package_parent)
            if given.ref
            else given.package_parent,
        )

    def renew(self, named: list[Path] | None = None) -> None:
        """Throw away what the last launch left, and start from the real files."""
        with writing_in(self.folder):
            remove(self._held_back)
            self._held_back.mkdir()
            if self._mirror is None:
                return
            remove(self._mirror)
            mirror = Mirror(self._mirror, [Path(path) for path in self.view.real])
            mirror.open_folder(self._places.home)
            for cache in self._places.private_caches():
                if not (cache.is_relative_to(self._project) or cache in self._places.home.parents):
                    mirror.copy(cache, CACHE_ENTRIES)
            for folder in self._mirrored():
                source = None
                if self.view.layer and folder == self._project:
                    source = self.view.layer.joinpath(*folder.parts[1:])
                mirror.copy(folder, PROJECT_ENTRIES, source)
            for folder in named or ():
                if folder.is_relative_to(self._project) and mirror.path_of(folder).is_dir():
                    mirror.open_folder(folder)


class SharedCaches:
    """The real caches from which one launch can gain by another's work, as they are now."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._places = Places(interpreter.environ, Path(interpreter.cwd))
        self._downloads = self._places.state_of_downloads()
        self._modules = self._count_modules()

    def have_grown(self) -> bool:
        has_compiled = self._count_modules() - self._modules > _FEW_MODULES
        return has_compiled or self._places.state_of_downloads() != self._downloads

    @staticmethod
    def _count_modules() -> int:
        return sum(len(files) for _, _, files in os.walk(bytecode_folder()))


def _check_protected(side: Side, method: Method) -> None:
    if method == "none" and side.job.command and not side.interpreter.writable:
        example = shlex.quote(os.path.relpath(side.interpreter.project / "out"))
        raise HwbenchError(
            "this kernel can't protect your files from the script, since it allows neither "
            "overlays nor Landlock (see `hwbench doctor`), so the script was not run. If it may "
            f"change files, say where, as with `--hw-writable {example}`"
        )
