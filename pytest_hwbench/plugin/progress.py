"""Telling the user how a case is going, past pytest's capture of the test's output."""

import shutil
import sys
import time
from contextlib import nullcontext

import pytest

_LOG_INTERVAL_SECONDS = 10


class Progress:
    """On a terminal, one line that is rewritten. In a log, a new line now and then."""

    def __init__(self, config: pytest.Config, case_id: str) -> None:
        self._case_id = case_id
        self._quiet = config.option.verbose < 0
        self._capture = config.pluginmanager.get_plugin("capturemanager")
        self._in_xdist = hasattr(config, "workerinput")
        self._shown_at: float | None = None
        self._rewriting = False

    def show(self, text: str) -> None:
        if self._quiet:
            return
        now = time.monotonic()
        line = f"{self._case_id}: {text}"
        with self._capture.global_and_fixture_disabled() if self._capture else nullcontext():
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
