"""The part of a diff between two trees that touches a named line."""

import difflib
import tokenize
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pytest_hwbench.records.judgement import Culprit
from pytest_hwbench.records.profile import Line

_CONTEXT_LINES = 2
_SHOWN_LINES = 24
_LINE_CHARACTERS = 200
_MODULE_REACH = 10
"""Code outside any function counts as touched by a change that is this many lines away."""


def with_text(line: Line, tree: Path) -> Line:
    """A library's line is sampled without its text."""
    with suppress(OSError, SyntaxError, UnicodeError, IndexError):
        text = _read(tree / line.file)[line.line - 1].strip()[:_LINE_CHARACTERS]
        return line.model_copy(update={"text": text})
    return line


def hunk(old_tree: Path, new_tree: Path, lines: Sequence[Line]) -> str | None:
    """The hunk nearest to the first of the lines whose function has changed."""
    for line in lines:
        with suppress(OSError, SyntaxError, UnicodeError):
            old, new = (_read(tree / line.file) for tree in (old_tree, new_tree))
            if found := _nearest(old, new, line):
                return found
    return None


def edits_first(culprits: Sequence[Culprit]) -> list[Culprit]:
    """Put an edited line before its callers, and show each hunk once."""
    callers = [line for each in culprits if _is_edited(each) for line in each.callers]
    shown: list[Culprit] = []
    for culprit in sorted(culprits, key=lambda x: x.source in callers and not _is_edited(x)):
        is_repeat = any(culprit.diff == earlier.diff for earlier in shown)
        shown.append(culprit.model_copy(update={"diff": None}) if is_repeat else culprit)
    return shown


def _is_edited(culprit: Culprit) -> bool:
    added = [row[1:].strip() for row in (culprit.diff or "").splitlines() if row.startswith("+")]
    return bool(culprit.source.text) and any(row.startswith(culprit.source.text) for row in added)


def _read(path: Path) -> list[str]:
    if not path.exists():
        return []
    with tokenize.open(path) as file:
        return [text.rstrip("\n") for text in file]


def _nearest(old: list[str], new: list[str], line: Line) -> str | None:
    first, last = line.span
    if line.function == "<module>":
        first, last = line.line - _MODULE_REACH, line.line + _MODULE_REACH
    touching = [
        (max(start + 1 - line.line, line.line - end, 0), group)
        for group in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_LINES)
        for tag, _, _, start, end in group
        if tag != "equal" and start < last + (start == end) and end >= first
    ]
    if not touching:
        return None
    group = min(touching)[1]
    rows: list[tuple[int, str]] = []
    for tag, old_start, old_end, start, end in group:
        rows += [(start, f"-{text}") for text in old[old_start:old_end] if tag != "equal"]
        rows += [(n, f"{'+ '[tag == 'equal']}{new[n]}") for n in range(start, end)]
    at = min(range(len(rows)), key=lambda index: abs(rows[index][0] + 1 - line.line))
    shown = rows[max(0, min(at - _SHOWN_LINES // 2, len(rows) - _SHOWN_LINES)) :][:_SHOWN_LINES]
    return "\n".join([f"@@ {line.file}:{shown[0][0] + 1} @@", *(text for _, text in shown)])
