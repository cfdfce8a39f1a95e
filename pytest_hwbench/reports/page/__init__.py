"""The HTML report: one file that needs no network."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlencode

from plotly.offline import get_plotlyjs

from pytest_hwbench.records.judgement import Change
from pytest_hwbench.records.measurement import Hardware, Key, Settings
from pytest_hwbench.records.results import CaseResult, Results
from pytest_hwbench.reports import (
    commands,
    evidence,
    explanation,
    machines,
    one_run,
    overview,
    predictions,
    wording,
)
from pytest_hwbench.reports.page import charts
from pytest_hwbench.reports.page.templates import asset, render
from pytest_hwbench.reports.scaling import scaling_series
from pytest_hwbench.reports.side_by_side import hardware_comparisons
from pytest_hwbench.verdict.runs import merged


class Tag(NamedTuple):
    """What the filters see of a case."""

    id: str
    zero: int
    machine: str

    @property
    def link(self) -> str:
        fields = {"case": self.id, "machine": self.machine}
        return "#" + urlencode({k: v for k, v in fields.items() if v}, errors="backslashreplace")


def page(results: Sequence[Results], history: Any = None, history_wording: Any = None) -> str:
    """`history.report.history_page` gives the last two: a `History`, and its words."""
    run = merged(results) if results else None
    cases = overview.worst_first(run.cases) if run else []
    trends = history.trends if history else []
    case_tags = {id(case): _case_tag(case, each) for each in results for case in each.cases}
    keys = [key for case in cases if (key := overview.key_of(case))]
    gaps = [(gap, _gap_tag(gap)) for gap in history.gaps if gap.fails] if history else []
    # What each case came to, for the filter. One that is failing in its history counts as failed.
    standings = {_tag(each.key, each.nights[-1].settings): "passed" for each in trends}
    standings |= {case_tags[id(case)]: case.outcome for case in cases}
    standings |= {_tag(x.key, x.nights[-1].settings): "failed" for x in trends if x.is_worse}
    standings |= {tag: "failed" for _, tag in gaps}
    return render(
        "page.html",
        {"plotly": get_plotlyjs(), "page": asset("page.js")},
        run=run,
        cases=cases,
        history=history,
        trends=trends,
        gaps=gaps,
        scaling=scaling_series(cases),
        hardware_comparisons=hardware_comparisons(cases),
        span=_span(cases),
        case_tag=lambda case: case_tags[id(case)],
        with_standing=lambda tags: [[*tag, standings.get(tag, "failed")] for tag in tags],
        stages=sorted({tag.zero for tag in standings}),
        machines=sorted({tag.machine for tag in standings if tag.machine}),
        conditions_seen=sorted(
            {wording.conditions(key) for key in [*keys, *(each.key for each in trends)]} - {""}
        ),
        slow_machines=machines.reports(cases),
        is_about_the_machine=machines.is_about_the_machine,
        one_run=one_run,
        predictions=predictions,
        overview=overview,
        charts=charts,
        commands=commands,
        evidence=evidence,
        explanation=explanation,
        nights=history_wording,
        tag=_tag,
        id_tag=lambda case_id: Tag(case_id, _stage_in(case_id), ""),
        bar=_bar,
    )


def _tag(key: Key, settings: Settings | None = None) -> Tag:
    stage = settings.layout.zero if settings else _stage_in(key.id)
    return Tag(key.id, stage, _machine(key.hardware))


def _gap_tag(gap: Any) -> Tag:
    return _tag(gap.key) if gap.key else Tag(gap.id, _stage_in(gap.id), "")


def _case_tag(case: CaseResult, run: Results) -> Tag:
    if side := case.observation:
        return _tag(side.key, side.settings)
    # A case that crashed recorded no machine, but its neighbours did.
    others = {other.observation.key.hardware for other in run.cases if other.observation}
    return Tag(case.id, _stage_in(case.id), _machine(others.pop()) if len(others) == 1 else "")


def _machine(hardware: Hardware) -> str:
    return wording.printable(overview.machine_name(hardware))


def _stage_in(case_id: str) -> int:
    found = re.search(r"-zero([123])[]-]", case_id)
    return int(found[1]) if found else 0


def _span(cases: Iterable[CaseResult]) -> float:
    """Half the width of the axis that all the intervals share."""
    reach = [max(abs(case.change.estimate), case.policy.threshold) for case in cases if case.change]
    return min(1.0, round(1.25 * max(reach, default=0.05) + 0.025, 2))


def _bar(change: Change, span: float) -> list[float]:
    """An interval's low end, estimate and high end, as percentages of the axis."""
    values = change.low, change.estimate, change.high
    return [round(50 + 50 * max(-1, min(1, value / span)), 1) for value in values]
