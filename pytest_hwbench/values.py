"""Parsers for the values that options and markers take."""

import math
from collections.abc import Callable
from typing import TypeVar

from pytest_hwbench.errors import HwbenchError, unknown

MIN_LAUNCHES = 3
MAX_LAUNCHES = 40

T = TypeVar("T", bound=str)


def fraction(value: object) -> float:
    """`5%` or `0.05`. A bare number from 0.5 up was probably meant as a percentage."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if text.endswith("%") and 0 < number < 100:
        return round(number / 100, 12)
    if not text.endswith("%") and 0 < number < 0.5:
        return number
    raise HwbenchError(f"expected a percentage between 0% and 100%, such as 2.5%, not {text!r}")


def seconds(value: object) -> float:
    return positive(value, "a number of seconds")


def count(value: object) -> int:
    text = str(value).strip()
    if not text.isdecimal() or len(text) > 9 or int(text) < 1:
        raise HwbenchError(f"expected a whole number from 1 to 999,999,999, not {value!r}")
    return int(text)


def positive(value: object, what: str = "a number") -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 < number <= 1e6:
        raise HwbenchError(f"expected {what} above 0, up to a million, not {value!r}")
    return number


def price(value: object) -> float:
    """Dollars a device-hour: `3.90`, or a machine's price over its devices, `31.22/8`."""
    dollars, slash, devices = str(value).strip().removeprefix("$").partition("/")
    try:
        return positive(dollars) / (count(devices) if slash else 1)
    except HwbenchError:
        raise HwbenchError(
            f"expected dollars a device-hour, such as 3.90 or 31.22/8, not {value!r}"
        ) from None


def one_of(what: str, *names: T) -> Callable[[object], T]:
    def parse(value: object) -> T:
        for name in names:
            if name == value:
                return name
        raise unknown(what, value, names)

    return parse
