"""Find the first commit, or release of a package, at which a case got slower or worse."""

import argparse
import time
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_hwbench import values
from pytest_hwbench.cli.arguments import checked
from pytest_hwbench.cli.invocation import Invocation
from pytest_hwbench.cli.pairs import CommandPairs, Pairs, PytestPairs, ReleasePairs
from pytest_hwbench.cli.workspace import keywords, workspace
from pytest_hwbench.errors import HwbenchError, unknown
from pytest_hwbench.records.results import CaseResult, MetricResult
from pytest_hwbench.registry.metrics import FLOPS, THROUGHPUT
from pytest_hwbench.reports.explanation import where
from pytest_hwbench.reports.wording import metric_change, percent, plural, worded_change
from pytest_hwbench.workspace import git
from pytest_hwbench.workspace.bisection import CommitRange, Mark, ReleaseRange
from pytest_hwbench.workspace.releases import releases_of

_MARKS: dict[str | None, Mark] = {"regressed": "bad", "unchanged": "good", "improved": "good"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("good", metavar="GOOD", help="a commit or release at which it is fast")
    parser.add_argument("bad", metavar="BAD", help="a later one at which it is slow")
    parser.add_argument(
        "-k", dest="case", metavar="CASE", help="a case's id, or a part of it; a command needs none"
    )
    parser.add_argument("--package", metavar="NAME", help="search this package's releases")
    parser.add_argument(
        "--metric",
        type=checked(values.metric_name),
        metavar="NAME",
        help="default: throughput or, if BAD is no slower, the metric in which it regressed",
    )
    parser.add_argument(
        "--hw-threshold",
        "--threshold",
        dest="threshold",
        type=checked(values.fraction),
        metavar="PERCENT",
        help="the change that makes a commit bad (default: the case's, or half of BAD's if less)",
    )
    parser.add_argument(
        "--hw-count", "--count", action="store_true", help="bisect by counted work; needs no GPU"
    )
    parser.add_argument(
        "pytest_arguments",
        nargs="+",  # With "*", argparse fills it with nothing as soon as it has read GOOD and BAD.
        metavar="PYTEST_ARGUMENT",
        help="optional, after --: paths and options, or a whole `hwbench run` command "
        "(default: benchmarks, if that folder exists)",
    ).required = False


def run(arguments: argparse.Namespace) -> int:
    counting, words = ["--hw-count"] * arguments.hw_count, arguments.pytest_arguments or []
    is_command = words[:2] == ["hwbench", "run"]
    invocation = Invocation.of([*counting, *words[2:]]) if is_command else None
    if not (selection := keywords(arguments.case or "")) and not is_command:
        raise HwbenchError("-k is empty: name a case, or give a `hwbench run` command after --")
    with workspace("bisect") as scratch:
        versions: CommitRange | ReleaseRange
        if name := arguments.package:
            versions = ReleaseRange(name, releases_of(name))
            good, bad = map(versions.find, (arguments.good, arguments.bad))
            pairs: Pairs = ReleasePairs(name, invocation, [*words, *counting])
        else:
            old, new = (git.resolve(Path.cwd(), ref) for ref in (arguments.good, arguments.bad))
            versions, good, bad = CommitRange(old.tree, scratch), old.commit, new.commit
            pairs = PytestPairs(old.tree, [*words, *counting])
            pairs = CommandPairs(old.tree, invocation) if invocation else pairs
        search = _Search(versions, pairs, arguments.metric, arguments.threshold)
        return _bisect(search, selection, good, bad)


def _bisect(search: "_Search", selection: str, good: str, bad: str) -> int:
    versions, noun = search.versions, search.versions.noun
    print(f"{plural(versions.between(good, bad), noun)}, each against {versions.describe(good)}")
    whole = search.worst_case(selection, bad, good)
    if whole.mark != "bad" or whole.case is None or whole.metric is None:
        raise HwbenchError(f"BAD is not shown to be slower than GOOD: {whole.text}{whole.more}")
    # Half way between the two values, both answers are as easy to reach.
    metric = whole.case.metrics[whole.metric]
    half = float(f"{abs(metric.change.estimate) / 2:.2g}") if metric.change else 1
    own = half if metric.threshold is None else min(metric.threshold, half)
    search = replace(search, metric=whole.metric, threshold=search.threshold or own)
    case_id, by = whole.case.id, "" if whole.metric == THROUGHPUT else f" by {whole.metric}"
    print(f"bisecting {case_id}{by}, threshold {percent(search.threshold or 0)}")
    *skipped, first = versions.bisect(
        good, bad, lambda each: search.judge(case_id, each, good).mark
    )
    if skipped:
        print(f"{noun.capitalize()}s were skipped, so the first slow {noun} is one of:")
        print("\n".join(f"  {versions.describe(each)}" for each in [*skipped, first]))
        if noun == "commit":
            return 1
    parent, relation = (
        versions.parent(first),
        "its parent" if noun == "commit" else "the one before",
    )
    print(f"checking it against {relation}, {versions.describe(parent)}")
    last = search.judge(case_id, first, parent, diagnose=True)
    print(f"{first} is the first slow {noun}{' that runs' * bool(skipped)}")
    print(f"  {versions.describe(first)}\n  against {relation}: {last.text}")
    for label, text in where(last.case) if last.case else []:
        print(f"  {label and label + ':':<6} {text}")
    if last.mark != "bad":
        print(f"  It was not shown to be slow on its own: earlier {noun}s may share the blame.")
    return 1 if skipped else 0


@dataclass(frozen=True)
class _Step:
    """What one commit showed."""

    mark: Mark
    text: str
    more: str = ""
    """The rest of a failure's message."""
    case: CaseResult | None = None
    metric: str | None = None
    size: float = 0

    @classmethod
    def failed(cls, message: str) -> "_Step":
        first, newline, rest = message.strip().partition("\n")
        return cls("skip", f"it does not run: {first}", newline + rest)

    @classmethod
    def of(cls, case: CaseResult, name: str | None) -> "_Step":
        """By one metric alone: a case also regresses by its other metrics, and by its loss."""
        if case.error or case.comparison is None:
            return cls.failed(case.error or "nothing was compared")
        if not (case.change or case.comparison.judgement.metrics):
            return cls("skip", f"{case.verdict}: {'; '.join(case.comparison.judgement.findings)}")
        regressed = (x for x, metric in case.metrics.items() if metric.verdict == "regressed")
        name = name or next(regressed, FLOPS if case.count else THROUGHPUT)
        if name not in case.metrics:
            return cls("skip", str(unknown("metric", name, case.metrics)))
        metric = case.metrics[name]
        text = f"{metric.verdict or 'not gated (give --threshold)'}, {_worded(name, metric)}"
        size = abs(metric.change.estimate) if metric.change else 0
        return cls(_MARKS.get(metric.verdict, "skip"), text, "", case, name, size)


def _worded(name: str, metric: MetricResult) -> str:
    if metric.kind == "rate" and metric.change:
        return worded_change(metric.change)
    return f"{name} {metric_change(metric)}"


@dataclass(frozen=True)
class _Search:
    """Judges commits or releases by one metric, and prints each answer."""

    versions: CommitRange | ReleaseRange
    pairs: Pairs
    metric: str | None
    threshold: float | None

    def worst_case(self, selection: str, commit: str, reference: str) -> _Step:
        try:
            cases = self.pairs.cases(commit, selection)
        except HwbenchError as error:
            return _Step.failed(str(error))
        steps = [self.judge(case_id, commit, reference) for case_id in cases]
        return min(steps, key=lambda x: (x.mark != "bad", x.metric != THROUGHPUT, -x.size))

    def judge(self, case_id: str, commit: str, reference: str, *, diagnose: bool = False) -> _Step:
        start, name = time.monotonic(), self.metric or THROUGHPUT
        print(f"  {self.versions.describe(commit)}", flush=True)
        thresholds = {} if self.threshold is None else {name: self.threshold}
        try:
            case = self.pairs.compare(case_id, commit, reference, thresholds, diagnose=diagnose)
            step = _Step.of(case.redacted(), self.metric)
        except HwbenchError as error:
            step = _Step.failed(str(error))
        print(f"    {step.mark}: {step.text} [{time.monotonic() - start:.0f} s]", flush=True)
        return step
