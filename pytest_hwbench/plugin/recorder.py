"""What the controller does with results: baselines, the reports' files and the summary."""

import os
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pytest

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.options import EVERY_CASE, OUTPUT_FLAGS, Options
from pytest_hwbench.plugin import audit, benchmark_adapter, early_failure, ref_review
from pytest_hwbench.plugin.resources import Repository
from pytest_hwbench.plugin.rules import unmatched_names
from pytest_hwbench.plugin.selector import Selector
from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.files import FORMAT, check_writable, is_stream, write_record
from pytest_hwbench.records.results import CaseResult, Edit, Results, Shard, is_named
from pytest_hwbench.redaction import redact
from pytest_hwbench.reports import outputs, terminal
from pytest_hwbench.reports.annotations import annotations
from pytest_hwbench.reports.explanation import deserves_explaining
from pytest_hwbench.reports.tables import wrapped
from pytest_hwbench.reports.wording import plural
from pytest_hwbench.verdict.runs import NOTHING_COMPARED, compared_nothing

_UNFINISHED = "the run did not finish: it was killed, or is still going"
_OTHER_OUTPUTS = {"--junitxml": "xmlpath", "--benchmark-json": "benchmark_json"}
_COMPLETE = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class Recorder:
    """Gathers a run's results, and writes its baselines and reports."""

    def __init__(
        self, config: pytest.Config, options: Options, repository: Repository, selector: Selector
    ) -> None:
        self._config = config
        self._options = options
        self._repository = repository
        self._selector = selector
        self._cases: list[CaseResult] = []
        self._remarks: list[str] = []
        self._errors: list[str] = []
        self._muted: dict[str, str] = {}
        self._edit_lines: list[str] = []
        self._saved = 0
        self._review = ref_review.Review()
        self._written = False
        self.has_unapproved_edits = False

    def begin(self) -> None:
        """Refuse what can't be written before time is spent, and replace an older run's results."""
        options, config = self._options, self._config
        paths = {OUTPUT_FLAGS[kind]: path for kind, path in options.outputs.items()}
        for flag, name in _OTHER_OUTPUTS.items():
            if isinstance(path := config.getoption(name, None), str | Path):
                paths[flag] = config.invocation_params.dir / path
        outputs.check_distinct(paths)
        outputs.check(options.outputs)
        if options.save_baseline:
            check_writable(options.baseline_dir)
        outputs.discard(options.outputs)
        config.stash[early_failure.RECORDING] = True
        config.add_cleanup(self._write_unfinished)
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
        if not (case.measurement or case.count):
            return
        if case.measurement:
            benchmark_adapter.add(self._config, report.nodeid, case)
        if report.passed and deserves_explaining(case):
            self._remarks.append(carried["explanation"])
        passed = report.passed and case.outcome == "passed"
        oversubscribed = case.measurement and case.measurement.oversubscribed
        if self._options.save_baseline and passed and not oversubscribed:
            try:
                BaselineStore(self._options.baseline_dir).save_case(case)
                self._saved += 1
            except HwbenchError as error:
                cure = "; `hwbench accept` can make it from the results" * bool(self._options.json)
                self._errors.append(f"the baseline of {case.id} was not saved: {error}{cure}")

    def review(self, errors: list[str], status: int) -> None:
        """Look at the other ref as a whole. This starts a second pytest, and can be interrupted."""
        options, selector = self._options, self._selector
        run = audit.FinishedRun(
            self._config, options, self._repository, selector.inventory, self._cases, self._muted
        )
        if status not in _COMPLETE:
            return
        try:
            if options.baseline_ref:
                self._review.edits = audit.edits(run)
            elif options.compare_ref and not (errors or selector.collection_errors):
                self._review = ref_review.review(run)
        except HwbenchError as error:
            self._errors.append(str(error))

    def finish(self, errors: list[str], status: int) -> list[str]:
        """Write the reports, and return all that fails the run as a whole."""
        options, cases, review = self._options, self._cases, self._review
        # pytest prints these itself.
        causes = list(dict.fromkeys(self._selector.collection_errors))
        if isinstance(sys.exception(), pytest.UsageError):
            causes.append(early_failure.cause())
        errors = [*errors, *self._errors, *review.errors]
        only_simulated = any(case.simulated for case in cases) and not options.count
        if (options.comparing or options.save_baseline) and only_simulated:
            errors.append(
                "a case on a simulated GPU has no speed, so it is never compared or saved "
                "(--hw-count compares its work)"
            )
        must_compare = options.comparing and not review.ref_has_no_benchmark
        if not (errors or causes) and must_compare and compared_nothing(cases):
            errors.append(NOTHING_COMPARED)
        failed = any(case.outcome == "failed" for case in cases)
        if not (errors or causes) and options.save_baseline and not (self._saved or failed):
            fate = "none can be saved" if cases else "no benchmark ran"
            errors.append(f"--save-baseline was given, and {fate}")
        if not failed:  # A case that failed may be the one that has the metric.
            fatal, others = unmatched_names(self._config, options, cases)
            errors += fatal
            self._remarks += others
        self._remarks += review.remarks
        edits = self._unwaived(review.edits)
        if not (errors or causes or failed or status == pytest.ExitCode.OK):
            causes.append(f"pytest ended with status {status:d}, for a reason outside these cases")
        results = self._results([*causes, *errors], edits)
        self._edit_lines = terminal.edit_lines(results)
        self.has_unapproved_edits = bool(edits) and not options.approve_edits
        if self.has_unapproved_edits and options.compare_ref:
            self._edit_lines.append("  if intended: add --hw-accept CASE, or --hw-approve-edits")
        self._written = True
        return [*errors, *outputs.write(options.outputs, results)]

    def _unwaived(self, edits: list[Edit]) -> list[Edit]:
        """The edits that `--hw-accept` doesn't name."""
        accept = self._options.accept
        ids = [*(case.id for case in self._cases), *(edit.subject for edit in edits)]
        waived = [edit for edit in edits if any(is_named(edit.subject, name) for name in accept)]
        self._remarks += [f"{x.subject}: {x.detail} (waived by --hw-accept)" for x in waived]
        self._remarks += [
            f"--hw-accept {name} names no case of this run"
            for name in accept
            if name != EVERY_CASE and not any(is_named(case_id, name) for case_id in ids)
        ]
        return [edit for edit in edits if edit not in waived]

    def summarize(self, reporter: Any) -> None:
        cases = sorted(self._cases, key=lambda case: case.id)
        if cases:
            reporter.section("hwbench")
            reporter.line(terminal.tables(cases, verbose=self._config.option.verbose > 0))
        for remark in terminal.remarks([case for case in cases if not deserves_explaining(case)]):
            reporter.line(wrapped(remark))
        for remark in self._remarks:
            reporter.line(wrapped(remark), yellow=True)
        for line in self._edit_lines:
            reporter.line(line, red=self.has_unapproved_edits)
        if os.environ.get("GITHUB_ACTIONS") == "true":
            for line in annotations(cases):
                reporter.line(line)
        if self._saved:
            folder = self._options.baseline_dir
            reporter.line(f"saved {plural(self._saved, 'baseline')} in {folder}")

    def _results(self, errors: list[str], edits: list[Edit]) -> Results:
        options, folder = self._options, self._options.baseline_dir
        in_project = folder.is_relative_to(options.root)
        in_any_order = self._config.pluginmanager.hasplugin("dsession")  # xdist
        return Results(
            format=FORMAT,
            created_at=datetime.now(UTC).replace(microsecond=0),
            baseline_dir=folder.relative_to(options.root).as_posix() if in_project else None,
            errors=redact(errors),
            shard=options.shard and Shard(index=options.shard[0], count=options.shard[1]),
            edits=edits,
            edits_approved=options.approve_edits,
            ref_has_no_benchmark=self._review.ref_has_no_benchmark,
            cases=sorted(self._cases, key=lambda case: case.id) if in_any_order else self._cases,
        )

    def _checkpoint(self) -> None:
        """Keep the finished cases on disk, should pytest be killed."""
        if (path := self._options.json) and not is_stream(path):
            with suppress(HwbenchError):  # The last write reports it.
                write_record(path, self._results([_UNFINISHED], []))

    def _write_unfinished(self) -> None:
        """As pytest exits, write the reports if it never finished its session."""
        if not self._written:
            outputs.write(self._options.outputs, self._results([early_failure.cause()], []))
