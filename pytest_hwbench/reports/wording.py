"""How figures are written in every report."""

from pytest_hwbench.records.judgement import Change
from pytest_hwbench.records.measurement import Key


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def percent(fraction: float) -> str:
    return f"{fraction * 100:g}%"


def signed(fraction: float) -> str:
    return f"{fraction:+.1%}" if fraction < 10 else ">+1000%"


def signed_change(change: Change) -> str:
    return f"{signed(change.estimate)} ({signed(change.low)} to {signed(change.high)})"


def worded_change(change: Change) -> str:
    """For example `8.1% slower (7.2% to 9.0%)`."""
    if change.high < 0:
        return f"{-change.estimate:.1%} slower ({-change.high:.1%} to {-change.low:.1%})"
    if change.low > 0 and change.high < 10:
        return f"{change.estimate:.1%} faster ({change.low:.1%} to {change.high:.1%})"
    return signed_change(change)


def conditions(key: Key) -> str:
    return f"{key.scale} scale, {key.data} data"


def plural(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("ch") else "s"
    return f"{count} {noun}{ending}"
