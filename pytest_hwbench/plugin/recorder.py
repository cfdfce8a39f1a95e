"""From pytest's reports to the run's results. Only the controller has one."""

import sys
from pathlib import Path
from typing import Any

import pytest

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.options import Options
from pytest_hwbench.plugin import audit, benchmark_adapter, early_failure, ref_review
from pytest_hwbench.plugin.selector import Selector
from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.session.ledger import Ledger
from pytest_hwbench.session.resources import Repository

_OTHER_OUTPUTS = {"--junitxml": "xmlpath", "--benchmark-json": "benchmark_json"}
_COMPLETE = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class Recorder:
    """Hands each case to the ledger, with what its test made of it."""

    def __init__(
        self, config: pytest.Config, options: Options, repository: Repository, selector: Selector
    ) -> None:
        self.ledger = Ledger(options, in_any_order=config.pluginmanager.hasplugin("dsession"))
        self._config = config
        self._options = options
        self._repository = repository
        self._selector = selector
        self._as_collected: list[CaseResult] = []
        """The cases under the ids that they were collected with, before a world size was seen."""
        self._muted: dict[str, str] = {}

    def begin(self) -> None:
        config, paths = self._config, {}
        for flag, name in _OTHER_OUTPUTS.items():
            if isinstance(path := config.getoption(name, None), str | Path):
                paths[flag] = config.invocation_params.dir / path
        self.ledger.begin(paths)
        config.stash[early_failure.RECORDING] = True
        config.add_cleanup(lambda: self.ledger.write_unfinished(early_failure.cause()))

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
            self._muted[carried["id"]] = "its failure is suppressed"
        self._as_collected.append(case.model_copy(update={"id": carried["id"]}))
        self.ledger.add(case, carried.get("explanation", ""), passed=report.passed)
        if case.measurement:
            benchmark_adapter.add(self._config, report.nodeid, case)

    def review(self, errors: list[str], status: int) -> None:
        """Look at the other ref as a whole. This starts a second pytest, and can be interrupted."""
        options, selector = self._options, self._selector
        run = audit.FinishedRun(
            self._config,
            options,
            self._repository,
            selector.inventory,
            self._as_collected,
            self._muted,
        )
        if status not in _COMPLETE:
            return
        try:
            if options.baseline_ref:
                self.ledger.review.edits = audit.edits(run)
            elif options.compare_ref and not (errors or selector.collection_errors):
                self.ledger.review = ref_review.review(run)
        except HwbenchError as error:
            self.ledger.review.errors.append(str(error))

    def finish(self, errors: list[str], status: int) -> list[str]:
        """Write the reports, and return all that fails the run as a whole."""
        # pytest prints these itself.
        causes = list(dict.fromkeys(self._selector.collection_errors))
        if isinstance(sys.exception(), pytest.UsageError):
            causes.append(early_failure.cause())
        otherwise = f"pytest ended with status {status:d}, for a reason outside these cases"
        return self.ledger.finish(
            errors, causes, None if status == pytest.ExitCode.OK else otherwise
        )

    def summarize(self, reporter: Any) -> None:
        if self.ledger.cases:
            reporter.section("hwbench")
        self.ledger.summarize(reporter.line, verbose=self._config.option.verbose > 0)
