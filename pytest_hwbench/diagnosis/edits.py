"""How a file that a job read differs between two trees: its diff, and the values that it sets."""

import difflib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_hwbench.records.measurement import Difference
from pytest_hwbench.redaction import redact_command

_MOST_BYTES = 2**20
_MOST_SETTINGS = 20
_DIFF_LINES = 40
_LINE_CHARACTERS = 200
# As YAML, JSON, TOML and ini files write it, with no value if it opens a section.
_SETTING = r"""(\s*(?:- )?)["']?([\w.-]+)["']?\s*[:=]\s*(.*?)[\s,{]*(?:\s#.*)?"""
_CONSTANT = r"""()(\w+)\s*=\s*(True|False|None|[-\d._e]+|"[^"]*"|'[^']*')\s*(?:#.*)?"""


def edits(name: str, old_tree: Path, new_tree: Path) -> Iterator[Difference]:
    """`name` is the file's path from the top of both trees."""
    old, new = (_lines(tree / name) for tree in (old_tree, new_tree))
    if old == new:
        return
    is_code = name.endswith(".py")
    # Which values are secret is found out before they are taken from their names.
    shown = (old, new) if is_code else (redact_command(old), redact_command(new))
    before, now = (_settings(lines, _CONSTANT if is_code else _SETTING) for lines in shown)
    changed = [key for key in now | before if before.get(key) != now.get(key)]
    for key in changed[:_MOST_SETTINGS] if old and new else ():
        values = [side.get(key) for side in (before, now)]
        was, value = (x and redact_command([f"--{key}", x])[1] for x in values)
        yield Difference(name=f"{name}: {key}", before=was, after=value, kind="setting")
    diff = list(difflib.unified_diff(*shown, lineterm="", n=1))[2:]
    text = "\n".join(line[:_LINE_CHARACTERS] for line in diff[:_DIFF_LINES])
    yield Difference(name=name, kind="file", diff=text or None)


def _lines(path: Path) -> list[str]:
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        return []
    return path.read_text(encoding="utf-8-sig", errors="replace").splitlines()


def _settings(lines: Sequence[str], pattern: str) -> dict[str, str]:
    """Values by their names, which indentation nests. No format is parsed, so none can fail."""
    found: dict[str, str] = {}
    sections: list[tuple[int, str]] = []
    for line in lines:
        if heading := re.fullmatch(r"\[([\w.-]+)\]\s*", line):
            sections = [(-1, heading[1])]
        elif setting := re.fullmatch(pattern, line[:_LINE_CHARACTERS]):
            indent, key, value = len(setting[1]), setting[2], setting[3]
            sections = [section for section in sections if section[0] < indent]
            if value:
                found[".".join([*(name for _, name in sections), key])] = value
            else:
                sections.append((indent, key))
    return found
