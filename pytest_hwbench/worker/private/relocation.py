"""Rewriting the paths in a job's arguments and variables, so that they lead into its mirror."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


class Relocation:
    """Replaces some folders' paths, wherever they stand in text."""

    def __init__(self, moves: Mapping[Path, Path]) -> None:
        self._moves = {str(old): str(new) for old, new in moves.items()}
        longest_first = sorted(self._moves, key=len, reverse=True)
        folders = "|".join(map(re.escape, longest_first))
        # Neither `/mnt/srv/app` nor `/srv/app-2` is in `/srv/app`.
        self._pattern = re.compile(rf"(?:(?<=file://)|(?<![\w./~-]))({folders})(?=$|[/:,;'\"\]}}])")

    def __call__(self, value: T) -> T:
        """The same text, or list or dictionary of such values, with the new paths."""
        moved: Any = value
        if isinstance(value, str) and self._moves:
            moved = self._pattern.sub(lambda match: self._moves[match[1]], value)
        elif isinstance(value, list | tuple):
            moved = [self(each) for each in value]
        elif isinstance(value, dict):
            moved = {name: self(each) for name, each in value.items()}
        return moved  # type: ignore[no-any-return]
