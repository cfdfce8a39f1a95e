"""One pytest run's state: what it selects, the servers it keeps, and the results it gathers."""

import os
import shutil
import sys
import tempfile
from collections.abc import Generator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.plugin.matrix import cell_of
from pytest_hwbench.plugin.options import Options

if TYPE_CHECKING:
    from pytest_hwbench.hardware.machine import Machine
    from pytest_hwbench.launch.git import Revision
    from pytest_hwbench.launch.servers import ServerPool
    from pytest_hwbench.plugin.recorder import Recorder

SESSION = pytest.StashKey["Session"]()
RESULT = pytest.StashKey[dict[str, Any]]()
"""A case's result and its explanation, as JSON values, so that xdist can carry them."""


def name_in_file(item: pytest.Item) -> str:
    """A node id without its file, and without what xdist may add to it."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return "::".join([*classes, item.name])


class Session:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self.config = config
        self.options = options
        # As pytest started, before any test's fixtures changed them.
        self.environ = dict(os.environ)
        self.import_path = list(sys.path)
        self.collection_failed = False
        self._summary: str | None = None
        self._errors: list[str] = []
        # Only the controller writes files, and only for a run that measures.
        self._records = not (
            hasattr(config, "workerinput") or config.option.collectonly or options.describe_to
        )

    def case_id(self, item: pytest.Item) -> str:
        file = Path(os.path.relpath(item.path, self.options.root)).as_posix()
        return f"{file}::{name_in_file(item)}"

    @cached_property
    def machine(self) -> "Machine":
        from pytest_hwbench.hardware.machine import Machine

        return Machine(self.options.threads)

    @cached_property
    def servers(self) -> "ServerPool":
        from pytest_hwbench.launch.servers import ServerPool

        servers = ServerPool()
        self.config.add_cleanup(servers.close)
        return servers

    @cached_property
    def commit(self) -> str | None:
        from pytest_hwbench.launch import git

        return git.current_commit(self.options.root)

    @cached_property
    def revision(self) -> "Revision":
        from pytest_hwbench.launch import git

        return git.resolve(self.options.root, self.options.compare_ref or "HEAD")

    @cached_property
    def checkout(self) -> Path:
        from pytest_hwbench.launch import git

        scratch = Path(tempfile.mkdtemp(prefix="hwbench-ref-")).resolve()
        self.config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))
        folder = scratch / self.revision.tree.name
        git.export(self.revision, folder)
        return folder

    @cached_property
    def _recorder(self) -> "Recorder":
        from pytest_hwbench.plugin.recorder import Recorder

        return Recorder(self.config, self.options)

    def pytest_sessionstart(self) -> None:
        if not self._records:
            return
        for count, device in self.options.require:
            try:
                self.machine.pool(device, count)
            except HwbenchError as error:
                raise pytest.UsageError(f"--hw-require {count}x{device}: {error}") from None
        if self.options.compare_ref:
            try:
                _ = self.revision
            except HwbenchError as error:
                raise pytest.UsageError(f"--compare-ref: {error}") from None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.collection_failed |= not report.passed

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        if self.options.describe_to:
            from pytest_hwbench.plugin.other_ref import keep_described

            keep_described(items, self)
            return (yield)
        cases = [item for item in items if cell_of(item)]
        if not cases:
            return (yield)
        from pytest_hwbench.plugin import benchmark_adapter, selection

        with benchmark_adapter.seen_as_benchmarks(cases, self.config):
            yield
        if self.config.option.collectonly:
            return None
        chosen = selection.select(items, self.config, self.options, self.machine)
        self._summary, self._errors = chosen.summary, chosen.errors
        if dropped := set(chosen.dropped):
            self.config.hook.pytest_deselected(items=chosen.dropped)
            items[:] = [item for item in items if item not in dropped]
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["hwbench"] = [self._summary, self._errors]
        return None

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if selected := getattr(node, "workeroutput", {}).get("hwbench"):
            self._summary, self._errors = selected

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if cell_of(item) and (call.when == "call" or (call.when == "setup" and report.failed)):
            error = call.excinfo.exconly() if call.excinfo else None
            carried = {"id": self.case_id(item), "error": error, **item.stash.get(RESULT, {})}
            report.hwbench = carried  # type: ignore[attr-defined]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._records and hasattr(report, "hwbench"):
            self._recorder.add(report, report.hwbench)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        options = self.options
        if self._records and (
            self._errors or options.comparing or options.save_baseline or options.json
        ):
            self._errors = self._recorder.finish(self._errors, session.exitstatus)
            if self._errors and session.exitstatus in (
                pytest.ExitCode.OK,
                pytest.ExitCode.NO_TESTS_COLLECTED,
            ):
                session.exitstatus = pytest.ExitCode.USAGE_ERROR
        return (yield)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if "_recorder" in self.__dict__:
            self._recorder.summarize(terminalreporter)
        if self._summary:
            terminalreporter.line(f"hwbench: {self._summary}")
        for error in self._errors:
            terminalreporter.line(f"hwbench: ERROR: {error}", red=True, bold=True)
