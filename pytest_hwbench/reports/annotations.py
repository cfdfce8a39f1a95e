"""GitHub Actions' workflow commands, which put a message on a line of a pull request."""

from collections.abc import Iterator, Sequence

from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.reports.wording import printable

_MOST = 10
"""GitHub shows no more error annotations than this for one step."""


def annotations(cases: Sequence[CaseResult]) -> list[str]:
    return [line for case in cases for line in _of_case(case)][:_MOST]


def _of_case(case: CaseResult) -> Iterator[str]:
    judgement = case.comparison.judgement if case.comparison else None
    for culprit in judgement.culprits if judgement else ():
        # A library's line is no part of the pull request, and the project's that leads there is.
        if culprit.package:
            continue
        level = "error" if case.outcome == "failed" else "warning"
        properties = {
            "file": culprit.source.file,
            "line": str(culprit.source.line),
            "title": f"{case.id} {case.verdict}",
        }
        listed = ",".join(f"{name}={_escaped(x, ':,')}" for name, x in properties.items())
        yield f"::{level} {listed}::{_escaped(str(culprit))}"


def _escaped(text: str, more: str = "") -> str:
    return "".join(f"%{ord(c):02X}" if c in f"%\r\n{more}" else c for c in printable(text))
