"""Reading and writing records as JSON files."""

import json
import os
import re
from pathlib import Path
from typing import Any, Final, TypeVar

from pydantic import ValidationError

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.records.base import Record
from pytest_hwbench.records.migrations import migrated
from pytest_hwbench.scratch import scratch_folder

FORMAT: Final = 3
MAX_FILE_BYTES = 512 * 2**20
_SHOWN_ERRORS = 3
_DRAFT_PREFIX = ".hwbench-draft-"
_HEAD_CHARACTERS = 4096
_ON_ONE_LINE = {"frames", "source", "digest"}
# Each kind of output: its name in a message, and how such a file begins.
_OUTPUTS = {
    "results": ("a results file", r"\{"),
    "markdown": ("a Markdown report", r"## \S+ hwbench: "),
    "html": ("an HTML report", r"<!doctype html>.*<title>hwbench: "),
    "csv": ("a CSV export", r"id,outcome,verdict,"),
    "bencher": ("a Bencher export", r'\{\s*(\}|"[^\n]*::.*"throughput": ?\{)'),
    "github-benchmark": ("a github-action-benchmark export", r'\[\s*(\]|\{.*"samples/s")'),
    "github-benchmark-smaller": (
        "a github-action-benchmark export",
        r'\[\s*(\]|\{.*"lower is better")',
    ),
    "health": ("a health report", r'\{\s*"format": ?\d+,\s*"created_at": ?"[^"]*",\s*"simulated":'),
    "traces": ("an explanation of traces", r'\{\s*"traces":'),
    "history": ("a file of findings", r'\{\s*"format": ?\d+,\s*"series":'),
}

R = TypeVar("R", bound=Record)


class LfsPointerError(HwbenchError):
    """A file holds only Git LFS's pointer to its content."""


def read_record(path: Path, schema: type[R]) -> R:
    return validate(path, read_json(path), schema)


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise HwbenchError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        text = path.read_text(encoding="utf-8-sig")
        if text.startswith("version https://git-lfs.github.com/spec/"):
            raise LfsPointerError(
                f"{path} is a Git LFS pointer, and its content was not fetched: run "
                "`git lfs install && git lfs pull`, or give actions/checkout `lfs: true`"
            )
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
        return schema.model_validate(migrated(content))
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


def unknown_fields(*records: Record | None) -> dict[str, Any]:
    """What a later release, or a person, added to these records."""
    return {k: v for record in records if record for k, v in (record.model_extra or {}).items()}


def known_part(record: R) -> R:
    """A record without its unknown fields, or those of the records that are its fields."""
    fields = {name: getattr(record, name) for name in type(record).model_fields}
    return type(record)(
        **{name: known_part(x) if isinstance(x, Record) else x for name, x in fields.items()}
    )


def write_record(path: Path, record: Record) -> None:
    write_text(path, _layout(record.model_dump(mode="json"), "") + "\n")


def write_text(path: Path, text: str) -> None:
    """Replace a file all at once, so that a crash or a full disk leaves the old one whole."""
    try:
        if is_stream(path):
            with path.open("a", encoding="utf-8") as stream:
                stream.write(text)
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
    """Whether a path is added to, and never replaced.

    That is a pipe, a device, an open descriptor even if it leads to a file, or the job summary
    of GitHub Actions, which all the commands of a step share.
    """
    if path == Path(os.environ.get("GITHUB_STEP_SUMMARY") or os.devnull):
        return True
    if re.fullmatch(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+", str(path)):
        return True
    return os.path.exists(path) and not path.is_file()  # noqa: PTH110 - Path.exists can raise


def check_output(path: Path, kind: str) -> None:
    """Refuse to replace a file unless it is empty, or an earlier output of the same kind."""
    name, beginning = _OUTPUTS[kind]
    try:
        if path.is_dir():
            raise HwbenchError(f"can't write {path}: it is a folder")
        if is_stream(path) or not path.exists():
            return
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            head = file.read(_HEAD_CHARACTERS)
    except OSError as error:
        raise HwbenchError(f"can't write {path}: {error.strerror}") from error
    if not head.strip() and len(head) < _HEAD_CHARACTERS:
        return
    begins_right = re.match(beginning, head.lstrip(), re.DOTALL)
    if not begins_right or (kind == "results" and not _holds_results(path)):
        raise HwbenchError(
            f"{path} is not {name} from hwbench, so it was not overwritten: "
            "choose another path, or delete it"
        )


def _holds_results(path: Path) -> bool:
    try:
        return {"format", "created_at", "cases"} <= set(read_json(path))
    except HwbenchError:
        return False


def check_writable(folder: Path) -> None:
    """Try now what would otherwise fail only after the measuring. The folder need not exist."""
    with scratch_folder(_DRAFT_PREFIX, next(filter(os.path.exists, [folder, *folder.parents]))):
        pass


def _layout(value: Any, indent: str) -> str:
    """Indented JSON with each list of numbers, or stack, on one line, which keeps a diff short."""
    inner = indent + "  "
    if isinstance(value, dict) and value and not _ON_ONE_LINE & value.keys():
        lines = [f"{inner}{json.dumps(k)}: {_layout(v, inner)}" for k, v in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + _layout(v, inner) for v in value) + f"\n{indent}]"
    return json.dumps(value)
