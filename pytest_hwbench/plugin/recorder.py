"""What the controller does with results: baselines, the results file and the summary."""

from datetime import UTC, datetime
from typing import Any

import pytest

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.plugin import benchmark_adapter
from pytest_hwbench.plugin.options import Options
from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.files import FORMAT, write_record
from pytest_hwbench.records.results import CaseResult, Results, is_named
from pytest_hwbench.reports.explanation import cautions, deserves_explaining
from pytest_hwbench.reports.terminal import results_table
from pytest_hwbench.reports.wording import plural
from pytest_hwbench.verdict.judge import NOTHING_COMPARED, compared_nothing


class Recorder:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._config = config
        self._options = options
        self._cases: list[CaseResult] = []
        self._remarks: list[str] = []
        self._errors: list[str] = []
        self._saved = 0

    def add(self, report: pytest.TestReport, carried: dict[str, Any]) -> None:
        if "case" in carried:
            case = CaseResult.model_validate(carried["case"])
        elif report.failed:
            case = CaseResult(id=carried["id"], outcome="failed")
        else:
            return
        if report.failed and (case.outcome != "failed" or "case" not in carried):
            error = carried["error"] or "the test failed"
            case = case.model_copy(update={"outcome": "failed", "error": error})
        self._cases.append(case)
        if case.measurement is None:
            return
        benchmark_adapter.add(self._config, report.nodeid, case.measurement, case.verdict)
        if case.comparison is None:
            self._remarks += [f"{case.id}: {text}" for text in cautions(case.measurement)]
        elif report.passed and deserves_explaining(case):
            self._remarks.append(carried["explanation"])
        if self._options.save_baseline and report.passed:
            try:
                BaselineStore(self._options.baseline_dir).save(case.measurement)
                self._saved += 1
            except HwbenchError as error:
                self._errors.append(f"the baseline of {case.id} was not saved: {error}")

    def finish(self, errors: list[str], status: int) -> list[str]:
        """Write the results file, and return all that fails the run as a whole."""
        options = self._options
        errors = [*errors, *self._errors]
        if not errors and options.comparing and compared_nothing(self._cases):
            errors.append(NOTHING_COMPARED)
        if not errors and options.save_baseline and not self._cases:
            errors.append("--save-baseline was given, and no benchmark ran")
        self._remarks += [
            f"--hw-accept {name} names no case of this run"
            for name in options.accept
            if not any(is_named(case.id, name) for case in self._cases)
        ]
        if options.json:
            now = datetime.now(UTC).replace(microsecond=0)
            folder = options.baseline_dir
            explained = errors or any(case.outcome == "failed" for case in self._cases)
            other = f"pytest ended with status {status:d}, for a reason outside these cases"
            results = Results(
                format=FORMAT,
                created_at=now,
                baseline_dir=folder.relative_to(options.root).as_posix()
                if folder.is_relative_to(options.root)
                else None,
                errors=errors if explained or status == pytest.ExitCode.OK else [other],
                cases=self._cases,
            )
            try:
                write_record(options.json, results)
            except HwbenchError as error:
                errors.append(str(error))
        return errors

    def summarize(self, terminal: Any) -> None:
        if not self._cases:
            return
        terminal.section("hwbench")
        terminal.line(results_table(sorted(self._cases, key=lambda case: case.id)))
        for remark in self._remarks:
            terminal.line(remark, yellow=True)
        if self._saved:
            terminal.line(
                f"saved {plural(self._saved, 'baseline')} in {self._options.baseline_dir}"
            )
