"""pytest's collection hooks. Every pytest run loads this."""

import json
from collections.abc import Generator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import pytest

from pytest_hwbench.options import Options
from pytest_hwbench.plugin.case_ids import CaseIds, is_case
from pytest_hwbench.session.resources import Machines

if TYPE_CHECKING:
    from pytest_hwbench.plugin.inventory import Inventory


class Selector:
    """A plugin that chooses which cases run, and keeps what it found on the way."""

    def __init__(
        self, config: pytest.Config, options: Options, ids: CaseIds, machines: Machines
    ) -> None:
        self.errors: list[str] = []
        self.collection_errors: list[str] = []
        self.summary: str | None = None
        self.inventory: Inventory = {}
        self._config = config
        self._options = options
        self._ids = ids
        self._machines = machines
        self._collection_failed = False
        # xdist's workers must agree on the cases' order, even if they start after midnight.
        today = datetime.now(UTC).toordinal()
        self._day: int = getattr(config, "workerinput", {}).get("hwbench_day", today)
        if options.total_budget and getattr(config.option, "maxschedchunk", 0) is None:
            config.option.maxschedchunk = 1  # Or xdist gives all the headline cases to one worker.

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._collection_failed |= not report.passed
        if report.failed:
            last_line = report.longreprtext.strip().rpartition("\n")[2].removeprefix("E ").strip()
            self.collection_errors.append(f"{report.nodeid} could not be collected: {last_line}")

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        if self._options.describe_to:
            from pytest_hwbench.plugin.other_ref import keep_described

            keep_described(items, self._ids, self._options, self._collection_failed)
            return (yield)
        cases = [item for item in items if is_case(item)]
        if not cases:
            return (yield)
        from pytest_hwbench.plugin import benchmark_adapter, selection

        options, collected = self._options, list(items)
        if options.inventory_to:  # A mark may be newer than the ref whose cases are being listed.
            for name in selection.wanted_marks(self._config.option.markexpr):
                self._config.addinivalue_line("markers", name)
        try:
            with benchmark_adapter.seen_as_benchmarks(cases, self._config):
                yield
        except pytest.UsageError:  # --strict-markers refuses a mark without naming the right one.
            if not selection.misspelt_marks(collected, self._config):
                raise
        # Only now, since other plugins' hooks may have added marks.
        if misspelt := selection.misspelt_marks(collected, self._config):
            self.errors, items[:] = misspelt, []
            self._tell_controller()
        elif not self._config.option.collectonly or options.inventory_to or options.shard:
            self._select(items)
        return None

    def _select(self, items: list[pytest.Item]) -> None:
        from pytest_hwbench.plugin import inventory, selection

        options = self._options
        listing = self._config.option.collectonly and not options.inventory_to
        chosen = (
            selection.Selection()
            if listing
            else selection.select(items, self._config, options, self._machines.hosts)
        )
        self.summary, self.errors = chosen.summary, chosen.errors
        dropped = {*chosen.absent, *chosen.redundant, *(items if chosen.errors else ())}
        if options.shard:
            dropped.update(selection.outside_shard(items, *options.shard))
        if options.baseline_ref or options.compare_ref or options.inventory_to:
            unrun = chosen.absent | dict.fromkeys(chosen.redundant, "another names this device")
            self.inventory = inventory.take(items, self._ids, options, unrun, dropped)
        if options.inventory_to:
            options.inventory_to.write_text(json.dumps(self._listed()))
        if dropped:
            self._config.hook.pytest_deselected(items=[item for item in items if item in dropped])
            items[:] = [item for item in items if item not in dropped]
        if options.total_budget:
            selection.headline_first(items, self._day)
        self._tell_controller()

    def _tell_controller(self) -> None:
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput["hwbench"] = [self.summary, self.errors, self._listed()]

    def _listed(self) -> dict[str, Any]:
        return {name: case.model_dump() for name, case in self.inventory.items()}

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["hwbench_day"] = self._day

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if selected := getattr(node, "workeroutput", {}).get("hwbench"):
            from pytest_hwbench.plugin import inventory

            self.summary, errors, listed = selected
            self.inventory = inventory.SCHEMA.validate_python(listed)
            self.errors = list(dict.fromkeys([*self.errors, *errors]))
