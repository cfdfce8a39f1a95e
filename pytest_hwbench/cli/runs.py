"""Whole pytest runs, for the commands that are made of them."""

import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pytest_hwbench.launch.signals import unwinding_on
from pytest_hwbench.scratch import lifeline, scratch_folder
from pytest_hwbench.worker.processes import die_with_parent

_CLEANUP_SECONDS = 120


@contextmanager
def workspace(command: str) -> Iterator[Path]:
    """A temporary folder, for a command that ends in good order when it is told to stop."""
    with (
        unwinding_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP),
        scratch_folder(f"hwbench-{command}-") as folder,
    ):
        yield folder


def output_of(command: list[str], **how: Any) -> str:
    """Run pytest, which is interrupted if this process ends. `how` is for `subprocess.Popen`."""
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        pass_fds=[lifeline()],
        start_new_session=True,  # The terminal's SIGINT as well would cut its cleanup short.
        preexec_fn=_follow_parent,
        **how,
    ) as process:
        try:
            return str(process.communicate()[0])
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=_CLEANUP_SECONDS)
            process.kill()
            raise


def _follow_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores it.
    die_with_parent(signal.SIGINT)
