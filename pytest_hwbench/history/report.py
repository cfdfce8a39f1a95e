"""What `hwbench history` says, in words, as JSON and as a page."""

import json
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_hwbench.history.gaps import Gap
from pytest_hwbench.history.outline import NightlyResult
from pytest_hwbench.history.trends import MIN_NIGHTS, ChangePoint, History, Trend
from pytest_hwbench.records.measurement import Key
from pytest_hwbench.records.results import Results
from pytest_hwbench.reports.commands import options_for
from pytest_hwbench.reports.overview import machine_name
from pytest_hwbench.reports.tables import short_ids, table
from pytest_hwbench.reports.wording import (
    bracketed,
    clipped,
    conditions,
    data_label,
    number,
    plural,
    printable,
    scale_label,
    signed,
)
from pytest_hwbench.units import quantity


@dataclass(frozen=True)
class Finding:
    """One event of a trend, in words."""

    headline: str
    details: list[str]


def findings(trend: Trend) -> list[Finding]:
    """A series' shifts and changes of work, oldest first."""
    dated = []
    for shift in trend.shifts:
        dated.append((shift.after, Finding(_headline(shift), list(_details(trend, shift)))))
    for name, other in trend.others.items():
        for shift in other.shifts:
            dated.append((shift.after, _metric_finding(trend, name, shift)))
    for old, new in trend.work_changes:
        headline = f"{_day(new)}: the work changed, so earlier speeds don't compare"
        dated.append((new, Finding(headline, [_commits(old, new)])))
    if trend.buildup:
        dated.append((trend.nights[-1], _buildup(trend)))
    return [finding for _, finding in sorted(dated, key=lambda pair: pair[0].recorded_at)]


def _buildup(trend: Trend) -> Finding:
    last = trend.nights[-1]
    assert last.gated
    headline = (
        f"{_day(last)}: regressed, {-last.gated.change:.1%} slower than the baseline of "
        f"{last.gated.baseline_at:%Y-%m-%d}, from {plural(len(trend.buildup), 'night')}"
    )
    details = [
        f"{_day(each.night)}: about {signed(each.change)}, "
        + (
            f"commits {each.since}..{each.night.commit}"
            if each.since != each.night.commit
            else "with no new commit"
        )
        for each in trend.buildup
    ]
    return Finding(headline, details)


def state(trend: Trend) -> str:
    alarms = [f"still {-trend.slowdown:.1%} slower"] if trend.slowdown else []
    if trend.nights[-1].has_regressed and not trend.slowdown:
        alarms.append("regressed last night")
    alarms += [f"{name} still worse" for name in trend.worse_metrics]
    if trend.gap:
        alarms.append(gap_state(trend.gap))
    if alarms:
        return ", ".join(alarms)
    if trend.shifts or trend.work_changes or trend.others:
        return "changed"
    return "steady" if len(trend.nights) >= MIN_NIGHTS else f"needs {MIN_NIGHTS} nights"


def standing_slowdown(trend: Trend) -> str:
    """For example `Still 12.0% slower than on 2026-01-05: over 41 nights, to 2026-02-15`."""
    figure = f"Still {-(trend.slowdown or 0):.1%} slower"
    since = trend.since
    if not since:
        return f"{figure} than at its best"
    nights = sum(night.recorded_at > since.recorded_at for night in trend.nights)
    net = ", net of the machine" if any(trend.machine) else ""
    span = f"over {plural(nights, 'night')}, to {_day(trend.nights[-1])}"
    return f"{figure} than on {_day(since)}{net}: {span}"


def trend_commands(trend: Trend) -> list[tuple[str, str]]:
    """For a case that is still worse than at its best."""
    key = trend.key
    since = trend.since
    flags = []
    if trend.worse_metrics and not trend.slowdown:
        flags = ["--metric", trend.worse_metrics[0]]
    if trend.worse_metrics and not since:
        since = trend.others[trend.worse_metrics[0]].since
    good, bad = _commit(since or trend.nights[0]), _commit(trend.nights[-1])
    if trend.buildup and not since:
        good = (trend.buildup[0].since or good or "").removesuffix("+")
    words = trend.nights[-1].command or ["pytest", key.id, *options_for(key)]
    found = [("Accept", shlex.join([*words[:2], "--save-baseline", *words[2:]]))]
    if not (good and bad) or good == bad:  # No commit is to blame.
        return [("Reproduce", shlex.join([*words[:2], "--compare-baseline", *words[2:]])), *found]
    return [
        ("Reproduce", shlex.join([*words[:2], f"--compare-ref={good}", *words[2:]])),
        ("Bisect", _bisect_command(trend, good, bad, flags)),
        *found,
    ]


