"""What the commands' parsers share."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from pytest_hwbench.errors import HwbenchError, nearest, unknown
from pytest_hwbench.redaction import redact

T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    """Answers a wrong name with the nearest right one, and exits with 4, as pytest does."""

    def parse_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        arguments, others = self.parse_known_args(args, namespace)
        if others:
            flag = others[0].partition("=")[0]
            meant = nearest(flag, self._option_string_actions, 0.6) if flag[:1] == "-" else None
            hint = f"; did you mean {meant}?" if meant else ""
            self.error(f"unrecognized arguments: {' '.join(others)}{hint}")
        return arguments

    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        self.exit(4, f"{self.prog}: error: {redact(message)}\n")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            wrong = unknown("choice", value, map(str, action.choices))
            raise argparse.ArgumentError(action, str(wrong))


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Make a parser's own message the one that argparse shows."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except HwbenchError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert
