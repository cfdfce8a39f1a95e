"""The `hwbench` fixture: from a call in a test to a result, or to a failure that says why."""

import json
import math
import os
import time
import warnings
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pytest

from pytest_hwbench import redaction
from pytest_hwbench.case import Result
from pytest_hwbench.engine import gate
from pytest_hwbench.engine.request import Request
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.layout import Layout
from pytest_hwbench.plugin.case_ids import is_case, name_in_file
from pytest_hwbench.plugin.other_ref import side_in_ref
from pytest_hwbench.plugin.reporter import RESULT
from pytest_hwbench.plugin.second_pytest import describe
from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.reports import commands
from pytest_hwbench.reports.explanation import explain
from pytest_hwbench.reports.tables import wrapped
from pytest_hwbench.reports.wording import duration
from pytest_hwbench.session.progress import Progress
from pytest_hwbench.session.requests import Requests
from pytest_hwbench.session.resources import Machines
from pytest_hwbench.worker.protocol import Command
from pytest_hwbench.workspace.side import Interpreter, locate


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
            lambda: self._request(factory=locate(factory), arguments=_as_json(arguments))
        )

    def script(
        self,
        path: str | os.PathLike[str],
        /,
        *arguments: object,
        module: str | None = None,
        torchrun: bool = False,
    ) -> Result:
        """Measure an unmodified script, or any other command.

        A relative path starts beside the test, or at the root. With `module`, the file is run under
        that name, as by `python -m`. With `torchrun`, even one rank is started by torchrun.
        """
        words = list(map(str, arguments))
        redaction.learn(words)
        return self._measure(
            lambda: self._request(command=self._command(os.fspath(path), words, module, torchrun))
        )

    def _command(self, path: str, words: list[str], module: str | None, torchrun: bool) -> Command:
        if self.case.layout != Layout() or self.case.compile:
            raise HwbenchError("a script does its own compiling and sharding: drop the marker's")
        folders = dict.fromkeys([self._item.path.parent, self._options.root])
        file = next((folder / path for folder in folders if (folder / path).is_file()), None)
        if file is None and (path.endswith(".py") or "/" in path):
            raise HwbenchError(f"there is no {path} in {' or '.join(map(str, folders))}")
        stem = (module or "").replace(".", "/")
        if module and not (
            file and (file.match(f"{stem}.py") or file.match(f"{stem}/__main__.py"))
        ):
            raise HwbenchError(f"{path} is not the file of the module {module}")
        typed = ["-m", module] if module else [str(file or path)]
        if not (module or path.endswith(".py")):
            any_world = not self._requests.parameters.names_world_size
            return Command(words=[*typed, *words], arguments=words, any_world=any_world)
        starts_ranks = torchrun or self.case.world_size > 1
        return Command(
            words=[*typed, *words], arguments=words, bare=True, starts_ranks=starts_ranks
        )

    def _request(self, **job_fields: Any) -> Request:
        config = self._item.config
        interpreter = replace(Interpreter.here(), rootdir=str(config.rootpath))
        # Asking for pytest's temporary folder would make one, in every run.
        made = getattr(config, "_tmp_path_factory", None)
        if made and made._basetemp:
            interpreter = replace(interpreter, temporary=(str(made._basetemp),))
        traces = None
        if self._options.comparing and hasattr(config, "cache"):
            with suppress(OSError):
                traces = config.cache.mkdir("hwbench-traces")
        return self._requests.request(interpreter, traces, **job_fields)

    def _run(self, make_request: Callable[[], Request]) -> CaseResult:
        requests, hosts = self._requests, self._machines.hosts
        try:
            request = make_request()
            if self._options.describe_to:
                describe(request, hosts.settings, self._options.describe_to)
            in_ref = partial(side_in_ref, self._item, self._options, request.side)
            against = requests.against(request, in_ref)
        except HwbenchError as error:
            return CaseResult(id=requests.id, outcome="failed", error=str(error))
        with closing(self._progress()) as progress:
            return gate.run(request, hosts, against, show=progress.show, deadline=requests.deadline)

    def _progress(self) -> Progress:
        item, position = self._item, ""
        in_xdist = hasattr(item.config, "workerinput")
        cases = [] if in_xdist else list(filter(is_case, item.session.items))
        if item in cases and len(cases) > 1:
            done, spent = cases.index(item), time.monotonic() - self._requests.started
            left = (
                f", about {duration(round(spent / done * (len(cases) - done)))} left"
                if done
                else ""
            )
            position = f" [{done + 1} of {len(cases)}{left}]"
        capture = item.config.pluginmanager.get_plugin("capturemanager")
        return Progress(
            self._requests.id,
            position=position,
            quiet=item.config.option.verbose < 0,
            in_xdist=in_xdist,
            uncaptured=capture.global_and_fixture_disabled if capture else nullcontext,
        )

    def _measure(self, make_request: Callable[[], Request]) -> Result:
        if self.called:
            pytest.fail("a test can call hwbench once: parametrize it instead", pytrace=False)
        self.called = True
        command = redaction.redact_command(self._words_to_run_alone())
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
            # pytest joins equal warnings, and the summary has one report of the machine.
            is_machine = case.verdict == "machine-slower"
            first = explanation.partition("\n")[0]
            self._warn(
                "the machine is slower than it was for the baseline" if is_machine else first
            )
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

    def _words_to_run_alone(self) -> list[str]:
        file = os.path.relpath(self._item.path, self._item.config.invocation_params.dir)
        return ["pytest", f"{file}::{name_in_file(self._item)}", *self._requests.conditions]


def _as_json(arguments: dict[str, Any]) -> dict[str, Any]:
    for name, value in arguments.items():
        try:
            json.dumps(value)
        except (TypeError, ValueError) as error:
            raise HwbenchError(
                f"a factory's arguments are sent as JSON, and `{name}` can't be: {error}"
            ) from None
    return arguments
