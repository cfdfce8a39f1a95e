"""Paired runs of a case between two commits or two releases, for `hwbench bisect`."""

import argparse
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from pytest_hwbench.cli.invocation import Invocation, in_checkout
from pytest_hwbench.cli.workspace import as_python_m, call_of, serial_flags
from pytest_hwbench.engine import gate
from pytest_hwbench.engine.hosts import Hosts, HostSettings
from pytest_hwbench.engine.request import OtherSide, Request
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.plugin import inventory
from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.session.resources import Repository, host_settings
from pytest_hwbench.workspace import git
from pytest_hwbench.workspace.checkout import Checkout
from pytest_hwbench.workspace.releases import Environment
from pytest_hwbench.workspace.side import Interpreter


class Pairs(ABC):
    """Compares versions in folders of their own, so the user's files are never touched."""

    @abstractmethod
    def cases(self, version: str, selection: str) -> list[str]:
        """The ids of the cases that `-k` selects in a version, and that can run here."""

    @abstractmethod
    def _request_at(
        self, version: str, case_id: str, label: str | None
    ) -> AbstractContextManager[tuple[Request, HostSettings]]: ...

    def _label(self, version: str) -> str:
        return version[:7]

    def compare(
        self,
        case_id: str,
        version: str,
        reference: str,
        thresholds: dict[str, float],
        *,
        diagnose: bool,
    ) -> CaseResult:
        label = self._label(reference)
        with ExitStack() as stack:
            request, settings = stack.enter_context(self._request_at(version, case_id, None))
            theirs = stack.enter_context(self._request_at(reference, case_id, label))[0].side
            theirs = replace(theirs, job=replace(theirs.job, threads=request.side.job.threads))
            policy = request.policy
            policy = policy.model_copy(update={"thresholds": policy.thresholds | thresholds})
            request = replace(request, policy=policy, diagnose=diagnose, regression_traces=None)
            other = OtherSide(label, None, lambda: nullcontext(theirs))
            case = gate.run(request, stack.enter_context(Hosts(settings)), other)
        return case.model_copy(update={"id": case_id})  # A command's may have another world size.


class CommandPairs(Pairs):
    """For the one case of a `hwbench run` command."""

    def __init__(self, tree: Path, invocation: Invocation) -> None:
        self._tree = tree
        self._invocation = invocation

    def cases(self, version: str, selection: str) -> list[str]:
        return [self._invocation.id]

    @contextmanager
    def _request_at(
        self, version: str, case_id: str, label: str | None
    ) -> Iterator[tuple[Request, HostSettings]]:
        invocation, options = self._invocation, self._invocation.options
        shared = [Path(path) for path in options.writable if path.startswith("/")]
        with (
            Checkout.of(git.Revision(self._tree, version), shared) as checkout,
            checkout.kept_apart(),
        ):
            request = invocation.request(invocation.requests(Repository(options, Path.cwd())))
            side = in_checkout(request.side, checkout, label)
            yield replace(request, side=side), host_settings(options)


class PytestPairs(Pairs):
    """For the cases of test files, which a pytest among each commit's files describes."""

    def __init__(self, tree: Path, pytest_arguments: list[str]) -> None:
        self._tree = tree
        self._arguments = pytest_arguments

    def cases(self, version: str, selection: str) -> list[str]:
        with self._checkout(version) as (interpreter, words):
            return _due_cases(interpreter, words, selection)

    @contextmanager
    def _request_at(
        self, version: str, case_id: str, label: str | None
    ) -> Iterator[tuple[Request, HostSettings]]:
        with (
            self._checkout(version) as (interpreter, words),
            call_of(case_id, interpreter, words, label) as found,
        ):
            yield found

    @contextmanager
    def _checkout(self, version: str) -> Iterator[tuple[Interpreter, list[str]]]:
        """The interpreter and the arguments for a pytest among a commit's files."""
        revision, words = git.Revision(self._tree, version), list(self._arguments)
        with Checkout.of(revision, _shared_folders(words)) as checkout, checkout.kept_apart():
            interpreter = checkout.interpreter(Path.cwd(), os.environ, sys.path)
            yield interpreter, _with_a_path(words, checkout.moved(Path.cwd()))


class ReleasePairs(Pairs):
    """For the working tree's cases, on environments that hold one package's releases."""

    def __init__(
        self, name: str, invocation: Invocation | None, pytest_arguments: list[str]
    ) -> None:
        self._name = name
        self._invocation = invocation
        self._arguments = _with_a_path(pytest_arguments, Path.cwd())

    def cases(self, version: str, selection: str) -> list[str]:
        if self._invocation:
            return [self._invocation.id]
        return _due_cases(as_python_m(), self._arguments, selection)

    def _label(self, version: str) -> str:
        return f"{self._name}=={version}"

    @contextmanager
    def _request_at(
        self, version: str, case_id: str, label: str | None
    ) -> Iterator[tuple[Request, HostSettings]]:
        python = Environment.holding([self._label(version)]).python
        with ExitStack() as stack:
            if invocation := self._invocation:
                repository = Repository(invocation.options, Path.cwd())
                request = invocation.request(invocation.requests(repository))
                settings = host_settings(invocation.options)
            else:
                call = call_of(case_id, as_python_m(), self._arguments)
                request, settings = stack.enter_context(call)
            interpreter = request.side.interpreter.on_python(python)
            side = replace(request.side, interpreter=interpreter, label=label)
            yield replace(request, side=side), settings


def _due_cases(interpreter: Interpreter, words: list[str], selection: str) -> list[str]:
    flags = [*serial_flags(words), "--color=no", "-k", selection]
    listed = inventory.collect(interpreter, [*words, *flags])
    if due := [name for name, case in listed.items() if case.due]:
        return due
    absent = (case.absent for case in listed.values() if case.absent)
    raise HwbenchError(next(absent, "no such case was collected"))


def _with_a_path(words: list[str], start: Path) -> list[str]:
    has_path = any(os.path.exists(start / word.partition("::")[0]) for word in words)  # noqa: PTH110 - Path.exists can raise
    return words if has_path or not (start / "benchmarks").is_dir() else ["benchmarks", *words]


def _shared_folders(words: list[str]) -> list[Path]:
    """The folders that pytest's arguments name for all commits alike."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--hw-data", "--hw-writable", dest="paths", action="append", nargs="?")
    paths = parser.parse_known_args(words)[0].paths or []
    return [Path(path).expanduser() for path in paths if path]