def gap_commands(gap: Gap) -> list[tuple[str, str]]:
    return [
        ("Reproduce", shlex.join(["pytest", gap.id, *(options_for(gap.key) if gap.key else [])])),
        ("Retire", shlex.join(["hwbench", "history", "DIR", "--retired", gap.id])),
    ]


def gap_state(gap: Gap) -> str:
    if gap.kind == "overdue":
        return f"unmeasured for {plural(gap.days, 'day')}"
    return "failing" if gap.kind == "failing" else "not measured"


def gap_story(gap: Gap) -> str:
    when = "last measured on" if gap.key else "never measured, and first seen on"
    return f"{when} {gap.since:%Y-%m-%d}: {clipped(gap.reason or 'no later run had it', 300)}"


def history_headline(history: History) -> str:
    slower = sum(bool(trend.slowdown or trend.buildup) for trend in history.trends)
    files = plural(len(history.archive.runs), "results file")
    damaged = len(history.archive.damaged)
    failing = sum(gap.kind == "failing" for gap in history.gaps)
    overdue = sum(gap.kind == "overdue" for gap in history.gaps)
    short = sum(len(trend.nights) < MIN_NIGHTS for trend in history.trends)
    worse = sum(bool(trend.worse_metrics) for trend in history.trends)
    others = {
        plural(damaged, "damaged file"): damaged,
        f"{worse} still worse in another metric": worse,
        f"{failing} failing": failing,
        f"{overdue} unmeasured for over a week": overdue,
        f"{short} with too few nights to judge": short,
    }
    opening = f"{slower} of {len(history.trends)} series still slower, in {files}"
    return "; ".join([opening, *(text for text, count in others.items() if count)])


def history_report(history: History) -> str:
    ids = short_ids([trend.key.id for trend in history.trends])
    rows = [
        {
            "case": ids[trend.key.id],
            "machine": machine_name(trend.key.hardware),
            "scale": scale_label(trend.key),
            "data": data_label(trend.key),
            "nights": str(len(trend.nights)),
            "last": _day(trend.nights[-1]),
            "samples/s": number(trend.nights[-1].samples_per_second),
            "trend": state(trend),
        }
        for trend in history.trends
    ]
    optional = ("machine", "samples/s", "nights", "last", "scale", "data")
    left = ("case", "machine", "scale", "data", "trend")
    parts = [table(rows, left=left, optional=optional)] if rows else []
    for trend in history.trends:
        lines = []
        for finding in findings(trend):
            lines.append(f"  {finding.headline}")
            lines += [f"    {line}" for line in finding.details]
        if lines:
            parts.append("\n".join([_series_name(trend.key), *lines]))
    for gap in history.gaps:
        name = _series_name(gap.key) if gap.key else gap.id
        lines = [f"{name}: {gap_state(gap)}", f"  {gap_story(gap)}"]
        if gap.fails:
            lines.append(f"  if it is no longer run, on purpose: --retired {shlex.quote(gap.id)}")
        parts.append("\n".join(lines))
    others = [f"not a results file, so left out: {path}" for path in history.archive.others]
    others += [f"retired, so left out: {case_id}" for case_id in history.retired]
    return printable("\n\n".join([*parts, "\n".join([*others, history_headline(history)])]))


def history_page(results: Sequence[Results], history: History | None) -> str:
    """The HTML report with its history. The templates take their words from this module."""
    from pytest_hwbench.reports.page import page  # Only this output needs its libraries.

    return page(results, history, sys.modules[__name__])


def history_json(history: History) -> str:
    content = {
        "format": 1,
        "series": [_trend_json(trend) for trend in history.trends],
        "unmeasured": [_gap_json(gap) for gap in history.gaps],
        "retired": history.retired,
        "damaged": history.archive.damaged,
        "other_files": list(map(str, history.archive.others)),
    }
    return json.dumps(content, indent=2) + "\n"


def _trend_json(trend: Trend) -> dict[str, object]:
    work_changes = [
        {"before": _night_json(old), "after": _night_json(new)} for old, new in trend.work_changes
    ]
    return {
        "key": trend.key.model_dump(),
        "threshold": trend.threshold,
        "slowdown": trend.slowdown,
        "nights": len(trend.nights),
        "first": _night_json(trend.nights[0]),
        "last": _night_json(trend.nights[-1]),
        "shifts": [_shift_json(shift) for shift in trend.shifts],
        "metrics": {name: _metric_json(name, other) for name, other in trend.others.items()},
        "work_changes": work_changes,
        "buildup": [{**_night_json(x.night), "change": x.change} for x in trend.buildup],
    }


