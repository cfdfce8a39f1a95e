"""What changed since another ref by which a pull request could pass itself."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

import pytest

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.options import Options
from pytest_hwbench.plugin import inventory
from pytest_hwbench.plugin.inventory import Inventory
from pytest_hwbench.plugin.other_ref import serial_flags
from pytest_hwbench.records.results import CaseResult, Edit
from pytest_hwbench.session.resources import Repository
from pytest_hwbench.session.review import baseline_edits
from pytest_hwbench.verdict.strictness import loosened

_RUN_ONLY_FLAGS = (
    *("--compare-python", "--hw-time-limit", "--baseline-dir", "--hw-data", "--hw-traces"),
    *("--hw-debug-log", "--hw-json", "--hw-markdown", "--hw-html", "--benchmark-json"),
    "--hw-writable",
)


@dataclass(frozen=True)
class FinishedRun:
    """A run's cases and what became of them, to be held against another ref's."""

    config: pytest.Config
    options: Options
    repository: Repository
    inventory: Inventory
    cases: list[CaseResult]
    muted: dict[str, str]
    """The cases whose tests were skipped, or whose failures were suppressed."""


def edits(run: FinishedRun) -> list[Edit]:
    only_shown = {name for case in run.cases for name, x in case.metrics.items() if not x.better}
    try:
        ours, theirs = run.inventory, _their_inventory(run)
    except HwbenchError as error:
        raise HwbenchError(f"--hw-baseline-ref {run.options.baseline_ref}: {error}") from None
    return [
        *baseline_edits(run.options, run.repository),
        *(
            Edit(kind="threshold", subject=name, detail=detail)
            for name in theirs
            if name in ours
            for detail in loosened(theirs[name].rules, ours[name].rules, only_shown)
        ),
        *_removed(theirs, ours, run.cases, run.muted),
    ]


def lost_cases(run: FinishedRun) -> list[Edit]:
    """The cases that `--compare-ref`'s ref would run here, and that this run did not."""
    ours, theirs, cases, muted = run.inventory, _their_inventory(run), run.cases, run.muted
    # A test that has the same marks as ever may well be skipped in the ref too.
    as_ever = {
        name
        for name in muted.keys() & ours.keys() & theirs.keys()
        if ours[name].muting == theirs[name].muting
    }
    runnable = {x: case for x, case in theirs.items() if not case.absent and x not in as_ever}
    return _removed(runnable, ours, cases, muted)


def _removed(
    theirs: Inventory, ours: Inventory, cases: list[CaseResult], muted: dict[str, str]
) -> list[Edit]:
    outcomes = {case.id: case.outcome for case in cases}
    cut_short = "failed" in outcomes.values()  # As by -x, and it fails anyway.

    def escape(name: str) -> str | None:
        if name not in ours:
            return "it is no longer selected"
        case = ours[name]
        if case.absent and not theirs[name].absent:
            return f"it no longer runs here: {case.absent}"
        if outcomes.get(case.id) == "not-run" and case.size != theirs[name].size:
            return "its size changed, and it was not run"
        missing = case.due and case.id not in outcomes and not cut_short
        return muted.get(case.id, "it gave no result" if missing else None)

    return [Edit(kind="removed", subject=x, detail=how) for x in theirs if (how := escape(x))]


def _their_inventory(run: FinishedRun) -> Inventory:
    """Collect the ref's cases with this run's own command line."""
    config, checkout, words = run.config, run.repository.checkout, run.repository.command_line
    root = checkout.moved(run.options.root)
    start = config.invocation_params.dir
    given = [word for word in words if word in config.args]
    paths = {word: checkout.moved(start / word.partition("::")[0]) for word in given}
    present = {word: path for word, path in paths.items() if path.exists()}
    if (given and not present) or not root.is_dir():
        return {}
    arguments = [
        *(word for word in _for_collecting(words) if word not in paths),
        # Whole files, since pytest refuses the name of a test that the ref lacks.
        *dict.fromkeys(os.path.normpath(start / word.partition("::")[0]) for word in present),
        f"--rootdir={run.options.root}",
        "--hw-data=synthetic",  # A checkout may lack the folder, and no case's id depends on it.
        *serial_flags(config),
    ]
    found = inventory.collect(run.repository.ref_interpreter(), arguments)

    def is_given(case_id: str) -> bool:
        file, _, name = case_id.partition("::")
        tests = [
            word.partition("::")[2]
            for word, path in present.items()
            if (root / file).resolve().is_relative_to(path.resolve())
        ]
        return not tests or any(
            x in ("", name) or name.startswith((f"{x}[", f"{x}::")) for x in tests
        )

    return {name: case for name, case in found.items() if is_given(name)}


def _for_collecting(command_line: list[str]) -> Iterator[str]:
    """Leave out options that select nothing: pytest may refuse them, or take them for paths."""
    words = iter(command_line)
    for word in words:
        if word in _RUN_ONLY_FLAGS:
            next(words, None)
        elif word.partition("=")[0] not in _RUN_ONLY_FLAGS:
            yield word
