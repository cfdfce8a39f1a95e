"""What the commands' parsers share."""

import argparse
from collections.abc import Callable
from typing import TypeVar

from pytest_hwbench.errors import HwbenchError

T = TypeVar("T")


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Make a parser's own message the one that argparse shows."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except HwbenchError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert
