"""The debug log: every process that is started, and every message to or from one."""

import logging
import os
import re
import shlex
import sys
from functools import cache
from pathlib import Path
from typing import Any

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.redaction import redact

VARIABLE = "HWBENCH_DEBUG_LOG"

log = logging.Logger("hwbench")  # Not a registered one, which pytest would print at each failure.
log.disabled = True


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


@cache
def start(path: str) -> None:
    """Add to a log, here and in each pytest and agent that this process starts."""
    file = Path(path).absolute()
    try:
        if file.is_file() and file.stat().st_size:
            with file.open("rb") as earlier:
                if not re.match(rb"[\d:, -]+ hwbench\[", earlier.read(64)):
                    raise HwbenchError(f"{file} is not a debug log, so it was not written to")
        handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise HwbenchError(f"can't write {file}: {error.strerror}") from None
    handler.setFormatter(_Formatter("%(asctime)s hwbench[%(process)d] %(message)s"))
    log.addHandler(handler)
    log.disabled = False
    os.environ[VARIABLE] = str(file)
    sys.addaudithook(_note_process)


def start_if_asked() -> None:
    if path := os.environ.get(VARIABLE):
        start(path)


def _note_process(event: str, details: tuple[Any, ...]) -> None:
    """The environment is left out, since it may hold secrets."""
    if event == "subprocess.Popen":
        _, words, folder, _ = details
        log.debug("starts %s, in %s", shlex.join(map(os.fsdecode, words)), folder or ".")