def _shift_json(shift: ChangePoint) -> dict[str, object]:
    return {
        "kind": shift.kind,
        "cause": shift.cause,
        "change": shift.change,
        "adjusted_change": shift.adjusted_change,
        "before": _night_json(shift.before),
        "after": _night_json(shift.after),
        "changed": _changed(shift),
    }


def _metric_json(name: str, trend: Trend) -> dict[str, object]:
    shifts = [
        {
            "kind": shift.kind,
            "cause": shift.cause,
            "before": _night_json(shift.before, name),
            "after": _night_json(shift.after, name),
        }
        for shift in trend.shifts
    ]
    return {"still_worse": bool(trend.slowdown), "shifts": shifts}


def _night_json(night: NightlyResult, metric: str | None = None) -> dict[str, object]:
    when = {"recorded_at": night.recorded_at.isoformat(), "commit": night.commit}
    if metric:
        return {**when, "value": night.metrics[metric].value}
    return {**when, "samples_per_second": night.samples_per_second}


def _gap_json(gap: Gap) -> dict[str, object]:
    return {
        "id": gap.id,
        "key": gap.key.model_dump() if gap.key else None,
        "kind": gap.kind,
        "since": gap.since.isoformat(),
        "days": gap.days,
        "reason": gap.reason,
    }


def _series_name(key: Key) -> str:
    return f"{key.id} on {machine_name(key.hardware)}{bracketed(conditions(key))}"


def _headline(shift: ChangePoint) -> str:
    size = f"{abs(shift.own_change):.1%} {'slower' if shift.own_change < 0 else 'faster'}"
    blame = ", and the probes put it down to the machine" if shift.cause == "machine" else ""
    if shift.kind == "creep":
        return f"{_day(shift.before)} to {_day(shift.after)}: crept {size}{blame}"
    return f"{_day(shift.after)}: {size} from this night on{blame}"


def _metric_finding(trend: Trend, name: str, shift: ChangePoint) -> Finding:
    old, new = shift.before.metrics[name], shift.after.metrics[name]
    when = _day(shift.after)
    if shift.kind == "creep":
        when = f"{_day(shift.before)} to {when}"
    way = "worse" if shift.own_change < 0 else "better"
    blame = ", and the probes put it down to the machine" if shift.cause == "machine" else ""
    headline = f"{when}: {name} got {way}, {quantity(new.unit, old.value, new.value)}{blame}"
    details = [*_what_changed(shift), *_bisection(trend, shift, "--metric", name)]
    return Finding(headline, details)


def _what_changed(shift: ChangePoint) -> Iterator[str]:
    yield _commits(shift.before, shift.after)
    changed = _changed(shift)
    if changed:
        yield f"changed: {'; '.join(changed)}"


def _details(trend: Trend, shift: ChangePoint) -> Iterator[str]:
    yield from _what_changed(shift)
    if shift.adjusted_change is None:
        yield "machine: the probes can't tell, being absent or moved by what changed"
    else:
        net = signed(shift.adjusted_change)
        yield f"speed:   {signed(shift.change)} as measured, {net} net of the machine"
    yield from _bisection(trend, shift)


def _bisection(trend: Trend, shift: ChangePoint, *flags: str) -> Iterator[str]:
    good, bad = _commit(shift.before), _commit(shift.after)
    suspect = shift.kind == "step" and shift.cause == "code" and shift.own_change < 0
    if suspect and good and bad and good != bad:
        yield f"to find it: {_bisect_command(trend, good, bad, flags)}"


def _bisect_command(trend: Trend, good: str, bad: str, flags: Sequence[str]) -> str:
    command = ["hwbench", "bisect", good, bad, "-k", trend.key.id, *flags]
    if rest := trend.nights[-1].command or options_for(trend.key):
        command += ["--", *rest]
    return shlex.join(command)


def _commit(night: NightlyResult) -> str | None:
    """As git knows it, without the `+` that marks uncommitted changes."""
    return night.commit and night.commit.removesuffix("+")


def _commits(before: NightlyResult, after: NightlyResult) -> str:
    if before.commit and before.commit == after.commit:
        return f"commits: none, both nights ran {after.commit}"
    return f"commits: {before.commit or 'unknown'}..{after.commit or 'unknown'}"


def _changed(shift: ChangePoint) -> list[str]:
    on_cpu = shift.after.key.hardware.is_cpu
    old, new = shift.before.environment, shift.after.environment
    return list(map(str, new.differences_since(old, on_cpu=on_cpu)))


def _day(night: NightlyResult) -> str:
    return f"{night.recorded_at:%Y-%m-%d}"
