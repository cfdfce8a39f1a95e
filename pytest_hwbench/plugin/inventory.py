"""The cases that a run selects, with their rules: this run's, or another pytest's."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest
from pydantic import BaseModel, TypeAdapter

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.options import Options
from pytest_hwbench.plugin.case_ids import CaseIds
from pytest_hwbench.plugin.matrix import parameters_of
from pytest_hwbench.plugin.second_pytest import started
from pytest_hwbench.records.files import read_json
from pytest_hwbench.scratch import scratch_folder
from pytest_hwbench.session.rules import rules_of
from pytest_hwbench.workspace.side import Interpreter

_TIMEOUT_SECONDS = 600
_MUTING_MARKS = ("skip", "skipif", "xfail")


class ListedCase(BaseModel):
    """A selected case."""

    id: str
    """Its id in the results."""
    rules: dict[str, Any]
    device: str
    size: str
    absent: str | None
    """Why it can't run here."""
    due: bool
    muting: list[str]
    """Its marks that can skip it or excuse its failure."""


Inventory = dict[str, ListedCase]
SCHEMA = TypeAdapter(Inventory)


def take(
    items: list[pytest.Item],
    ids: CaseIds,
    options: Options,
    absent: Mapping[Any, str],
    dropped: set[pytest.Item],
) -> Inventory:
    found = {}
    for item in items:
        if parameters := parameters_of(item):
            sizes = (
                parameters.shapes,
                parameters.batch_sizes,
                *filter(None, [parameters.memory_gib]),
            )
            found[ids.relative_id(item)] = ListedCase(
                id=ids.case_id(item),
                rules=rules_of(ids.case_id(item), parameters, options),
                device=parameters.device,
                size=repr((*sizes, options.batch_size)),
                absent=absent.get(item),
                due=item not in dropped,
                muting=[mark.name for mark in item.iter_markers() if mark.name in _MUTING_MARKS],
            )
    return found


def collect(interpreter: Interpreter, arguments: Sequence[str]) -> Inventory:
    """Have a second pytest collect its cases."""
    with scratch_folder(
        parent=Path(interpreter.ref.folder) if interpreter.ref else None
    ) as scratch:
        path = scratch / "inventory.json"
        flags = ["--collect-only", "-q", f"--hw-inventory-to={path}"]
        with started(interpreter, [*arguments, *flags]) as run:
            try:
                status = run.process.wait(_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                raise HwbenchError(f"collecting took more than {_TIMEOUT_SECONDS} s") from None
            if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
                raise HwbenchError(f"collecting the cases failed{run.failure()}")
        return SCHEMA.validate_python(read_json(path)) if path.exists() else {}
