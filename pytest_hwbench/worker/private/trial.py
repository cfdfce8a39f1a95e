"""Finding out which protection this machine gives, by trying it in a process of its own.

python -I -S -c "...; trial.main()" PROJECT FOLDER
"""

import sys
from pathlib import Path

from . import overlay
from .view import View


def main() -> None:
    """Exit with the reason, unless a ref's launch could have overlays in this project."""
    project, folder = map(Path, sys.argv[1:])
    view = View(method="overlay", project=str(project), checkout=str(folder))
    assert view.layer
    try:
        view.layer.mkdir()
        overlay.hide(view.layer / "hidden")
        view.enter(folder / "view")
    except OSError as error:
        sys.exit(error.strerror)
