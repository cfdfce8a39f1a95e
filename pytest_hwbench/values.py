"""Parsers for the values that options and markers take."""

import math
import operator
import re
import shlex
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from pytest_hwbench.errors import HwbenchError, unknown

MIN_LAUNCHES = 3
MAX_LAUNCHES = 40
WATCH_SECONDS = 60.0
"""How long a script is watched by default."""

METRIC_NAME = r"[A-Za-z_][A-Za-z0-9_./-]{0,99}"
_RELATIONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}

T = TypeVar("T", bound=str)


def fraction(value: object) -> float:
    """`5%` or `0.05`. A bare number from 0.5 up was probably meant as a percentage."""
    text = str(value).strip()
    number = _number(text.removesuffix("%"))
    if text.endswith("%") and 0 < number < 100:
        return round(number / 100, 12)
    if not text.endswith("%") and 0 < number < 0.5:
        return number
    raise HwbenchError(f"expected a percentage between 0% and 100%, such as 2.5%, not {text!r}")


def threshold(value: object) -> tuple[str | None, float]:
    """`5%`, which is throughput's and has no name, or `NAME=20%`."""
    name, equals, text = (part.strip() for part in str(value).rpartition("="))
    return named_threshold(name, text) if equals else (None, fraction(text))


def metric_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(METRIC_NAME, value):
        raise HwbenchError(f"expected a metric's name, such as tokens_per_second, not {value!r}")
    return value


def named_threshold(name: object, value: object) -> tuple[str | None, float]:
    """An exact count may have a threshold of 0%, and a time one of over 100%."""
    from pytest_hwbench.registry.metrics import METRICS, PEAK_MEMORY, THROUGHPUT

    name, text = metric_name(name), str(value).strip()
    is_rate = name in METRICS.all and METRICS.all[name].kind == "rate"
    if name == PEAK_MEMORY or is_rate or not text.endswith("%"):
        return None if name == THROUGHPUT else name, fraction(value)
    if not 0 <= (percent := _number(text.removesuffix("%"))) <= 1000:
        raise HwbenchError(f"expected a percentage from 0% to 1000%, such as 20%, not {text!r}")
    return name, round(percent / 100, 12)


class Limit(NamedTuple):
    """A floor or a ceiling for one metric."""

    name: str
    relation: str
    bound: float

    def allows(self, value: float) -> bool:
        return bool(_RELATIONS[self.relation](value, self.bound))

    def __str__(self) -> str:
        return f"{self.name}{self.relation}{self.bound:.15g}"


def limit(value: object) -> Limit:
    found = re.fullmatch(rf"({METRIC_NAME}) *([<>]=?)(.*)", str(value).strip())
    if not found or not math.isfinite(bound := _number(found[3])):
        raise HwbenchError(
            "expected a metric, >= or <=, and a number with no unit, such as "
            f"'tokens_per_second>=5000' (in a shell, with the quotes), not {value!r}"
        )
    return Limit(found[1], found[2], bound)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def seconds(value: object) -> float:
    return positive(value, "a number of seconds")


def seconds_or_zero(value: object) -> float:
    return _number(str(value)) and positive(value, "0, or a number of seconds")


def count(value: object) -> int:
    text = str(value).strip()
    if not text.isdecimal() or len(text) > 9 or int(text) < 1:
        raise HwbenchError(f"expected a whole number from 1 to 999,999,999, not {value!r}")
    return int(text)


def positive(value: object, what: str = "a number") -> float:
    number = _number(str(value))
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


def prices(value: object) -> dict[str, float]:
    """By card, as in `v100=3.06,a100=32.77/8`. A price for any card has an empty name."""
    entries = [entry.rpartition("=") for entry in str(value).split(",")]
    if entries[1:] and not all(name for name, _, _ in entries):
        return {"": price(value)}  # It says what is wrong.
    return {name.strip(): price(dollars) for name, _, dollars in entries}


def one_of(what: str, *names: T) -> Callable[[object], T]:
    def parse(value: object) -> T:
        for name in names:
            if name == value:
                return name
        raise unknown(what, value, names)

    return parse


def hosts(value: str) -> tuple[str, ...]:
    names = tuple(value.replace(",", " ").split())
    for host in names:
        if not re.fullmatch(r"\w[\w.@-]*", host):
            raise HwbenchError(f"{host!r} is not a host's name")
        if names.count(host) > 1:
            raise HwbenchError(f"{host} is named twice")
    return names


def launcher(value: str) -> str:
    try:
        shlex.split(value)
    except ValueError as error:
        raise HwbenchError(f"{value!r}: {error}") from None
    if "{host}" not in value:
        raise HwbenchError("the command must hold {host}, as in 'srun -N1 -n1 -w {host}'")
    return value
