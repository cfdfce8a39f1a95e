"""Which writes are real, and the list of those that were not."""

import json
from collections.abc import Sequence
from pathlib import Path

from ..addresses import check_address, is_allowed, normalize

_HELD_BACK = "held-back.jsonl"


class Guard:
    """Keeps its state in files: ranks share it, and a forked launch must start with none."""

    def __init__(self, folder: Path, allowed: Sequence[str]) -> None:
        self.folder = folder
        self._allowed = allowed

    def allows(self, *spellings: str) -> bool:
        """Return whether writes are real at a place, which may have several addresses."""
        return any(is_allowed(address, self._allowed) for address in spellings)

    def record(self, address: str) -> None:
        """Write down that a write to an address was held back."""
        try:
            check_address(address)
        except ValueError:
            # No option could allow it, and its form is unknown, so a password might stay in it.
            return
        append_line(self.folder / _HELD_BACK, normalize(address))


def held_back(folder: Path) -> list[str]:
    """Return the distinct addresses at which a launch's writes were held back."""
    return sorted(read_lines(folder / _HELD_BACK))


def append_line(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    # One write, so that the lines of two ranks don't mix.
    with file.open("ab", buffering=0) as lines:
        lines.write(json.dumps(text).encode() + b"\n")


def read_lines(file: Path) -> set[str]:
    try:
        lines = file.read_bytes().splitlines()
    except FileNotFoundError:
        return set()
    texts = set()
    for line in lines:
        try:
            texts.add(json.loads(line))
        except ValueError:  # A full disk cut it short.
            continue
    return texts
