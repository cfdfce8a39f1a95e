"""Many results files at once."""

import codecs
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec import Raw

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.history.outline import NightlyResult, Run, outline
from pytest_hwbench.records.files import MAX_FILE_BYTES, read_json, validate
from pytest_hwbench.records.measurement import Key
from pytest_hwbench.records.results import Results


@dataclass(frozen=True)
class Archive:
    """A folder of results files."""

    runs: list[Run] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    """What is wrong with each file that could not be read."""
    others: list[Path] = field(default_factory=list)
    """JSON files that are whole, and are not results."""

    @cached_property
    def newest(self) -> datetime:
        return max(run.created_at for run in self.runs)

    def series(self) -> dict[Key, list[NightlyResult]]:
        """Oldest first. A measurement in two files, as after merging shards, counts once."""
        found: defaultdict[Key, dict[tuple[datetime, float], NightlyResult]] = defaultdict(dict)
        for run in sorted(self.runs, key=lambda run: run.created_at):
            for night in run.nights:
                found[night.key][night.recorded_at, night.samples_per_second] = night
        return {
            key: sorted(nights.values(), key=lambda night: night.recorded_at)
            for key, nights in found.items()
        }


class _NotResults(HwbenchError):
    """A JSON file is whole, and holds something else."""


def read_archive(folder: Path, known: Iterable[Run] = ()) -> Archive:
    """Read every `*.json` under a folder, and add `known`, which need not be in it."""
    if not folder.is_dir():
        raise HwbenchError(f"{folder} is not a folder: name the one that holds the nights' results")
    runs = {run.path.resolve(): run for run in known}
    archive = Archive(list(runs.values()))
    for path in _json_files(folder, archive.damaged):
        try:
            if path.resolve() not in runs:
                archive.runs.append(read_run(path))
        except _NotResults:
            archive.others.append(path)
        except HwbenchError as error:
            archive.damaged.append(str(error))
    if not archive.runs:
        message = f"{folder} holds no readable results; `pytest --hw-json PATH` writes them"
        raise HwbenchError("\n  ".join([message, *archive.damaged]))
    return archive


def read_run(path: Path) -> Run:
    try:
        return outline(path, _read(path))
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        pass  # The full reader names the line or the field.
    content = read_json(path)
    if not isinstance(content, dict) or not {"cases", "created_at"} & content.keys():
        raise _NotResults(f"{path} is not a results file; `pytest --hw-json PATH` writes one")
    results = validate(path, content, Results)
    try:
        return outline(path, results.model_dump_json().encode())
    except (ValueError, msgspec.DecodeError) as error:
        raise HwbenchError(f"{path} is damaged: {error}") from error


def newest_results(runs: Iterable[Run]) -> list[Results]:
    """Each case's newest result, in full, in the runs that it came from. Newest run first."""
    ordered = sorted(runs, key=lambda run: run.created_at)[::-1]
    seen_keys: set[Key] = set()
    seen_ids: set[tuple[str, bool]] = set()
    found = []
    for run in ordered:
        keys = {key for _, key in run.cases if key}
        # What was not measured has no key, so its run has to be dated by other signs.
        if keys:
            outdated = not keys.isdisjoint(seen_keys)
        else:
            outdated = ordered[0].created_at - run.created_at > timedelta(days=1)
        # A simulated result never takes the place of a real one.
        simulated = {miss.id for miss in run.misses if miss.kind == "simulated"}
        ids = [(case_id, not key and case_id in simulated) for case_id, key in run.cases]
        wanted = []
        for index, (_, key) in enumerate(run.cases):
            if key in seen_keys:
                continue
            if key or not outdated or ids[index] not in seen_ids:
                wanted.append(index)
        if not outdated:
            found.append(_read_cases(run.path, wanted))
        elif wanted:
            # Its cases still stand. What it said of the run as a whole does not.
            results = _read_cases(run.path, wanted)
            found.append(results.model_copy(update={"errors": [], "edits": [], "shard": None}))
        seen_keys |= keys
        seen_ids.update(ids)
    return found


def _json_files(folder: Path, faults: list[str]) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        faults.append(f"can't read {error.filename}: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=unreadable):
        folders[:] = sorted(name for name in folders if name != ".git")
        for path in (Path(parent, name) for name in sorted(names)):
            if path.suffix.lower() != ".json":
                continue
            if path.is_file():
                yield path
            else:
                faults.append(f"can't read {path}: it is not a file")


def _read(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError("too large")
    return path.read_bytes().removeprefix(codecs.BOM_UTF8)


def _read_cases(path: Path, indices: list[int]) -> Results:
    """Parse only these cases. On any fault the full reader takes over, and names it."""
    try:
        fields = msgspec.json.decode(_read(path), type=dict[str, Raw])
        cases = msgspec.json.decode(fields.pop("cases"), type=list[Raw])
        content = {name: msgspec.json.decode(value) for name, value in fields.items()}
        content["cases"] = [msgspec.json.decode(cases[index]) for index in indices]
        return Results.model_validate(content)
    except (OSError, LookupError, ValueError, RecursionError, msgspec.DecodeError):
        whole = validate(path, read_json(path), Results)
        return whole.model_copy(update={"cases": [whole.cases[index] for index in indices]})
