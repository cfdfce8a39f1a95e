"""A run as a pull-request comment or a job summary.

Users' text goes only into code spans and code blocks, where GitHub makes no links or mentions.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from pytest_hwbench.records.results import CaseResult, Results
from pytest_hwbench.reports import machines, overview
from pytest_hwbench.reports.evidence import cautions_of, observations_of
from pytest_hwbench.reports.explanation import deserves_explaining
from pytest_hwbench.reports.one_run import one_run_report
from pytest_hwbench.reports.scaling import scaling_series
from pytest_hwbench.reports.wording import (
    clipped,
    conditions,
    dollars,
    duration,
    mebibytes,
    number,
    plural,
    printable,
    scale_and_data,
    signed_change,
)
from pytest_hwbench.verdict.runs import commits

LIMIT = 65_536 - 1_024
"""Bytes, which are never fewer than characters. The rest is for a workflow's marker and links."""

_LINE_LIMIT = 300
_BLOCK_LIMIT = 2_400
_CUT_NOTE_ROOM = 200
_OPEN_ROWS = 20
_MARKS = {"failed": "❌", "warned": "⚠️", "not-run": "⏭️", "passed": "✅"}
_MARKS |= {"inconclusive": _MARKS["warned"], "simulated": "🧪"}


@dataclass(frozen=True)
class _Section:
    """A part of the report, which can be cut to fit."""

    head: str
    items: Sequence[str]
    noun: str
    tail: str = ""

    def render(self, room: int) -> str:
        """As many items as fit, and a count of the others."""
        if not self.items:
            return ""
        room -= _size(self.head + self.tail) + _CUT_NOTE_ROOM
        shown = sum(total <= room for total in accumulate(_size(x) + 1 for x in self.items))
        parts = ["\n".join([self.head, *self.items[:shown]]), self.tail] if shown else []
        if cut := len(self.items) - shown:
            parts.append(
                f"**{cut:,} of {plural(len(self.items), self.noun)} cut** to fit a comment. "
                "`hwbench report RESULTS.json --html PATH` shows everything."
            )
        return "".join(f"{part}\n\n" for part in parts if part)


