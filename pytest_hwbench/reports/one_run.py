"""What a run says when it has nothing to compare with: where the time went, and what is wasted."""

from pytest_hwbench.diagnosis.breakdown import Breakdown
from pytest_hwbench.diagnosis.wastes import wastes
from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.reports.wording import clipped, printable
from pytest_hwbench.units import quantity

_SHOWN_WASTES = 4
_BAR_COLUMNS = 30


def breakdown(case: CaseResult) -> Breakdown | None:
    return Breakdown.of(case.measurement) if case.measurement and not case.comparison else None


def advice(case: CaseResult) -> list[str]:
    if case.comparison:
        return []
    whole = breakdown(case)
    return [
        f"{each.text}; a cure could save up to {each.seconds:.2f} s "
        f"({each.seconds / whole.seconds:.0%})"
        if each.seconds and whole
        else each.text
        for each in wastes(case)[:_SHOWN_WASTES]
    ]


def one_run_report(case: CaseResult) -> str:
    """It has at most 20 lines, and is empty if there is nothing to say."""
    lines = [f"  advice:  {text}" for text in advice(case)]
    if (found := breakdown(case)) is None:
        return printable("\n".join([case.id, *lines])) if lines else ""

    def row(name: str, seconds: float, text: str) -> str:
        return f"  {name:<14}{seconds:8.2f} s {seconds / found.seconds:4.0%}  {text}".rstrip()

    parts = [
        row(name, seconds, "#" * round(_BAR_COLUMNS * seconds / found.seconds))
        for name, seconds in found.parts.items()
    ]
    costliest = [
        row("" if index else "costliest", seconds, f"{line} | {clipped(line.text, 80)}")
        for index, (line, seconds) in enumerate(found.lines)
    ]
    headline = f"{case.id}: where its {quantity('s', found.seconds)} went"
    return printable("\n".join([headline, *parts, *costliest, *lines]))
