"""The page's figures, in plotly.js's JSON. The page draws each when it scrolls into view."""

import html
import math
from itertools import accumulate
from statistics import fmean, median
from typing import Any

from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.metrics import observed
from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.registry.metrics import JOB_SECONDS
from pytest_hwbench.reports.scaling import Series
from pytest_hwbench.reports.wording import printable

Trend = Any  # That of `history`, which is built on the reports and so can't be imported here.

Figure = dict[str, Any]

MAX_POINTS = 400
_LATEST_NIGHTS = 3
_BLUE, _GREY, _RED, _GREEN, _AMBER = "#2f6fde", "#98a2b3", "#d9382e", "#1a9156", "#c98500"


def step_times(case: CaseResult) -> Figure:
    sides = [
        ("reference", case.comparison and case.comparison.reference, _GREY),
        ("this run", case.measurement, _RED if case.outcome == "failed" else _BLUE),
    ]
    present = [(name, side, colour) for name, side, colour in sides if side]
    longest = max(sum(len(x.step_seconds) for x in side.launches) for _, side, _ in present)
    stride = math.ceil(longest / MAX_POINTS)
    averaged = f", means of {stride}" if stride > 1 else ""
    return _figure(
        [
            _line(name, colour, y=_milliseconds(side, stride), x0=1, dx=stride)
            for name, side, colour in present
        ],
        {"title": {"text": f"timed step, launch after launch{averaged}"}},
        {"title": {"text": "ms per step"}, "rangemode": "tozero"},
    )


def job_timeline(case: CaseResult) -> Figure:
    """How far each side's job had got, at each moment. A pause is a level stretch."""
    sides = [
        ("reference", case.comparison and case.comparison.reference, _GREY),
        ("this run", case.measurement, _RED if case.outcome == "failed" else _BLUE),
    ]
    traces = []
    for name, side, colour in sides:
        if side and side.watches:
            watch = min(side.watches, key=lambda each: each.steps)
            seconds = observed(side)[JOB_SECONDS].value
            ends = list(accumulate(watch.compared_step_seconds, initial=watch.start_up_seconds))
            kept = [*range(0, len(ends) - 1, math.ceil(len(ends) / MAX_POINTS)), len(ends) - 1]
            # One launch gives the shape, and it ends at the job's time that the report states.
            moments = [0, ends[0], *(ends[index] for index in kept), watch.seconds]
            x = [moment * seconds / watch.seconds for moment in moments]
            y = [0, 0, *(watch.first_steps + index for index in [*kept, kept[-1]])]
            traces.append(_line(name, colour, x=list(map(_short, x)), y=y))
    return _figure(
        traces,
        {"title": {"text": "seconds since the job started"}, "rangemode": "tozero"},
        {"title": {"text": "steps done"}, "rangemode": "tozero"},
    )


def scaling(series: Series) -> Figure:
    sizes = [point.world_size for point in series.points]
    first = series.points[0]
    ideal = [_short(first.samples_per_second * size / first.world_size) for size in sizes]
    measured = _line(
        "measured",
        _BLUE,
        x=sizes,
        y=[_short(point.samples_per_second) for point in series.points],
        text=[f"{point.efficiency:.0%}" for point in series.points],
        mode="lines+markers+text",
        textposition="bottom center",
        cliponaxis=False,
    )
    return _figure(
        [_line("linear", _GREY, dash="dot", x=sizes, y=ideal), measured],
        # World sizes double, so on a linear axis the first few labels would collide.
        {"title": {"text": "world size (labels are efficiency)"}, "tickvals": sizes, "type": "log"},
        {"title": {"text": "samples/s"}, "type": "log", "tickformat": "~s", "dtick": "D2"},
    )


def trend(trend: Trend) -> Figure:
    nights = trend.nights
    times = [f"{night.recorded_at:%Y-%m-%d %H:%M:%S}" for night in nights]
    rates = [night.samples_per_second for night in nights]
    traces = [
        _line(
            "measured",
            _BLUE,
            x=times,
            y=list(map(_short, rates)),
            # plotly.js reads a few HTML tags in its text.
            hovertext=[html.escape(printable(night.commit or ""), quote=False) for night in nights],
            mode="lines+markers" if len(nights) < 60 else "lines",
        )
    ]
    if any(trend.machine):
        net = [_short(rate / math.exp(by)) for rate, by in zip(rates, trend.machine, strict=True)]
        traces.insert(0, _line("net of the machine", _GREY, x=times, y=net))
    if trend.slowdown and trend.since:
        # The headline's figure, drawn from where it starts to where the case is now.
        start = nights.index(trend.since)
        now = median(traces[0]["y"][max(start + 1, len(nights) - _LATEST_NIGHTS) :])
        ends = [_short(now / (1 + trend.slowdown)), _short(now)]
        span = [times[start], times[-1]]
        name = f"{-trend.slowdown:.1%} slower"
        traces.append(_line(name, _RED, dash="dot", x=span, y=ends, mode="lines+markers"))
    figure = _figure(traces, {"type": "date"}, {"title": {"text": "samples/s"}})
    figure["layout"]["shapes"] = [
        {
            "type": "rect",
            "layer": "below",
            "x0": f"{shift.before.recorded_at:%Y-%m-%d %H:%M:%S}",
            "x1": f"{shift.after.recorded_at:%Y-%m-%d %H:%M:%S}",
            "yref": "paper",
            "y0": 0,
            "y1": 1,
            "fillcolor": (
                colour := _AMBER
                if shift.cause == "machine"
                else (_RED if shift.own_change < 0 else _GREEN)
            ),
            "line": {"color": colour, "width": 2 if shift.kind == "step" else 0},
            "opacity": 0.5 if shift.kind == "step" else 0.1,
        }
        for shift in trend.shifts
    ]
    return figure


def _milliseconds(measurement: Measurement, stride: int) -> list[float | None]:
    """With a gap between launches."""
    points: list[float | None] = []
    for launch in measurement.launches:
        steps = launch.step_seconds
        starts = range(0, len(steps), stride)
        points += [*(_short(1000 * fmean(steps[i : i + stride])) for i in starts), None]
    return points[:-1]


def _line(name: str, colour: str, *, dash: str = "solid", **values: Any) -> Figure:
    line = {"color": colour, "width": 1.5, "dash": dash}
    return {"type": "scatter", "mode": "lines", "name": name, "line": line, **values}


def _figure(traces: list[Figure], xaxis: Figure, yaxis: Figure) -> Figure:
    return {"data": traces, "layout": {"xaxis": xaxis, "yaxis": yaxis}}


def _short(value: float) -> float:
    return float(f"{value:.5g}")
