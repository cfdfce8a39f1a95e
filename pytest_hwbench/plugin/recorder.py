"""What the controller does with results: baselines, the reports' files and the summary."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import pytest

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.plugin import audit, benchmark_adapter
from pytest_hwbench.plugin.session import Session
from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.files import FORMAT, check_writable, is_stream, write_record, write_text
from pytest_hwbench.records.results import CaseResult, Edit, Results, Shard, is_named
from pytest_hwbench.reports import terminal
from pytest_hwbench.reports.explanation import deserves_explaining
from pytest_hwbench.reports.wording import plural
from pytest_hwbench.verdict.runs import NOTHING_COMPARED, compared_nothing

_UNFINISHED = "the run did not finish: it was killed, or is still going"


class Recorder:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._options = session.options
        self._cases: list[CaseResult] = []
        self._remarks: list[str] = []
        self._errors: list[str] = []
        self._muted: dict[str, str] = {}
        self._edit_lines: list[str] = []
        self._saved = 0
        self.has_unapproved_edits = False

    def begin(self) -> None:
        """Refuse what can't be written before time is spent, and replace an older run's results."""
        options = self._options
        files = filter(None, (options.json, options.markdown, options.html))
        for folder in {path.resolve().parent for path in files if not is_stream(path)}:
            check_writable(folder)
        if options.save_baseline:
            check_writable(options.baseline_dir)
        self._checkpoint()

    def add(self, report: pytest.TestReport, carried: dict[str, Any]) -> None:
        if "case" in carried:
            case = CaseResult.model_validate(carried["case"])
        elif report.failed:
            case = CaseResult(id=carried["id"], outcome="failed")
        else:
            self._muted[carried["id"]] = "its test is skipped"
            return
        if report.failed and (case.outcome != "failed" or "case" not in carried):
            error = carried["error"] or "the test failed"
            case = case.model_copy(update={"outcome": "failed", "error": error})
        if case.outcome == "failed" and not report.failed:
            self._muted[case.id] = "its failure is suppressed"
        self._cases.append(case)
        self._checkpoint()
        if case.measurement is None:
            return
        benchmark_adapter.add(self._session.config, report.nodeid, case.measurement, case.verdict)
        if report.passed and deserves_explaining(case):
            self._remarks.append(carried["explanation"])
        passed = report.passed and case.outcome == "passed"
        if self._options.save_baseline and passed and not case.measurement.oversubscribed:
            try:
                BaselineStore(self._options.baseline_dir).save(case.measurement)
                self._saved += 1
            except HwbenchError as error:
                cure = "; `hwbench accept` can make it from the results" * bool(self._options.json)
                self._errors.append(f"the baseline of {case.id} was not saved: {error}{cure}")

    def finish(self, errors: list[str], status: int) -> list[str]:
        """Write the reports, and return all that fails the run as a whole."""
        options, cases = self._options, self._cases
        errors = [*errors, *self._errors]
        edits: list[Edit] = []
        if options.baseline_ref and status != pytest.ExitCode.INTERRUPTED:
            try:
                edits = audit.edits(self._session, cases, self._muted)
            except HwbenchError as error:
                errors.append(str(error))
        if not errors and options.comparing and compared_nothing(cases):
            errors.append(NOTHING_COMPARED)
        failed = any(case.outcome == "failed" for case in cases)
        if not errors and options.save_baseline and not (self._saved or failed):
            fate = "none can be saved" if cases else "no benchmark ran"
            errors.append(f"--save-baseline was given, and {fate}")
        self._remarks += [
            f"--hw-accept {name} names no case of this run"
            for name in options.accept
            if not any(is_named(case.id, name) for case in cases)
        ]
        other = f"pytest ended with status {status:d}, for a reason outside these cases"
        explained = errors or failed or status == pytest.ExitCode.OK
        results = self._results(errors if explained else [other], edits)
        self._edit_lines = terminal.edit_lines(results)
        self.has_unapproved_edits = bool(edits) and not options.approve_edits
        return [*errors, *self._write(results)]

    def summarize(self, reporter: Any) -> None:
        cases = sorted(self._cases, key=lambda case: case.id)
        if cases:
            reporter.section("hwbench")
            reporter.line(terminal.tables(cases))
        for remark in terminal.remarks([case for case in cases if not deserves_explaining(case)]):
            reporter.line(remark)
        for remark in self._remarks:
            reporter.line(remark, yellow=True)
        for line in self._edit_lines:
            reporter.line(line, red=self.has_unapproved_edits)
        if self._saved:
            folder = self._options.baseline_dir
            reporter.line(f"saved {plural(self._saved, 'baseline')} in {folder}")

    def _results(self, errors: list[str], edits: list[Edit]) -> Results:
        options, folder = self._options, self._options.baseline_dir
        in_project = folder.is_relative_to(options.root)
        in_any_order = self._session.config.pluginmanager.hasplugin("dsession")  # xdist
        return Results(
            format=FORMAT,
            created_at=datetime.now(UTC).replace(microsecond=0),
            baseline_dir=folder.relative_to(options.root).as_posix() if in_project else None,
            errors=errors,
            shard=options.shard and Shard(index=options.shard[0], count=options.shard[1]),
            edits=edits,
            edits_approved=options.approve_edits,
            cases=sorted(self._cases, key=lambda case: case.id) if in_any_order else self._cases,
        )

    def _checkpoint(self) -> None:
        """Keep the finished cases on disk, should pytest be killed."""
        if (path := self._options.json) and not is_stream(path):
            with suppress(HwbenchError):  # The last write reports it.
                write_record(path, self._results([_UNFINISHED], []))

    def _write(self, results: Results) -> list[str]:
        """One file that can't be written doesn't cost the others."""
        options, errors = self._options, []
        for path in (options.json, options.markdown, options.html):
            try:
                if path is None:
                    continue
                if path is options.json:
                    write_record(path, results)
                elif path is options.markdown:
                    from pytest_hwbench.reports.markdown import markdown

                    write_text(path, markdown(results))
                else:
                    from pytest_hwbench.reports.page import page

                    write_text(path, page([results]))
            except HwbenchError as error:
                errors.append(str(error))
        return errors
