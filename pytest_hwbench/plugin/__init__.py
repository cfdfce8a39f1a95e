"""The pytest plugin's entry point.

Every pytest run loads this, so it imports the rest only once there is a benchmark to run.
"""

import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING

import pytest

from pytest_hwbench import debug, redaction
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.plugin import configuration, early_failure, marks
from pytest_hwbench.plugin.case_ids import CaseIds
from pytest_hwbench.plugin.reporter import Reporter
from pytest_hwbench.plugin.selector import Selector
from pytest_hwbench.session.resources import Machines, Repository

if TYPE_CHECKING:
    from pytest_hwbench.plugin.fixture import Hwbench

_MAKE_FIXTURE = pytest.StashKey[Callable[[pytest.FixtureRequest], "Hwbench"]]()


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    configuration.add_options(parser)
    # No later hook is called if the command line can't be parsed.
    if config := pluginmanager.get_plugin("pytestconfig"):
        redaction.learn(config.invocation_params.args)
        config.add_cleanup(lambda: early_failure.report_failure(config))


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, args: list[str]
) -> Generator[None, None, None]:
    redaction.learn(list(args))  # Now with the ini file's `addopts`.
    early_config.stash[configuration.INSTALLED_OPTIONS] = configuration.known_options(early_config)
    early_failure.discard_outputs(early_config)
    yield
    try:
        configuration.check_flags(early_config, args)
    except HwbenchError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_configure(config: pytest.Config) -> None:
    try:
        options = configuration.read_options(config)
        if options.debug_log:
            debug.start(str(options.debug_log))
        debug.start_if_asked()
        marks.register_marks(config)
    except HwbenchError as error:
        raise pytest.UsageError(str(error)) from None
    invocation, machines = config.invocation_params, Machines(options)
    repository = Repository(options, invocation.dir, invocation.args)
    compares = options.compare_baseline and not options.inventory_to
    ids = CaseIds(options.root, repository.baseline_dir if compares else None)
    selector = Selector(config, options, ids, machines)
    reporter = Reporter(config, options, ids, machines, repository, selector)
    # They close in the reverse order, so the servers are gone before the checkout is.
    for part in (reporter, repository, machines):
        config.add_cleanup(part.close)
    for name, plugin in {"selector": selector, "reporter": reporter, "ids": ids}.items():
        config.pluginmanager.register(plugin, f"hwbench-{name}")
    started = time.monotonic()

    def make_fixture(request: pytest.FixtureRequest) -> "Hwbench":
        from pytest_hwbench.plugin.fixture import Hwbench
        from pytest_hwbench.session.requests import Requests

        requests = Requests(ids.case_id(request.node), request.param, options, repository, started)
        return Hwbench(request.node, requests, machines)

    config.stash[_MAKE_FIXTURE] = make_fixture


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "hwbench" in metafunc.fixturenames or metafunc.definition.get_closest_marker("hwbench"):
        from pytest_hwbench.plugin import matrix

        matrix.parametrize(metafunc)


@pytest.fixture
def hwbench(request: pytest.FixtureRequest) -> "Hwbench":
    """Benchmark what a factory builds: `result = hwbench(factory, **arguments)`."""
    return request.config.stash[_MAKE_FIXTURE](request)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    yield
    fixture = getattr(item, "funcargs", {}).get("hwbench")
    if fixture is not None and not fixture.called:
        pytest.fail("this benchmark measured nothing: call hwbench(factory)", pytrace=False)