def markdown(results: Results) -> str:
    cases = overview.worst_first(results.cases)
    title = f"## {_MARKS[overview.status(results)]} hwbench: {overview.headline(results)}\n\n"
    opening = title + _setting(results)
    sections = [
        _Section("### Errors\n", [_block(error) for error in results.errors], "error"),
        _edits(results),
        _Section("### Machines\n", [_block(str(x)) for x in machines.reports(cases)], "machine"),
        _Section(
            "### What happened, and why\n",
            [_block(overview.explanation(case)) for case in cases if deserves_explaining(case)],
            "explanation",
        ),
        _table(cases),
        _metrics(cases),
        _Section(
            "### Where the time goes\n",
            [_block(text) for text in map(one_run_report, cases) if text],
            "breakdown",
        ),
    ]
    # Short sections go first, whole, and the long ones share what they leave.
    room = LIMIT - _size(opening) - _CUT_NOTE_ROOM
    texts = [""] * len(sections)
    by_size = sorted(range(len(sections)), key=lambda i: sum(map(_size, sections[i].items)))
    for done, index in enumerate(by_size):
        texts[index] = sections[index].render(room // (len(sections) - done))
        room -= _size(texts[index])
    return "".join([opening, *texts, _scaling(results.cases).render(room)]).rstrip() + "\n"


def _setting(results: Results) -> str:
    measured = [case.measurement for case in results.cases if case.measurement]
    mixed = overview.mixed_commits(results.cases)
    simulated = [case.simulation.candidate for case in results.cases if case.simulation]
    counted = [case.count for case in results.cases if case.count]
    facts = {
        "Measured on": {overview.machine_name(each.key.hardware) for each in measured},
        "Simulated, with no speed, on": {overview.machine_name(x.key.hardware) for x in simulated},
        "Counted, with no speed, on": {overview.machine_name(x.key.hardware) for x in counted},
        "Commits differ:" if mixed else "Commit": set(commits(results.cases)),
        "Conditions:": {conditions(each.key) for each in [*measured, *simulated, *counted]} - {""},
    }
    sentences = [f"{label} {_some(values)}." for label, values in facts.items() if values]
    if results.shard:
        sentences.append(f"This is shard {results.shard.index} of {results.shard.count}.")
    if measured and not any(case.comparison for case in results.cases):
        sentences.append("Nothing was compared.")
    sentences += filter(None, [overview.tally(results.cases)])
    return " ".join(sentences) + "\n\n" if sentences else ""


def _some(values: set[str]) -> str:
    rest = f" and {len(values) - 3} more" if len(values) > 3 else ""
    return ", ".join(map(_code, sorted(values)[:3])) + rest


def _edits(results: Results) -> _Section:
    count = plural(len(results.edits), "edit")
    banner = (
        f"> [!NOTE]\n> A maintainer has approved {count} to what this check compares with."
        if results.edits_approved
        else f"> [!CAUTION]\n> {count} could let this change pass its own check. "
        "It fails until a maintainer adds the approval label."
    )
    # Edited baselines come by the hundred, and must not crowd out the rarer kinds.
    edits = sorted(results.edits, key=lambda edit: edit.kind == "baseline")
    return _Section(
        f"### Edits to the check itself\n\n{banner}\n",
        [
            f"- **{overview.EDIT_KINDS[edit.kind]}** {_code(edit.subject)}: {_code(edit.detail)}"
            for edit in edits
        ],
        "edit",
    )


def _table(cases: Sequence[CaseResult]) -> _Section:
    kinds = {key.hardware for case in cases if (key := overview.key_of(case))}
    rows = [_row(case, name_machine=len(kinds) > 1) for case in cases]
    names = [name for name in max(rows, key=len, default={}) if any(r.get(name) for r in rows)]
    head = f"{_line(names)}\n{_line(['--:' if name in _FIGURES else '---' for name in names])}"
    lines = [_line([row.get(name) or "" for name in names]) for row in rows]
    if len(rows) <= _OPEN_ROWS:
        return _Section(f"### Cases\n\n{head}", lines, "case")
    summary = f"<details><summary>{len(rows):,} cases, worst first</summary>"
    return _Section(f"### Cases\n\n{summary}\n\n{head}", lines, "case", "</details>")


def _change(case: CaseResult) -> str | None:
    text = overview.change_cell(case)
    return _code(text) if text and overview.failing_change(case) else text  # It holds a name.


_FIGURES: dict[str, Callable[[CaseResult], str | None]] = {
    "Change": _change,
    "Net of machine": lambda c: signed_change(c.adjusted_change) if c.adjusted_change else None,
    "Samples/s": lambda c: number(c.samples_per_second) if c.samples_per_second else None,
    "Tokens/s": lambda c: number(c.tokens_per_second) if c.tokens_per_second else None,
    "Epoch": lambda c: duration(c.seconds_per_epoch) if c.seconds_per_epoch else None,
    "Cost/epoch": lambda c: dollars(c.cost_per_epoch) if c.cost_per_epoch else None,
}


def _row(case: CaseResult, *, name_machine: bool) -> dict[str, str | None]:
    machine, ran_as, notes = None, None, []
    if key := overview.key_of(case):
        machine = _code(overview.machine_name(key.hardware)) if name_machine else None
        ran_as = scale_and_data(key) and _code(scale_and_data(key))
    if case.simulation and case.peak_memory_bytes is not None:
        notes = [f"peak memory {mebibytes(case.peak_memory_bytes)} MiB"]
    elif case.measurement or case.count:
        seen = [
            f"{label}: {text}" if label in ("estimate", "predicted") else text
            for label, text in observations_of(case)
            if label != "devices"
        ]
        notes = [*cautions_of(case), *seen]
    elif case.outcome == "not-run" and case.error:
        notes = [case.error]
    return {
        "Case": _code(case.id),
        "Verdict": f"{_MARKS[overview.standing(case)]} {overview.verdict_label(case)}",
        **{name: figure(case) for name, figure in _FIGURES.items()},
        "Scale, data": ran_as,
        "Machine": machine,
        "Notes": _code("; ".join(notes)) if notes else None,
    }


def _metrics(cases: Sequence[CaseResult]) -> _Section:
    rows = overview.metric_rows(cases)
    names = [name for name in next(iter(rows), {}) if any(row[name] for row in rows)]
    head = f"### Metrics\n\n{_line([x.capitalize() for x in names])}\n{_line(['---'] * len(names))}"
    lines = [_line([_code(text) if (text := row[x]) else "" for x in names]) for row in rows]
    return _Section(head, lines, "metric")


def _scaling(cases: Sequence[CaseResult]) -> _Section:
    names = ["Case", "Scale, data", "World size: speed-up (efficiency)"]
    rows = [
        [
            _code(series.name),
            _code(scale_and_data(series.key)),
            ", ".join(
                f"{p.world_size}: {p.speedup:.2f}x ({p.efficiency:.0%})" for p in series.points
            ),
        ]
        for series in scaling_series(cases)
    ]
    head = f"### Scaling\n\n{_line(names)}\n{_line(['---'] * len(names))}"
    return _Section(head, [_line(row) for row in rows], "scaling row")


def _line(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _code(text: str) -> str:
    text = " ".join(printable(clipped(text, _LINE_LIMIT)).split()) or "-"
    # GitHub stops reading longer runs of backticks as the ends of a span.
    text = re.sub("`{40}(?=`)", r"\g<0> ", text)
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _block(text: str) -> str:
    text = printable(clipped(text, _BLOCK_LIMIT))
    text = re.sub("`{40}(?=`)", r"\g<0> ", text)
    fence = _fence(text, 3)
    return f"{fence}text\n{text}\n{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _size(text: str) -> int:
    return len(text.encode())
