"""The `hwbench` fixture: from a call in a test to a result, or to a failure that says why."""

import json
import math
import os
import warnings
from collections.abc import Callable
from contextlib import closing
from typing import Any

import pytest

from pytest_hwbench import redaction
from pytest_hwbench.case import Result
from pytest_hwbench.engine import gate
from pytest_hwbench.engine.request import Request
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.layout import Layout
from pytest_hwbench.plugin.case_ids import name_in_file
from pytest_hwbench.plugin.progress import Progress
from pytest_hwbench.plugin.reporter import RESULT
from pytest_hwbench.plugin.requests import Requests
from pytest_hwbench.plugin.resources import Machines
from pytest_hwbench.plugin.second_pytest import describe
from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.reports import commands
from pytest_hwbench.reports.explanation import explain
from pytest_hwbench.reports.tables import wrapped
from pytest_hwbench.worker.protocol import Factory
from pytest_hwbench.workspace.side import locate

_CONDITIONS = (
    *("hw_scale", "hw_data", "hw_weights", "hw_batch_size", "hw_threads", "hw_watch", "hw_steps"),
    *("hw_hosts", "hw_launcher", "hw_simulate", "hw_threshold", "baseline_dir", "hw_writable"),
)
"""The options that a command for one case repeats."""


class HwbenchWarning(UserWarning):
    """A verdict that passes its test and still deserves a look."""


class Hwbench:
    """What the `hwbench` fixture gives a test."""

    def __init__(self, item: pytest.Item, requests: Requests, machines: Machines) -> None:
        self._item = item
        self._requests = requests
        self._options = requests.options
        self._machines = machines
        self.case = requests.case
        self.called = False

    def __call__(self, factory: Callable[..., object], /, **arguments: Any) -> Result:
        """Measure `factory(case, **arguments)`, and fail the test if the verdict says so."""
        redaction.learn(arguments)
        return self._measure(
            lambda: self._requests.request(locate(factory), arguments=_as_json(arguments))
        )

    def script(
        self,
        path: str | os.PathLike[str],
        /,
        *arguments: object,
        module: str | None = None,
        torchrun: bool = False,
    ) -> Result:
        """Measure an unmodified script. A relative path starts beside the test, or at the root.

        With `module`, the file is run under that name, as by `python -m`. With `torchrun`, even a
        world of one rank gets torchrun's variables.
        """
        words = list(map(str, arguments))
        redaction.learn(words)

        def request() -> Request:
            folders = dict.fromkeys([self._item.path.parent, self._options.root])
            file = next((folder / path for folder in folders if (folder / path).is_file()), None)
            if file is None:
                raise HwbenchError(f"there is no {path} in {' or '.join(map(str, folders))}")
            if self.case.layout != Layout() or self.case.compile:
                raise HwbenchError(
                    "a script does its own compiling and sharding: drop the marker's"
                )
            stem = (module or "").replace(".", "/")
            if module and not (file.match(f"{stem}.py") or file.match(f"{stem}/__main__.py")):
                raise HwbenchError(f"{file} is not the file of the module {module}")
            return self._requests.request(
                Factory(module=module or "__main__", name="", file=str(file)),
                script_arguments=words,
                rank_variables=torchrun,
            )

        return self._measure(request)

    def _run(self, make_request: Callable[[], Request]) -> CaseResult:
        requests, hosts = self._requests, self._machines.hosts
        try:
            request = make_request()
            if self._options.describe_to:
                describe(request, hosts.settings, self._options.describe_to)
            against = requests.against(request)
        except HwbenchError as error:
            return CaseResult(id=requests.id, outcome="failed", error=str(error))
        with closing(Progress(self._item, requests.id, requests.started)) as progress:
            return gate.run(request, hosts, against, show=progress.show, deadline=requests.deadline)

    def _measure(self, make_request: Callable[[], Request]) -> Result:
        if self.called:
            pytest.fail("a test can call hwbench once: parametrize it instead", pytrace=False)
        self.called = True
        command = redaction.redact_command(self._command())
        case = self._run(make_request).model_copy(update={"command": command}).redacted()
        item, explanation = self._item, ""
        if case.error or case.verdict or case.broken_limits:
            verbose = item.config.option.verbose > 0
            explanation = explain(case, commands.alone(case, "--save-baseline"), verbose=verbose)
        item.stash[RESULT] = {"case": case.model_dump(mode="json"), "explanation": explanation}
        measurement = case.measurement
        if case.outcome == "not-run":
            pytest.skip(f"not run: {case.error}")
        if case.outcome == "failed":
            # Standard output is captured now, and an error's own lines are left as they are.
            terminal = item.config.pluginmanager.get_plugin("terminalreporter")
            folded = bool(case.comparison and terminal and terminal.isatty)
            pytest.fail(wrapped(explanation, folded), pytrace=False)
        if case.outcome == "warned":
            self._warn(explanation.partition("\n")[0])
        if measurement is None:
            return Result(
                id=case.id,
                case=self.case,
                samples_per_second=math.nan,
                tokens_per_second=None,
                mfu=None,
                peak_memory_bytes=case.peak_memory_bytes,
                seconds_to_first_step=math.nan,
                step_seconds=(),
                losses=tuple(case.count.losses) if case.count else (),
                verdict=case.verdict,
                metrics={name: x.value for name, x in case.further_metrics.items()},
                simulated=case.simulated,
            )
        return Result(
            id=case.id,
            case=self.case,
            samples_per_second=measurement.samples_per_second,
            tokens_per_second=measurement.tokens_per_second,
            mfu=measurement.mfu,
            peak_memory_bytes=measurement.peak_memory_bytes,
            seconds_to_first_step=measurement.seconds_to_first_step,
            step_seconds=tuple(tuple(launch.step_seconds) for launch in measurement.launches),
            losses=tuple(measurement.launches[0].losses),
            verdict=case.verdict,
            seconds_per_epoch=measurement.seconds_per_epoch,
            cost_per_epoch=measurement.cost_per_epoch,
            metrics={name: x.value for name, x in case.further_metrics.items()}
            | measurement.metrics,
        )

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

    def _command(self) -> list[str]:
        """The words that run only this case, under this run's conditions."""
        config = self._item.config
        flags = ["--hw-count"] * self._options.count
        for name in _CONDITIONS:
            given = config.getoption(name) or []
            values = given if isinstance(given, list) else [given]
            flags += [f"--{name.replace('_', '-')}={value}" for value in values]
        if script := self._options.script:
            return ["hwbench", "run", *flags, *json.loads(script).get("words", [])]
        file = os.path.relpath(self._item.path, config.invocation_params.dir)
        return ["pytest", f"{file}::{name_in_file(self._item)}", *flags]


def _as_json(arguments: dict[str, Any]) -> dict[str, Any]:
    for name, value in arguments.items():
        try:
            json.dumps(value)
        except (TypeError, ValueError) as error:
            raise HwbenchError(
                f"a factory's arguments are sent as JSON, and `{name}` can't be: {error}"
            ) from None
    return arguments
