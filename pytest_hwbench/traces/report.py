"""What `hwbench explain` says, in words, as JSON and as a page."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import median

from pytest_hwbench.traces.summary import Summary
from pytest_hwbench.units import quantity

_SHOWN_KERNELS = 5
_KEPT_KERNELS = 100
_NAME_CHARACTERS = 90
_LEAST_GROWTH = 0.02
"""Of a step."""
_IDLE = {
    "input": "idle, while the host reads batches",
    "host sync": "idle, after the host has waited for it",
    "host": "idle, since the host launches too slowly",
    "between kernels": "idle, between kernels that were queued",
}


@dataclass(frozen=True)
class Section:
    """A headline, and some times per step under it."""

    headline: str
    rows: list[tuple[str, float]]
    whole: float
    """What the rows are shares of."""
    is_change: bool = False

    def figure(self, seconds: float) -> str:
        return f"{seconds * 1e3:{'+' * self.is_change},.2f} ms"


def sections(sides: Sequence[Sequence[Summary]]) -> list[Section]:
    """Each side has a summary for each of its ranks."""
    # The others wait in collectives for the rank that waits least.
    chosen = [min(ranks, key=lambda each: each.communication_seconds) for ranks in sides]
    found = []
    for ranks, summary in zip(sides, chosen, strict=True):
        found += _of_one(summary)
        if ranks[1:]:
            found.append(_of_ranks(ranks, summary))
    return [*found, *_growth(*chosen)] if chosen[1:] else found


def _parts(summary: Summary) -> dict[str, float]:
    busy = summary.device_busy * summary.step_seconds
    names = _IDLE if summary.on_gpu else _IDLE | {"host": "outside operators"}
    return {
        "computing and copying": max(0, busy - summary.communication_seconds),
        "communication that nothing overlaps": summary.communication_seconds,
        **{names[cause]: seconds for cause, seconds in summary.idle_seconds.items()},
    }


def _of_one(summary: Summary) -> list[Section]:
    step, device = summary.step_seconds, "GPU" if summary.on_gpu else "CPU"
    rank = "" if summary.rank is None else f", rank {summary.rank}"
    headline = (
        f"{summary.file}{rank}: {quantity('s', step)} a step over {summary.steps}, "
        f"{device} busy {summary.device_busy:.0%}"
    )
    top = summary.kernels[:_SHOWN_KERNELS]
    return [
        Section(
            headline, [(name, x) for name, x in _parts(summary).items() if x >= 0.002 * step], step
        ),
        Section(
            f"top {'kernels' if summary.on_gpu else 'operators'}",
            [(f"{each.calls:g} x {_short(each.name)}", each.seconds) for each in top],
            step,
        ),
    ]


def _of_ranks(ranks: Sequence[Summary], slowest: Summary) -> Section:
    usual = median(each.communication_seconds for each in ranks if each is not slowest)
    rows = [
        ("in the rank above, which waits least", slowest.communication_seconds),
        (f"in the median of the other {len(ranks) - 1}", usual),
    ]
    headline = f"communication that nothing overlaps, among {len(ranks)} ranks"
    return Section(headline, rows, slowest.step_seconds)


def _growth(old: Summary, new: Summary) -> list[Section]:
    def grown(before: dict[str, float], now: dict[str, float]) -> list[tuple[str, float]]:
        rows = [(name, now.get(name, 0) - before.get(name, 0)) for name in now | before]
        large = [row for row in rows if abs(row[1]) >= _LEAST_GROWTH * old.step_seconds]
        return sorted(large, key=lambda row: -row[1])

    whole = old.step_seconds or 1e-9
    before, now = ({x.name: x.seconds for x in side.kernels + side.copies} for side in (old, new))
    kernels = [
        (_short(name) + " (new)" * (name not in before), added)
        for name, added in grown(before, now)[:_SHOWN_KERNELS]
        if added > 0
    ]
    change = f"{quantity('s', whole, new.step_seconds)}, {new.step_seconds / whole - 1:+.1%}"
    return [
        Section(f"a step: {change}", grown(_parts(old), _parts(new)), whole, is_change=True),
        Section(
            "kernels that grew" if kernels else "no kernel grew", kernels, whole, is_change=True
        ),
    ]


def _short(name: str) -> str:
    """Without a kernel's return type and parameters. Its template says what it does."""
    name = re.sub(r"^void |at::native::|\(anonymous namespace\)::", "", name)
    name = re.sub(r"(?<=[\w>])\(.*", "", name)
    return name if len(name) <= _NAME_CHARACTERS else f"{name[: _NAME_CHARACTERS - 3]}..."


def traces_report(sides: Sequence[Sequence[Summary]]) -> str:
    return "\n\n".join(
        "\n".join(
            [
                section.headline,
                *(
                    f"  {section.figure(seconds):>12} {seconds / (section.whole or 1):5.0%}  {name}"
                    for name, seconds in section.rows
                ),
            ]
        )
        for section in sections(sides)
    )


def traces_json(sides: Sequence[Sequence[Summary]]) -> str:
    traces = [
        asdict(replace(each, kernels=each.kernels[:_KEPT_KERNELS])) | {"is_later": bool(index)}
        for index, ranks in enumerate(sides)
        for each in ranks
    ]
    return json.dumps({"traces": traces}, indent=2) + "\n"


def traces_page(sides: Sequence[Sequence[Summary]]) -> str:
    from pytest_hwbench.reports.page.templates import render  # Only this output needs Jinja.

    return render("traces.html", {}, sections=sections(sides))
