"""The `hwbench` fixture: from a call in a test to a result, or to a failure that says why."""

import json
import os
import shlex
import warnings
from collections.abc import Callable
from contextlib import closing
from typing import Any

import pytest

from pytest_hwbench.case import Result, Training
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.launch.runner import Diverged
from pytest_hwbench.launch.side import Side, Site, locate
from pytest_hwbench.plugin import other_ref
from pytest_hwbench.plugin.gate import Gate
from pytest_hwbench.plugin.matrix import Cell
from pytest_hwbench.plugin.progress import Progress
from pytest_hwbench.plugin.session import RESULT, SESSION, name_in_file
from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.reports.explanation import explain
from pytest_hwbench.worker.protocol import Job


class HwbenchWarning(UserWarning):
    """A verdict that passes its test and still deserves a look."""


class Hwbench:
    def __init__(self, item: pytest.Item, cell: Cell) -> None:
        self._item = item
        self._cell = cell
        self._session = item.config.stash[SESSION]
        self.case = cell.case(self._session.options)
        self.called = False

    def __call__(self, factory: Callable[..., Training], /, **arguments: Any) -> Result:
        """Measure `factory(case, **arguments)`, and fail the test if the verdict says so."""
        session, item = self._session, self._item
        if self.called:
            pytest.fail("a test can call hwbench once: parametrize it instead", pytrace=False)
        self.called = True
        case_id = session.case_id(item)
        try:
            side = self._side(factory, arguments)
            if session.options.describe_to:
                other_ref.describe(side, session.options.describe_to)
            with closing(Progress(item.config, case_id)) as progress:
                case = Gate(session, item, self._cell, progress).run(side)
        except HwbenchError as error:
            diverged = isinstance(error, Diverged)
            case = CaseResult(
                id=case_id,
                outcome="failed",
                error=str(error),
                diverged=diverged,
                verdict="regressed" if diverged and session.options.comparing else None,
            )
        explanation = explain(case, self._record_command()) if case.error or case.verdict else ""
        item.stash[RESULT] = {"case": case.model_dump(mode="json"), "explanation": explanation}
        measurement = case.measurement
        if case.outcome == "failed" or measurement is None:
            pytest.fail(explanation, pytrace=False)
        if case.outcome == "warned":
            self._warn(explanation.partition("\n")[0])
        return Result(
            id=case_id,
            case=self.case,
            samples_per_second=measurement.samples_per_second,
            tokens_per_second=measurement.tokens_per_second,
            mfu=measurement.mfu,
            peak_memory_bytes=measurement.peak_memory_bytes,
            seconds_to_first_step=measurement.seconds_to_first_step,
            step_seconds=tuple(tuple(launch.step_seconds) for launch in measurement.launches),
            losses=tuple(measurement.launches[0].losses),
            verdict=case.verdict,
        )

    def _side(self, factory: Callable[..., Training], arguments: dict[str, Any]) -> Side:
        options = self._session.options
        for name, value in arguments.items():
            try:
                json.dumps(value)
            except (TypeError, ValueError) as error:
                raise HwbenchError(
                    f"a factory's arguments are sent as JSON, and `{name}` can't be: {error}"
                ) from None
        job = Job(
            case=self.case,
            factory=locate(factory),
            arguments=arguments,
            threads=options.threads,
            added_work=options.added_work,
        )
        return Side(site=Site.here(), job=job)

    def _warn(self, text: str) -> None:
        """Add to pytest's warnings, where `-W error` can't turn a pass into a failure."""
        item = self._item
        line = (item.location[1] or 0) + 1
        message = warnings.WarningMessage(
            HwbenchWarning(text), HwbenchWarning, str(item.path), line
        )
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": message,
                "nodeid": item.nodeid,
                "when": "runtest",
                "location": None,
            }
        )

    def _record_command(self) -> str:
        config = self._item.config
        file = os.path.relpath(self._item.path, config.invocation_params.dir)
        name = name_in_file(self._item)
        kept = ("hw_scale", "hw_data", "hw_batch_size", "hw_threads", "baseline_dir")
        flags = [
            f"--{flag.replace('_', '-')}={value}"
            for flag in kept
            if (value := config.getoption(flag))
        ]
        return shlex.join(["pytest", f"{file}::{name}", "--save-baseline", *flags])
