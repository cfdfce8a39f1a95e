"""Telling the user how a case is going, past pytest's capture of the test's output."""

import shutil
import sys
import time
from contextlib import nullcontext

import pytest

from pytest_hwbench.plugin.case_ids import is_case
from pytest_hwbench.reports.wording import duration

_LOG_INTERVAL_SECONDS = 10


class Progress:
    """On a terminal, one line that is rewritten. In a log, a new line now and then."""

    def __init__(self, item: pytest.Item, case_id: str, started: float) -> None:
        """`started` is when the run began, on the monotonic clock."""
        config = item.config
        self._case_id = case_id
        self._quiet = config.option.verbose < 0
        self._capture = config.pluginmanager.get_plugin("capturemanager")
        self._in_xdist = hasattr(config, "workerinput")
        self._shown_at: float | None = None
        self._rewriting = False
        cases = [] if self._in_xdist else list(filter(is_case, item.session.items))
        self._position = ""
        if item in cases and len(cases) > 1:
            done = cases.index(item)
            left = done and (time.monotonic() - started) / done * (len(cases) - done)
            estimate = f", about {duration(round(left))} left" if done else ""
            self._position = f" [{done + 1} of {len(cases)}{estimate}]"

    def show(self, text: str) -> None:
        if self._quiet:
            return
        now = time.monotonic()
        line = f"{self._case_id}: {text}{self._position * bool(text)}"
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
