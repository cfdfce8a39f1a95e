"""Which protection for the user's files this machine gives."""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pytest_hwbench.scratch import check_room, scratch_folder
from pytest_hwbench.worker.private import landlock
from pytest_hwbench.worker.private.view import Method

_TRIAL = "import sys; sys.path.append(sys.argv.pop(1)); import private.trial as t; t.main()"


@dataclass(frozen=True)
class Protection:
    """The best method that works for a project."""

    method: Method
    why_no_overlay: str | None = None


def protection(project: Path) -> Protection:
    return _tried(project, tempfile.gettempdir())


@cache
def _tried(project: Path, temporary: str) -> Protection:
    """No setting tells: a seccomp profile, AppArmor or either file system can forbid overlays."""
    package = Path(landlock.__file__).parents[1]
    with scratch_folder(parent=Path(temporary)) as folder:
        trial = subprocess.run(
            [sys.executable, "-I", "-S", "-B", "-c", _TRIAL, package, project, folder],
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        check_room(folder)
    if trial.returncode == 0:
        return Protection("overlay")
    reason = trial.stderr.strip().rpartition("\n")[2]
    return Protection("landlock" if landlock.version() else "none", reason)
