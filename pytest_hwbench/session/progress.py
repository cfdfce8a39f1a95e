"""Telling the user how a case is going."""

import shutil
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

_LOG_INTERVAL_SECONDS = 10


class Progress:
    """On a terminal, one line that is rewritten. In a log, a new line now and then."""

    def __init__(
        self,
        case_id: str,
        *,
        position: str = "",
        quiet: bool = False,
        in_xdist: bool = False,
        uncaptured: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`uncaptured` lets output past pytest's capture. `position` ends each line."""
        self.last_text = "starting"
        self._case_id = case_id
        self._position = position
        self._quiet = quiet
        self._in_xdist = in_xdist
        self._uncaptured = uncaptured
        self._shown_at: float | None = None
        self._rewriting = False

    def show(self, text: str) -> None:
        self.last_text = text or self.last_text
        if self._quiet:
            return
        now = time.monotonic()
        line = f"{self._case_id}: {text}{self._position * bool(text)}"
        with self._uncaptured():
            # An xdist worker's stdout belongs to its connection.
            stream = sys.stderr if self._in_xdist else sys.stdout
            start = "\n" if self._shown_at is None else ""
            if stream.isatty() and not self._in_xdist:
                self._rewriting = True
                stream.write(f"{start}\r\x1b[K{line[1 - shutil.get_terminal_size().columns :]}")
            elif self._shown_at is None or now - self._shown_at >= _LOG_INTERVAL_SECONDS:
                stream.write(f"{start}{line}\n")
            else:
                return
            stream.flush()
        self._shown_at = now

    def close(self) -> None:
        if self._rewriting:
            self.show("")
