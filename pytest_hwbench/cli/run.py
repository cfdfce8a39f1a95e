"""Benchmark a training command, as it is typed."""

import argparse
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_hwbench import debug
from pytest_hwbench.cli.invocation import Invocation, asks_for_help, in_checkout, outputs_named_by
from pytest_hwbench.cli.invocation import add_arguments as add_arguments
from pytest_hwbench.engine import gate
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.processes.signals import Stopped, signals_deferred, unwinding_on
from pytest_hwbench.records.files import check_writable, write_text
from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.redaction import redact, redact_command
from pytest_hwbench.reports import commands, outputs
from pytest_hwbench.reports.explanation import explain
from pytest_hwbench.reports.junit import junit
from pytest_hwbench.reports.tables import wrapped
from pytest_hwbench.reports.wording import duration, printable
from pytest_hwbench.session.ledger import Ledger
from pytest_hwbench.session.progress import Progress
from pytest_hwbench.session.requests import Requests
from pytest_hwbench.session.resources import Machines, Repository
from pytest_hwbench.session.review import baseline_edits, shared_stack
from pytest_hwbench.session.time_limit import TimeLimit
from pytest_hwbench.workspace.side import Interpreter, Side


def parse(parser: argparse.ArgumentParser, words: list[str]) -> list[str]:
    """`run` reads the words itself, since it must write its reports even if they are wrong."""
    if asks_for_help(words):
        parser.parse_args(["--help"])
    return words


def run(words: list[str]) -> int:
    with ExitStack() as stack:
        stack.enter_context(unwinding_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
        try:
            job = _Run(Invocation.of(words), stack)
        except HwbenchError as error:
            outputs.discard(named := outputs_named_by(words))
            outputs.write_failure(named, f"hwbench run: {error}")
            raise
        return job.finish(job.measure())


class _Run:
    """One case, from the checks before it to its reports."""

    def __init__(self, invocation: Invocation, stack: ExitStack) -> None:
        self._invocation, self._options = invocation, invocation.options
        options = invocation.options
        if options.debug_log:
            debug.start(str(options.debug_log))
        # They close in the reverse order, so the launches are gone before the checkout is.
        self._repository = stack.enter_context(Repository(options, Path.cwd()))
        self._machines = stack.enter_context(Machines(options))
        self._requests = invocation.requests(self._repository)
        self._machines.check()
        self._repository.check()
        case = self._requests.case
        self._machines.hosts.host_for(case).allocate(case, oversubscribe=True)  # It may be absent.
        self._ledger = Ledger(options)
        self._ledger.begin({"--junitxml": invocation.junit} if invocation.junit else {})
        if invocation.junit:
            check_writable(invocation.junit.parent)
        stack.callback(self._ledger.write_unfinished, "hwbench ended early: see its output")
        self._so_far: CaseResult | None = None
        self._stop: str | None = None
        """Why the run ended before its verdict."""

    def measure(self) -> CaseResult:
        options, requests = self._options, self._requests
        limit = TimeLimit(options.time_limit) if options.time_limit else None
        try:
            with closing(Progress(requests.id, quiet=self._invocation.verbosity < 0)) as progress:
                return self._gate(requests, progress)
        except HwbenchError as error:
            return CaseResult(id=requests.id, outcome="failed", error=str(error))
        except Stopped as stop:
            cause = "Ctrl-C" if str(stop) == "SIGINT" else str(stop)
            if limit and limit.reached:
                cause = f"--hw-time-limit of {options.time_limit:g} s"
            self._stop = f"{cause} stopped the run"
            if self._so_far is None:
                reached = f"it was stopped before a launch had ended ({progress.last_text})"
                return CaseResult(id=requests.id, outcome="not-run", error=reached)
            self._stop += "; the figures are those of the launches that had ended"
            return self._so_far
        finally:
            if limit:
                limit.cancel()

    def _gate(self, requests: Requests, progress: Progress) -> CaseResult:
        request = self._invocation.request(requests)
        against = requests.against(request, partial(self._side_in_ref, request.side))
        return gate.run(
            request,
            self._machines.hosts,
            self._invocation.other_command(request) or against,
            show=progress.show,
            on_round=partial(setattr, self, "_so_far"),
            deadline=requests.deadline,
        )

    @contextmanager
    def _side_in_ref(self, ours: Side, repository: Repository) -> Iterator[Side | None]:
        file = self._invocation.command.file
        if file and not repository.ref_has(file):
            yield None
            return
        repository.checkout.check_tree_is_what_runs(Interpreter.here())
        with repository.checkout.kept_apart():
            side = in_checkout(ours, repository.checkout, repository.ref_label)
            python = repository.other_python
            yield replace(side, interpreter=side.interpreter.on_python(python)) if python else side

    def finish(self, case: CaseResult) -> int:
        invocation, ledger = self._invocation, self._ledger
        flags = [*self._requests.conditions, *invocation.marker_flags]
        words = redact_command(["hwbench", "run", *flags, *invocation.command.words])
        case = case.model_copy(update={"command": words}).redacted()
        explanation, verbose = "", invocation.verbosity > 0
        if case.error or case.verdict or case.broken_limits:
            explanation = explain(case, commands.alone(case, "--save-baseline"), verbose=verbose)
        failed = case.outcome == "failed"
        with signals_deferred():
            self._review(case)
            # A run that was cut short saves no baseline.
            ledger.add(case, explanation, passed=not (failed or self._stop))
            errors = redact(ledger.finish(list(filter(None, [self._stop])), []))
            seconds = time.monotonic() - self._requests.started
            if invocation.junit:
                write_text(invocation.junit, junit(case, explanation, errors, seconds))
        print()
        if failed or (self._stop and case.verdict):
            _print(wrapped(explanation, bool(case.comparison)) + "\n")
        ledger.summarize(_print, verbose=verbose)
        for error in errors:
            _print(f"hwbench: ERROR: {error}")
        status = (
            2 if self._stop else 1 if failed or ledger.has_unapproved_edits else 4 * bool(errors)
        )
        outcome = {0: "passed", 1: "failed", 2: "stopped", 4: "ended with an error"}[status]
        _print(f"{outcome} after {duration(round(seconds, 1))}")
        return status

    def _review(self, case: CaseResult) -> None:
        options, repository, ledger = self._options, self._repository, self._ledger
        if options.baseline_ref:
            ledger.review.edits = list(baseline_edits(options, repository))
        elif options.compare_ref and case.comparison:
            doubts = shared_stack(options, repository, [case])
            ledger.review = ledger.review.with_doubts(doubts, options)


def _print(text: str, **colours: bool) -> None:
    print(printable(text))
