"""Paired runs of a case between two commits, for `hwbench bisect`."""

import argparse
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from pytest_hwbench.cli.invocation import Invocation, in_checkout
from pytest_hwbench.cli.workspace import call_of, serial_flags
from pytest_hwbench.engine import gate
from pytest_hwbench.engine.hosts import Hosts, HostSettings
from pytest_hwbench.engine.request import OtherSide, Request
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.plugin import inventory
from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.session.resources import Repository, host_settings
from pytest_hwbench.workspace import git
from pytest_hwbench.workspace.checkout import Checkout
from pytest_hwbench.workspace.side import Interpreter


class CommitPairs(ABC):
    """Compares commits in checkouts of their own, so the user's tree is never touched."""

    @abstractmethod
    def cases(self, commit: str, selection: str) -> list[str]:
        """The ids of the cases that `-k` selects at a commit, and that can run here."""

    @abstractmethod
    def _request_at(
        self, commit: str, case_id: str, label: str | None
    ) -> AbstractContextManager[tuple[Request, HostSettings]]: ...

    def compare(
        self,
        case_id: str,
        commit: str,
        reference: str,
        thresholds: dict[str, float],
        *,
        diagnose: bool,
    ) -> CaseResult:
        label = reference[:7]
        with ExitStack() as stack:
            request, settings = stack.enter_context(self._request_at(commit, case_id, None))
            theirs = stack.enter_context(self._request_at(reference, case_id, label))[0].side
            theirs = replace(theirs, job=replace(theirs.job, threads=request.side.job.threads))
            policy = request.policy
            policy = policy.model_copy(update={"thresholds": policy.thresholds | thresholds})
            request = replace(request, policy=policy, diagnose=diagnose, regression_traces=None)
            other = OtherSide(label, reference[:10], lambda: nullcontext(theirs))
            case = gate.run(request, stack.enter_context(Hosts(settings)), other)
        return case.model_copy(update={"id": case_id})  # A command's may have another world size.


class CommandPairs(CommitPairs):
    """For the one case of a `hwbench run` command."""

    def __init__(self, tree: Path, invocation: Invocation) -> None:
        self._tree = tree
        self._invocation = invocation

    def cases(self, commit: str, selection: str) -> list[str]:
        return [self._invocation.id]

    @contextmanager
    def _request_at(
        self, commit: str, case_id: str, label: str | None
    ) -> Iterator[tuple[Request, HostSettings]]:
        invocation, options = self._invocation, self._invocation.options
        shared = [Path(path) for path in options.writable if path.startswith("/")]
        with (
            Checkout.of(git.Revision(self._tree, commit), shared) as checkout,
            checkout.kept_apart(),
        ):
            request = invocation.request(invocation.requests(Repository(options, Path.cwd())))
            side = in_checkout(request.side, checkout, label)
            yield replace(request, side=side), host_settings(options)


class PytestPairs(CommitPairs):
    """For the cases of test files, which a pytest among each commit's files describes."""

    def __init__(self, tree: Path, pytest_arguments: list[str]) -> None:
        self._tree = tree
        self._arguments = pytest_arguments

    def cases(self, commit: str, selection: str) -> list[str]:
        with self._checkout(commit) as (interpreter, words):
            flags = [*serial_flags(words), "--color=no", "-k", selection]
            listed = inventory.collect(interpreter, [*words, *flags])
        if due := [name for name, case in listed.items() if case.due]:
            return due
        absent = (case.absent for case in listed.values() if case.absent)
        raise HwbenchError(next(absent, "no such case was collected"))

    @contextmanager
    def _request_at(
        self, commit: str, case_id: str, label: str | None
    ) -> Iterator[tuple[Request, HostSettings]]:
        with (
            self._checkout(commit) as (interpreter, words),
            call_of(case_id, interpreter, words, label) as found,
        ):
            yield found

    @contextmanager
    def _checkout(self, commit: str) -> Iterator[tuple[Interpreter, list[str]]]:
        """The interpreter and the arguments for a pytest among a commit's files."""
        revision, words = git.Revision(self._tree, commit), list(self._arguments)
        with Checkout.of(revision, _shared_folders(words)) as checkout, checkout.kept_apart():
            interpreter = checkout.interpreter(Path.cwd(), os.environ, sys.path)
            start = checkout.moved(Path.cwd())
            has_path = any(os.path.exists(start / word.partition("::")[0]) for word in words)  # noqa: PTH110 - Path.exists can raise
            if not has_path and (start / "benchmarks").is_dir():
                words.insert(0, "benchmarks")
            yield interpreter, words


def _shared_folders(words: list[str]) -> list[Path]:
    """The folders that pytest's arguments name for all commits alike."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--hw-data", "--hw-writable", dest="paths", action="append", nargs="?")
    paths = parser.parse_known_args(words)[0].paths or []
    return [Path(path).expanduser() for path in paths if path]
