"""What each Python process of a side does first, so that a job in its view works as it would."""

import builtins
import errno
import io
import os
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

from . import uploads
from .paths import BYTECODE_VARIABLE

_PACKAGE = str(Path(__file__).parents[2])


def adapt(entry: dict[str, Any]) -> None:
    """`entry` has the fields of the `Entry` by which this process, or its parent, entered."""
    _let_renames_cross_mounts()
    if entry["role"] != "tests":
        uploads.install()
    if entry["role"] == "keeper":
        _keep_libraries_bytecode()
    if entry["view"]["checkout"] and entry["view"]["method"] != "overlay":
        from .view import View, refusals_of

        view = View.from_fields(entry["view"])
        changed = _ChangedFiles(view.changed_files(), refusals_of(Path(view.checkout or "")))
        changed.watch_opening(kernel_refuses=view.method == "landlock")
        try:
            changed.refuse(sys.argv[0])
        except PermissionError as error:  # Python would print it, and go on to run the script.
            print(error, file=sys.stderr, flush=True)
            os._exit(1)


def _keep_libraries_bytecode() -> None:
    """uv installs no bytecode. What a launch compiles is private, so each would compile torch."""
    cache = os.environ.get(BYTECODE_VARIABLE)
    if not cache:
        return
    machinery: Any = sys.modules["_frozen_importlib_external"]
    usual = machinery.cache_from_source

    def cache_from_source(source: Any, *arguments: Any, **keywords: Any) -> Any:
        path = usual(source, *arguments, **keywords)
        is_library = "-packages/" in path or path.startswith(_PACKAGE)
        if is_library and not os.access(path, os.F_OK):
            return f"{cache}/{path.lstrip('/').replace('/__pycache__/', '/')}"
        return path

    machinery.cache_from_source = cache_from_source


def _let_renames_cross_mounts() -> None:
    """Rename by copying, where the kernel takes two overlays for two disks.

    Without root, it also refuses to rename a folder that was there before the launch.
    """
    rename = os.rename

    def patient(original: Callable[..., None]) -> Any:
        def move(src: Any, dst: Any, **folders: Any) -> None:
            try:
                original(src, dst, **folders)
            except OSError as error:
                if error.errno != errno.EXDEV or any(folders.values()):
                    raise
                _move_by_copying(Path(os.fsdecode(src)), Path(os.fsdecode(dst)), rename)

        return _like_a_built_in(move, original)

    os.rename, os.replace = patient(os.rename), patient(os.replace)


def _move_by_copying(source: Path, target: Path, rename: Callable[[Path, Path], None]) -> None:
    import shutil
    import tempfile

    with tempfile.TemporaryDirectory(dir=target.parent) as drafts:
        draft = Path(drafts, "draft")
        is_folder = source.is_dir() and not source.is_symlink()
        if is_folder:
            shutil.copytree(source, draft, symlinks=True)
        else:
            shutil.copy2(source, draft, follow_symlinks=False)
        rename(draft, target)
    if is_folder:
        shutil.rmtree(source)
    else:
        source.unlink()


class _ChangedFiles:
    """The working tree's files that a ref must not read, where it can't have their paths."""

    def __init__(self, paths: Collection[Path], refusals: Path) -> None:
        self._paths = set(map(str, paths))
        self._refusals = refusals

    def refuse(self, file: Any) -> None:
        """Raise if a file is one of them, and write that down, since a job may hide the error."""
        if not isinstance(file, str | bytes | os.PathLike):
            return
        path = os.path.realpath(os.fsdecode(file))
        folder = path
        while folder and folder not in self._paths:
            folder = folder.rpartition("/")[0]
        if folder:
            with suppress(OSError), io.FileIO(self._refusals, "ab") as refusals:
                refusals.write(os.fsencode(path) + b"\n")
            cause = "It is the working tree's, and the other ref must not read it"
            raise PermissionError(errno.EACCES, cause, path)

    def watch_opening(self, *, kernel_refuses: bool) -> None:
        """Where the kernel refuses them, only a call that has failed needs a look."""

        def watched(original: Callable[..., Any], keyword: str) -> Any:
            def open_file(*arguments: Any, **keywords: Any) -> Any:
                file = arguments[0] if arguments else keywords.get(keyword)
                if not kernel_refuses:
                    self.refuse(file)
                try:
                    return original(*arguments, **keywords)
                except PermissionError:
                    self.refuse(file)
                    raise

            return _like_a_built_in(open_file, original)

        builtins.open = io.open = watched(io.open, "file")
        os.open = watched(os.open, "path")
        # The import system reads a module's source with this.
        io.open_code = vars(sys.modules["_io"])["open_code"] = watched(io.open_code, "path")


def _like_a_built_in(function: Callable[..., Any], original: Callable[..., Any]) -> Any:
    """A built-in binds to no class that holds it, and a plain function would."""
    wrapper = wraps(original)(partial(function))
    for group in (os.supports_dir_fd, os.supports_fd):
        if original in group:
            group.add(wrapper)
    return wrapper
