"""From a case's parameters and the run's options to what the engine is asked."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pytest_hwbench.engine.machine_log import MachineLog
from pytest_hwbench.engine.request import (
    Against,
    Deadline,
    NewBaseline,
    OtherSide,
    Request,
    StoredBaseline,
)
from pytest_hwbench.options import Options
from pytest_hwbench.records.results import Source
from pytest_hwbench.session import rules
from pytest_hwbench.session.parameters import CaseParameters
from pytest_hwbench.session.resources import Repository
from pytest_hwbench.values import WATCH_SECONDS
from pytest_hwbench.worker.protocol import Job
from pytest_hwbench.workspace.side import Interpreter, Side

_CONDITIONS = (
    *("--hw-scale", "--hw-data", "--hw-weights", "--hw-batch-size", "--hw-threads", "--hw-watch"),
    *("--hw-steps", "--hw-hosts", "--hw-launcher", "--hw-simulate", "--hw-threshold"),
    *("--baseline-dir", "--hw-writable"),
)

SideInRef = Callable[[Repository], AbstractContextManager[Side | None]]
"""It gives a case's side in a repository's other ref, or None if the ref has no such case."""


class Requests:
    """Builds the engine's arguments for one case."""

    def __init__(
        self,
        case_id: str,
        parameters: CaseParameters,
        options: Options,
        repository: Repository,
        started: float,
    ) -> None:
        """`started` is when the run began, on the monotonic clock."""
        self.id = case_id
        self.parameters = parameters
        self.options = options
        self.repository = repository
        self.started = started
        self.case = parameters.case(options)
        budget = options.total_budget or math.inf
        self.deadline = Deadline(started + budget, f"--hw-total-budget of {budget:g} s was spent")

    @property
    def conditions(self) -> list[str]:
        """The options that a command to run this case again must repeat."""
        typed = self.options.typed
        flags = [f"{flag}={value}" for flag in _CONDITIONS for value in typed.get(flag, ())]
        return [*["--hw-count"] * self.options.count, *flags]

    def request(
        self, interpreter: Interpreter, regression_traces: Path | None, **job_fields: Any
    ) -> Request:
        options, parameters = self.options, self.parameters
        job = Job(case=self.case, threads=options.threads, epochs=options.epochs, **job_fields)
        as_marked = self.case.scale == "full" and not options.batch_size
        usual_watch = WATCH_SECONDS if job.command else 0
        return Request(
            id=self.id,
            side=Side(interpreter=replace(interpreter, writable=options.writable), job=job),
            policy=rules.policy_of(self.id, parameters, options),
            required_metrics=parameters.named_metrics,
            commit=self.repository.commit,
            prices=options.price or {},
            baseline_dir=options.baseline_dir,
            memory_gib=parameters.memory_gib if as_marked else None,
            budget_seconds=options.budget,
            steps=options.steps,
            watch_seconds=usual_watch if options.watch is None else options.watch,
            timeout=options.timeout,
            whole_launches=options.whole_launches,
            precompile=options.precompile,
            diagnose=not options.no_diagnosis,
            traces=options.traces,
            regression_traces=regression_traces,
        )

    def against(self, request: Request, side_in: SideInRef) -> Against:
        options, repository = self.options, self.repository

        def at_commit(commit: str | None) -> OtherSide:
            return OtherSide(f"commit {commit}", commit, partial(side_in, repository.at(commit)))

        if options.compare_baseline:
            rerun = None if options.no_rerun else at_commit
            return StoredBaseline(repository.baseline_dir(), rerun, MachineLog())
        source = Source(
            ref=options.compare_ref,
            python=options.compare_python,
            packages=list(options.compare_packages),
        )
        if options.compare_ref:
            commit = repository.revision.commit[:10]
            return OtherSide(options.compare_ref, commit, partial(side_in, repository), source)
        if python := repository.other_python:
            interpreter = request.side.interpreter.on_python(python)
            name = " ".join(source.packages) or python
            return OtherSide.like(request, name, source, interpreter=interpreter)
        return NewBaseline(options.baseline_dir) if options.save_baseline else None
