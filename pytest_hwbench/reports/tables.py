"""Tables that fit the terminal."""

import shutil
import sys
import textwrap
from collections.abc import Container, Mapping, Sequence

from tabulate import tabulate

from pytest_hwbench.reports.wording import printable

Row = Mapping[str, str | None]

_GAP = 2
_NARROWEST_COLUMN = 12
_ROOM_FOR_FIGURES = 50


def terminal_width() -> int:
    return max(40, shutil.get_terminal_size((80, 24)).columns)


def wrapped(text: str, on_terminal: bool | None = None) -> str:
    """Fold long lines for a terminal. In a log they stay whole, and so does every command."""
    if not (sys.stdout.isatty() if on_terminal is None else on_terminal):
        return text
    width, lines = terminal_width(), []
    for line in text.split("\n"):
        label, colon, rest = line.partition(": ")
        verbatim = any(x in line for x in (": pytest ", ": hwbench ", ": add --", " | "))
        labelled = colon and line.startswith("  ") and len(label) <= 10
        indent = len(line) - len((rest if labelled else line).lstrip()) or 2
        lines += [line] if verbatim or len(line) <= width else _folded(line, width, indent)
    return "\n".join(lines)


def _folded(line: str, width: int, indent: int) -> list[str]:
    """A case's first line gets one finding per line."""
    head, colon, rest = line.partition(": ")
    parts = [line]
    if "::" in head and not line.startswith(" "):
        parts = [head + colon.strip(), *(f"  {part}" for part in rest.split("; "))]
        indent = 4
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )
    return [piece for part in parts for piece in wrapper.wrap(part)]


def table(
    rows: Sequence[Row],
    *,
    left: Container[str] = (),
    optional: Sequence[str] = (),
    whole: bool = False,
) -> str:
    """Leave out `optional` columns from the end until it fits, and then fold the text columns.

    With `whole`, what was left out follows in further tables. `left` names the text columns.
    """
    names = [x for x in max(rows, key=len, default={}) if any(row.get(x) for row in rows)]
    if not names:
        return ""
    cells = {name: [printable(row.get(name) or "-") for row in rows] for name in names}
    widths = {name: max(len(name) + _GAP, *map(len, cells[name])) for name in names}
    room = terminal_width() + _GAP
    dropped: list[str] = []
    droppable = [x for x in optional if x in names]
    while droppable and len(names) > 2 and sum(widths[x] + _GAP for x in names) > room:
        names.remove(droppable[-1])
        dropped.insert(0, droppable.pop())
    while sum(widths[x] + _GAP for x in names) > room:
        widest = max(names, key=lambda x: widths[x] * (2 if x in left else 1))
        if widths[widest] <= max(_NARROWEST_COLUMN, len(widest) + _GAP):
            break
        widths[widest] -= 1
    text = tabulate(
        [
            ["\n".join(_pieces(cells[x][index], widths[x])) for x in names]
            for index in range(len(rows))
        ],
        headers=names,
        colalign=["left" if name in left else "right" for name in names],
        disable_numparse=True,
    )
    if not (whole and dropped):
        return text
    rest = [{x: row.get(x) for x in cells if x == names[0] or x in dropped} for row in rows]
    return f"{text}\n\n{table(rest, left=left, optional=dropped, whole=True)}"


def _pieces(text: str, width: int) -> list[str]:
    """A case's id is best cut before its parameters."""
    head, bracket, tail = text.partition("[")
    if len(text) > width >= max(len(head), len(bracket + tail)):
        return [head, bracket + tail]
    return [text] if len(text) <= width else textwrap.wrap(text, width)


def short_ids(ids: Sequence[str]) -> dict[str, str]:
    """Each id without its file, where that tells the cases apart and the terminal is narrow."""
    short = {each: each.partition("::")[2] or each for each in ids}
    roomy = max(map(len, ids), default=0) <= terminal_width() - _ROOM_FOR_FIGURES
    return {x: x for x in ids} if roomy or len(set(short.values())) < len(short) else short
