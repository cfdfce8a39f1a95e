"""Finding the path behind a write that a view refused, and telling the user what to do."""

import os
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from . import overlay
from .paths import original
from .survey import LARGEST_COPIED_FILE
from .view import View

# Native libraries give the system's words, or their own, and often no path.
_REFUSAL = re.compile(
    r"Permission denied|Read-only file system|Value too large for defined data type"
    r"|cannot be opened|readonly database|unable to open database"
)
_QUOTED = re.compile(r"""'([^'\n]+)'|"([^"\n]+)\"""")
_LONGEST_PATH = 4096


def refused_write(error: BaseException, view: View) -> str | None:
    """In a launch: a message, if the error came of a write that could not be made private."""
    for each in _chain(error):
        if _REFUSAL.search(str(each)):
            for path in _paths_in(each):
                if _is_refused(path, view):
                    return _message(path, view)
    return None


def hint(text: str, view: View) -> str | None:
    """For a failure that is known only by its output, as that of another program is."""
    lines = [line for line in text.splitlines() if _REFUSAL.search(line)]
    if not lines or view.method == "none":
        return None
    return (
        f"A write may have been refused to keep your files as they are: {lines[-1].strip()}\n"
        "To make the writes in a folder real, name it with --hw-writable."
    )


def _chain(error: BaseException) -> list[BaseException]:
    """An error and those that led to it, the earliest first."""
    found = [error]
    while (cause := found[0].__cause__ or found[0].__context__) and cause not in found:
        found.insert(0, cause)
    return found


def _paths_in(error: BaseException) -> Iterator[Path]:
    """What may be the file: those that the error names, then the innermost frames' values."""
    values: list[object] = []
    if isinstance(error, OSError):
        values += [error.filename2, error.filename]
    for line in filter(_REFUSAL.search, str(error).splitlines()):
        values += [single or double for single, double in _QUOTED.findall(line)]
    if not any(values):
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            values += [x for name, x in frame.f_locals.items() if not name.startswith("__")]
    for value in values:
        if isinstance(value, str | os.PathLike):
            text = str(os.fspath(value))
            if 0 < len(text) < _LONGEST_PATH and "\0" not in text:
                yield Path(os.path.realpath(text))


def _is_refused(path: Path, view: View) -> bool:
    if any(map(path.is_relative_to, [*overlay.DRIVERS, *map(Path, view.real)])):
        return False
    nearest = next(filter(os.path.exists, [path, *path.parents]))
    if view.method == "landlock":
        return os.access(nearest, os.W_OK)  # which knows nothing of Landlock
    if view.method == "overlay":
        return bool(os.statvfs(nearest).f_flag & os.ST_RDONLY) or overlay.is_foreign(nearest)
    return False


def _message(path: Path, view: View) -> str:
    path = original(path)
    reason = "that place can't have an overlay, or another user or group owns it"
    if view.method == "landlock":
        reason = (
            "this machine has no overlays (see `hwbench doctor`), so only a relative path in the "
            f"project is redirected, and not a file over {LARGEST_COPIED_FILE >> 20} MiB or a "
            "very large folder"
        )
    folder = path if path.is_dir() else path.parent
    return (
        f"it tried to write {path}, which was refused and is as it was. That write can't be kept "
        f"private: {reason}. Have the job write to a new folder by a relative path, or let it "
        f"really change the files there with --hw-writable {folder}"
    )
