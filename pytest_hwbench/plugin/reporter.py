"""pytest's hooks around a run: its start, each case's report and its end.

Every pytest run loads this.
"""

import signal
from collections.abc import Generator
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pytest

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.options import Options
from pytest_hwbench.plugin.case_ids import CaseIds, is_case
from pytest_hwbench.plugin.selector import Selector
from pytest_hwbench.redaction import redact
from pytest_hwbench.session.resources import Machines, Repository

if TYPE_CHECKING:
    from pytest_hwbench.plugin.recorder import Recorder
    from pytest_hwbench.session.time_limit import TimeLimit

RESULT = pytest.StashKey[dict[str, Any]]()
"""A case's result and its explanation, as JSON values, so that xdist can carry them."""


class Reporter(ExitStack):
    """A plugin that checks a run before it starts, and hands its results to a recorder."""

    def __init__(
        self,
        config: pytest.Config,
        options: Options,
        ids: CaseIds,
        machines: Machines,
        repository: Repository,
        selector: Selector,
    ) -> None:
        super().__init__()
        self._config = config
        self._options = options
        self._ids = ids
        self._machines = machines
        self._repository = repository
        self._selector = selector
        self._time_limit: TimeLimit | None = None
        self._errors: list[str] = []
        self._running: set[str] = set()
        # Only the controller writes files, and only for a run that measures.
        self._records = not (
            hasattr(config, "workerinput") or config.option.collectonly or options.describe_to
        )

    @cached_property
    def _recorder(self) -> "Recorder":
        from pytest_hwbench.plugin.recorder import Recorder
        from pytest_hwbench.processes.signals import unwinding_on

        self.enter_context(unwinding_on(signal.SIGTERM, signal.SIGHUP))
        return Recorder(self._config, self._options, self._repository, self._selector)

    @property
    def _has_outputs(self) -> bool:
        options = self._options
        return bool(
            options.comparing
            or options.save_baseline
            or options.outputs
            or options.time_limit
            or options.named_metrics
        )

    def pytest_sessionstart(self) -> None:
        if not self._records:
            return
        try:
            self._machines.check()
            self._repository.check()
            if self._has_outputs:
                self._recorder.begin()
        except HwbenchError as error:
            raise pytest.UsageError(str(error)) from None
        if self._options.time_limit:
            from pytest_hwbench.session.time_limit import TimeLimit

            self._time_limit = TimeLimit(self._options.time_limit)
            self.callback(self._time_limit.cancel)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self,
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if report.failed and self._has_outputs:
            self._redact(report)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        decisive = call.when == "call" or (call.when == "setup" and not report.passed)
        if decisive and is_case(item):
            error = redact(call.excinfo.exconly()) if call.excinfo else None
            carried = {"id": self._ids.case_id(item), "error": error, **item.stash.get(RESULT, {})}
            report.hwbench = carried  # type: ignore[attr-defined]
        if is_case(item):
            self._redact(report)
        return report

    def _redact(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        """Clean what the terminal and JUnit show. xdist's controller lacks a test's secrets."""
        config = self._config
        report.sections = redact(report.sections)
        if isinstance(report, pytest.TestReport):
            report.user_properties = redact(report.user_properties)
        if report.longrepr is None:
            return
        # A traceback is a tree of pytest's objects, and xdist's hooks give it as plain values.
        fields = config.hook.pytest_report_to_serializable(config=config, report=report)
        cleaned = redact(fields["longrepr"])
        if cleaned != fields["longrepr"]:
            fields["longrepr"] = cleaned
            copy = config.hook.pytest_report_from_serializable(config=config, data=fields)
            report.longrepr = copy.longrepr

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._records and hasattr(report, "hwbench"):
            self._recorder.add(report, report.hwbench)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._running.add(nodeid)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._running.discard(nodeid)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        from pytest_hwbench.processes.signals import Stopped

        # Its other kinds are pytest's and xdist's own ways to end early, as for -x.
        if "_recorder" in self.__dict__ and excinfo.type in (KeyboardInterrupt, Stopped):
            cause = excinfo.value if excinfo.type is Stopped else "Ctrl-C"
            if self._time_limit and self._time_limit.reached:
                cause = f"--hw-time-limit of {self._options.time_limit:g} s"
            during = f" during {', '.join(sorted(self._running))}" if self._running else ""
            self._errors.append(f"{cause} stopped the run{during}; finished cases are kept")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        self._errors[:0] = self._selector.errors
        if not (self._records and (self._errors or self._has_outputs)):
            return (yield)
        from pytest_hwbench.processes.signals import signals_deferred

        if self._time_limit:
            self._time_limit.cancel()
        try:
            self._recorder.review(self._errors, session.exitstatus)
        except KeyboardInterrupt:
            self.pytest_keyboard_interrupt(pytest.ExceptionInfo.from_current())
            session.exitstatus = pytest.ExitCode.INTERRUPTED
        with signals_deferred() as received:
            self._errors = self._recorder.finish(self._errors, session.exitstatus)
            if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
                if self._recorder.ledger.has_unapproved_edits:
                    session.exitstatus = pytest.ExitCode.TESTS_FAILED
                elif self._errors:
                    session.exitstatus = pytest.ExitCode.USAGE_ERROR
            yield  # Other plugins write their reports here.
        if received:
            session.exitstatus = pytest.ExitCode.INTERRUPTED
        return None

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if "_recorder" in self.__dict__:
            self._recorder.summarize(terminalreporter)
        if self._selector.summary:
            terminalreporter.line(f"hwbench: {self._selector.summary}")
        for error in self._errors:
            terminalreporter.line(f"hwbench: ERROR: {redact(error)}", red=True, bold=True)
