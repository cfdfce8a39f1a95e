"""Keeping an earlier run's reports from outliving a run that fails early.

Every pytest run loads this. It reads the output options by itself, because the failure may be
that pytest could not parse the command line.
"""

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from pytest_hwbench.options import OUTPUT_FLAGS
from pytest_hwbench.redaction import redact
from pytest_hwbench.session.settings import absolute, named_in

RECORDING = pytest.StashKey[bool]()
"""Set when the recorder has taken the outputs over."""

# With one of these, pytest runs no case, and the last run's reports are still the latest.
_NOT_A_RUN = {
    *("--collect-only", "--collectonly", "--co", "--markers", "--cache-show"),
    *("--help", "-h", "--version", "-V", "--hw-describe-to"),
}


def discard_outputs(config: pytest.Config) -> None:
    if found := _outputs(config):
        from pytest_hwbench.reports import outputs

        outputs.discard(found)


def report_failure(config: pytest.Config) -> None:
    """As pytest exits, write the outputs if it never got as far as the recorder."""
    error = sys.exception()
    is_ours = any(str(word).startswith("--hw-") for word in config.invocation_params.args)
    if isinstance(error, pytest.UsageError) and is_ours:
        error.args = redact(error.args)  # pytest is about to print the words that it refused.
    if RECORDING not in config.stash and (found := _outputs(config)):
        from pytest_hwbench.reports import outputs

        outputs.write_failure(found, cause())


def cause() -> str:
    """Why pytest is ending early, from the exception that is being handled."""
    error = sys.exception()
    if error is None:
        return "pytest ended before it ran its tests: see its output"
    if isinstance(error, pytest.UsageError):
        return "\n".join(map(str, error.args))
    return f"pytest ended early: {type(error).__name__}: {error}".removesuffix(": ")


def is_run(words: list[str]) -> bool:
    return not any(word.partition("=")[0] in _NOT_A_RUN for word in words)


def _outputs(config: pytest.Config) -> dict[str, Path]:
    # xdist marks a worker's configuration only after it is parsed.
    if "PYTEST_XDIST_WORKER" in os.environ and sys.argv[0] == "-c":
        return {}
    start = config.invocation_params.dir
    words = list(map(str, config.invocation_params.args))
    settings = {}
    with suppress(AttributeError, TypeError, ValueError):  # pytest reports a wrong setting.
        added = shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
        words[:0] = [*config.getini("addopts"), *added]
        for kind, flag in OUTPUT_FLAGS.items():
            if value := config.getini(flag.removeprefix("--").replace("-", "_")):
                settings[kind] = absolute(value, config.inipath.parent if config.inipath else start)
    words = [each for word in words for each in _expanded(word, start)]
    return settings | named_in(words, start) if is_run(words) else {}


def _expanded(word: str, start: Path) -> list[str]:
    """pytest reads `@FILE` as the arguments on that file's lines."""
    if word.startswith("@"):
        with suppress(OSError, ValueError):
            return (start / word[1:]).read_text(encoding="utf-8").splitlines()
    return [word]
