"""The files that a run writes: its results, and its Markdown and HTML reports."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.records.files import (
    FORMAT,
    check_output,
    check_writable,
    is_stream,
    write_record,
    write_text,
)
from pytest_hwbench.records.results import Results
from pytest_hwbench.redaction import redact

Outputs = Mapping[str, Path]
"""Each file's path, by its kind: `results`, `markdown` or `html`."""


def check(outputs: Outputs) -> None:
    """Refuse a path that holds something else, or whose folder can't be written."""
    for kind, path in outputs.items():
        check_output(path, kind)
    for folder in {path.resolve().parent for path in outputs.values() if not is_stream(path)}:
        check_writable(folder)


def check_distinct(paths: Mapping[str, Path]) -> None:
    """Refuse two options that name one file. `paths` is keyed by the options' flags."""
    flags: dict[Path, str] = {}
    for flag, path in paths.items():
        if not is_stream(path) and (other := flags.setdefault(path.resolve(), flag)) != flag:
            raise HwbenchError(f"{other} and {flag} both name {path}: give each its own file")


def discard(outputs: Outputs) -> None:
    """Remove an earlier run's outputs, and no other file. `check` reports what is left."""
    for kind, path in outputs.items():
        with suppress(HwbenchError, OSError):
            check_output(path, kind)
            if not is_stream(path) and path.stat().st_size:
                path.resolve().unlink()


def write(outputs: Outputs, results: Results) -> list[str]:
    """Return the errors. One file that can't be written doesn't cost the others."""
    errors = []
    for kind, path in outputs.items():
        try:
            check_output(path, kind)
            if kind == "results":
                write_record(path, results)
            elif kind == "markdown":
                from pytest_hwbench.reports.markdown import markdown

                write_text(path, markdown(results))
            else:
                from pytest_hwbench.reports.page import page

                write_text(path, page([results]))
        except HwbenchError as error:
            errors.append(str(error))
    return errors


def write_failure(outputs: Outputs, cause: str) -> None:
    """Write the outputs of a run that failed before it could measure anything."""
    now = datetime.now(UTC).replace(microsecond=0)
    write(outputs, Results(format=FORMAT, created_at=now, errors=[redact(cause)], cases=[]))
