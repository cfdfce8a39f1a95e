"""From a test's marker and the run's options to what the engine is asked."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from pytest_hwbench.engine.request import (
    Against,
    Deadline,
    NewBaseline,
    OtherSide,
    Request,
    StoredBaseline,
)
from pytest_hwbench.options import Options
from pytest_hwbench.plugin import other_ref, rules
from pytest_hwbench.plugin.case_ids import CaseIds
from pytest_hwbench.plugin.matrix import CaseParameters
from pytest_hwbench.plugin.resources import Repository
from pytest_hwbench.values import WATCH_SECONDS
from pytest_hwbench.worker.protocol import Factory, Job
from pytest_hwbench.workspace.side import Interpreter, Side


class Requests:
    """Builds the engine's arguments for one test."""

    def __init__(
        self,
        item: pytest.Item,
        parameters: CaseParameters,
        options: Options,
        ids: CaseIds,
        repository: Repository,
        started: float,
    ) -> None:
        """`started` is when the run began, on the monotonic clock."""
        self.options = options
        self.started = started
        self.case = parameters.case(options)
        self.id = ids.case_id(item)
        budget = options.total_budget or math.inf
        self.deadline = Deadline(started + budget, f"--hw-total-budget of {budget:g} s was spent")
        self._item = item
        self._parameters = parameters
        self._repository = repository

    def request(self, factory: Factory, **job_fields: Any) -> Request:
        options, parameters = self.options, self._parameters
        job = Job(
            case=self.case,
            factory=factory,
            threads=options.threads,
            epochs=options.epochs,
            **job_fields,
        )
        as_marked = self.case.scale == "full" and not options.batch_size
        usual_watch = 0 if job.script_arguments is None else WATCH_SECONDS
        return Request(
            id=self.id,
            side=Side(interpreter=self._interpreter(), job=job),
            policy=rules.policy_of(self.id, parameters, options),
            required_metrics=parameters.named_metrics,
            commit=self._repository.commit,
            price=options.price,
            memory_gib=parameters.memory_gib if as_marked else None,
            budget_seconds=options.budget,
            steps=options.steps,
            watch_seconds=usual_watch if options.watch is None else options.watch,
            timeout=options.timeout,
            whole_launches=options.whole_launches,
            precompile=options.precompile,
            diagnose=not options.no_diagnosis,
            traces=options.traces,
            regression_traces=self._cached_traces() if options.comparing else None,
        )

    def against(self, request: Request) -> Against:
        options, repository = self.options, self._repository
        if options.compare_baseline:
            return StoredBaseline(repository.baseline_dir())
        if options.compare_ref:
            find = partial(other_ref.side_in_ref, self._item, options, repository, request.side)
            return OtherSide(options.compare_ref, repository.revision.commit[:10], find)
        if options.compare_python:
            return OtherSide.on_interpreter(request, options.compare_python)
        return NewBaseline(options.baseline_dir) if options.save_baseline else None

    def _interpreter(self) -> Interpreter:
        # Asking for pytest's temporary folder would make one, in every run.
        made = getattr(self._item.config, "_tmp_path_factory", None)
        temporary = made and made._basetemp
        return replace(
            Interpreter.here(),
            writable=self.options.writable,
            temporary=(str(temporary),) if temporary else (),
            rootdir=str(self._item.config.rootpath),
        )

    def _cached_traces(self) -> Path | None:
        cache: pytest.Cache | None = getattr(self._item.config, "cache", None)
        with suppress(OSError):
            return cache.mkdir("hwbench-traces") if cache else None
        return None
