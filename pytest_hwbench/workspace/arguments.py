"""A script's arguments as they are recorded: the same in every clone, and in every run."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pytest_hwbench.redaction import redact_command
from pytest_hwbench.workspace.side import Interpreter


def recorded_arguments(words: Sequence[str], interpreter: Interpreter) -> list[str]:
    """For example, `--data={project}/data --out={tmp}/test_train/out --token=SECRET`."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 - a container's user may have none
    folders = [("home", home), ("project", interpreter.clone)]
    folders += [("tmp", Path(folder)) for folder in interpreter.temporary]
    names = {}
    for name, folder in folders:
        if folder != folder.parent:
            for spelling in (folder, folder.resolve()):
                names[re.escape(str(spelling))] = name
    names[re.escape(tempfile.gettempdir()) + "/tmp[a-z0-9_]{8}"] = "tempfile"
    return [_portable(word, names) for word in redact_command(words)]


def _portable(word: str, names: dict[str, str]) -> str:
    """`names` has the name of each folder, by a pattern for its path."""
    # The innermost folder goes first, since a project is often in a home.
    for folder in sorted(names, key=len, reverse=True):
        word = re.sub(rf"(?<![\w.}}-]){folder}(?![\w-])", f"{{{names[folder]}}}", word)
    # pytest numbers a test's folder by the tests that ran before it.
    return re.sub(r"(\{tmp\}/[\w.-]*?)\d+(?![\w.-])", r"\1", word)
