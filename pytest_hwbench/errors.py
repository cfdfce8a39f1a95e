"""The error that users see, and the wording shared by its messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class HwbenchError(Exception):
    """A problem whose message tells the user the cause, and needs no traceback."""


def unknown(what: str, given: object, known: Iterable[str]) -> HwbenchError:
    """Build the error for a wrong name, with the nearest right one."""
    names = list(known)
    nearest = get_close_matches(str(given).lower(), names, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    return HwbenchError(f"unknown {what} {given!r}; {hint}(choose from {', '.join(names)})")
