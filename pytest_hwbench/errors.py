"""The error that users see, and the wording shared by its messages."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from pytest_hwbench.redaction import redact


class HwbenchError(Exception):
    """A problem whose message tells the user the cause, and needs no traceback."""

    def __str__(self) -> str:
        # Messages quote commands, and what workers printed.
        return redact(super().__str__())


def nearest(given: object, known: Iterable[str], likeness: float = 0.5) -> str | None:
    """The name that was most likely meant, if any is alike enough, from 0 to 1."""
    text = str(given).lower()
    if re.fullmatch(r"[a-z]{1,4}\d+[a-z]*", text):
        # `l4` and `t4`, or `h800` and `h100`, are different things. A slip changes no character.
        known = [name for name in known if set(name) == set(text.replace("o", "0"))]
    return next(iter(get_close_matches(text, list(known), 1, likeness)), None)


def unknown(what: str, given: object, known: Iterable[str]) -> HwbenchError:
    """Build the error for a wrong name, with the nearest right one."""
    names = list(known)
    hint = f"did you mean {meant!r}? " if (meant := nearest(given, names)) else ""
    return HwbenchError(f"unknown {what} {given!r}; {hint}(choose from {', '.join(names)})")
