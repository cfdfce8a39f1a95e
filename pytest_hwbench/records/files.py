"""Reading and writing records as JSON files."""

import json
import os
from pathlib import Path
from typing import Any, Final, TypeVar

from pydantic import ValidationError

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.records.measurement import Record
from pytest_hwbench.scratch import scratch_folder

FORMAT: Final = 1
MAX_FILE_BYTES = 512 * 2**20
_SHOWN_ERRORS = 3
_DRAFT_PREFIX = ".hwbench-draft-"

R = TypeVar("R", bound=Record)


def read_record(path: Path, schema: type[R]) -> R:
    return validate(path, read_json(path), schema)


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise HwbenchError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        text = path.read_text(encoding="utf-8-sig")
        return json.loads(text)
    except OSError as error:
        raise HwbenchError(f"can't read {path}: {error.strerror}") from error
    except json.JSONDecodeError as error:
        cause = "it holds merge-conflict marks" if "\n<<<<<<< " in f"\n{text}" else error.msg
        raise HwbenchError(
            f"{path} is damaged at line {error.lineno}, column {error.colno}: {cause}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise HwbenchError(f"{path} is not JSON in UTF-8: {error}") from error


def validate(path: Path, content: Any, schema: type[R]) -> R:
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise HwbenchError(
            f"{path} has format {version}, and this release reads up to format {FORMAT}: "
            "upgrade pytest-hwbench"
        )
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc'])) or 'the top level'}: {fault['msg']}"
            for fault in error.errors()
        ]
        more = len(faults) - _SHOWN_ERRORS
        rest = f"; and {more} more" if more > 0 else ""
        raise HwbenchError(
            f"{path} is damaged: {'; '.join(faults[:_SHOWN_ERRORS])}{rest}"
        ) from error


def write_record(path: Path, record: Record) -> None:
    write_text(path, _layout(record.model_dump(mode="json"), "") + "\n")


def write_text(path: Path, text: str) -> None:
    """Replace a file all at once, so that a crash or a full disk leaves the old one whole."""
    try:
        if is_stream(path):
            path.write_text(text, encoding="utf-8")
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(_DRAFT_PREFIX, target.parent) as drafts:
            with (drafts / "draft").open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            (drafts / "draft").replace(target)
    except OSError as error:
        raise HwbenchError(f"can't write {path}: {error.strerror}") from error


def is_stream(path: Path) -> bool:
    """Whether a path is a pipe or a device, which can't be replaced."""
    return os.path.exists(path) and not path.is_file()  # noqa: PTH110 - Path.exists can raise


def check_writable(folder: Path) -> None:
    """Try now what would otherwise fail only after the measuring. The folder need not exist."""
    with scratch_folder(_DRAFT_PREFIX, next(filter(os.path.exists, [folder, *folder.parents]))):
        pass


def _layout(value: Any, indent: str) -> str:
    """Indented JSON with each list of numbers on one line, which keeps a diff short."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(k)}: {_layout(v, inner)}" for k, v in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + _layout(v, inner) for v in value) + f"\n{indent}]"
    return json.dumps(value)
