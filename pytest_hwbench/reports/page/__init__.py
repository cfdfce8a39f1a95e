"""The HTML report: one file that needs no network."""

import base64
import hashlib
import re
from collections.abc import Iterable, Sequence
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from pytest_hwbench.records.judgement import Change
from pytest_hwbench.records.measurement import Hardware, Key, Settings
from pytest_hwbench.records.results import CaseResult, Results
from pytest_hwbench.reports import overview, wording
from pytest_hwbench.reports.evidence import cautions, observations
from pytest_hwbench.reports.explanation import causes
from pytest_hwbench.reports.history import findings, gap_state, gap_story, history_headline, state
from pytest_hwbench.reports.page import charts
from pytest_hwbench.reports.scaling import scaling_series
from pytest_hwbench.reports.side_by_side import hardware_comparisons
from pytest_hwbench.verdict.gaps import Gap
from pytest_hwbench.verdict.runs import merged
from pytest_hwbench.verdict.trends import History

Tag = tuple[str, int, str]
"""What the filters see of a case: its id, ZeRO stage and machine."""


def page(results: Sequence[Results], history: History | None = None) -> str:
    run = merged(results) if results else None
    cases = overview.worst_first(run.cases) if run else []
    trends = history.trends if history else []
    case_tags = {id(case): _case_tag(case, each) for each in results for case in each.cases}
    keys = [key for case in cases if (key := overview.key_of(case))]
    tags = [*case_tags.values(), *(_tag(each.key, each.nights[-1].settings) for each in trends)]
    gaps = [(gap, _gap_tag(gap)) for gap in history.gaps if gap.fails] if history else []
    plotly, script = get_plotlyjs(), _asset("page.js")
    return (
        _environment()
        .get_template("page.html")
        .render(
            run=run,
            cases=cases,
            history=history,
            trends=trends,
            gaps=gaps,
            scaling=scaling_series(cases),
            hardware_comparisons=hardware_comparisons(cases),
            span=_span(cases),
            case_tag=lambda case: case_tags[id(case)],
            stages=sorted({stage for _, stage, _ in tags}),
            machines=sorted({machine for _, _, machine in tags if machine}),
            conditions_seen=sorted(
                {wording.conditions(key) for key in [*keys, *(each.key for each in trends)]} - {""}
            ),
            style=Markup(_asset("page.css")),
            plotly=Markup(plotly),
            script=Markup(script),
            script_hashes=f"{_hash(plotly)} {_hash(script)}",
        )
    )


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(
        overview=overview,
        wording=wording,
        charts=charts,
        causes=causes,
        cautions=cautions,
        observations=observations,
        findings=findings,
        history_headline=history_headline,
        state=state,
        gap_state=gap_state,
        gap_story=gap_story,
        tag=_tag,
        bar=_bar,
    )
    return environment


def _asset(name: str) -> str:
    return files(__name__).joinpath("assets", name).read_text(encoding="utf-8")


def _hash(script: str) -> str:
    """For the content security policy, under which no other script can run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _tag(key: Key, settings: Settings | None = None) -> Tag:
    stage = settings.layout.zero if settings else _stage_in(key.id)
    return key.id, stage, _machine(key.hardware)


def _gap_tag(gap: Gap) -> Tag:
    return _tag(gap.key) if gap.key else (gap.id, _stage_in(gap.id), "")


def _case_tag(case: CaseResult, run: Results) -> Tag:
    if side := case.simulation.candidate if case.simulation else case.measurement:
        return _tag(side.key, side.settings)
    # A case that crashed recorded no machine, but its neighbours did.
    others = {other.measurement.key.hardware for other in run.cases if other.measurement}
    return case.id, _stage_in(case.id), _machine(others.pop()) if len(others) == 1 else ""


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
