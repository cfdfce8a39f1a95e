"""The page of `hwbench health`: the suspects, and heat maps of devices, hosts and links."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_hwbench.records.health import CheckResult, HealthReport, Judged
from pytest_hwbench.reports.health import brief, health_headline
from pytest_hwbench.reports.page.templates import render
from pytest_hwbench.reports.wording import signed

_HOTTEST_SLOWDOWN = 0.3
_LARGEST_MATRIX = 16


@dataclass(frozen=True)
class Cell:
    """One square of a heat map."""

    text: str
    note: str = ""
    heat: int = 0
    """The percentage of red."""
    suspect: bool = False


@dataclass(frozen=True)
class HeatMap:
    """Rows of cells. A missing cell was not tested."""

    title: str
    columns: list[str]
    rows: dict[str, list[Cell | None]]


def health_page(report: HealthReport) -> str:
    by_host = defaultdict(list)
    for link in report.links:
        by_host[link.host].append(link)
    maps = [
        _by_check("Devices", report.devices),
        *(_by_partner(host, links) for host, links in sorted(by_host.items())),
        _by_check("Hosts", report.hosts),
    ]
    return render("health.html", {}, report=report, headline=health_headline(report), maps=maps)


def _cell(check: CheckResult, prefix: str = "") -> Cell:
    change = check.against_peers or check.against_past
    slowdown = -change.estimate if change else 0
    heat = round(60 * min(max(slowdown, 0) / _HOTTEST_SLOWDOWN, 1))
    note = f"{prefix}{signed(change.estimate) if change else ''}"
    return Cell(brief(check), note, max(heat, 30 * check.slow), check.slow)


def _verdict(part: Judged, note: str = "") -> Cell:
    bad = part.verdict != "healthy"
    return Cell(part.verdict, note, 60 * bad, bad)


def _by_check(title: str, parts: Sequence[Judged]) -> HeatMap:
    names = list(dict.fromkeys(name for part in parts for name in part.checks))
    rows = {
        part.label: [
            _verdict(part),
            *(_cell(part.checks[x]) if x in part.checks else None for x in names),
        ]
        for part in sorted(parts, key=lambda part: part.verdict == "healthy")
    }
    return HeatMap(title, ["verdict", *(name.replace("_", " ") for name in names)], rows)


def _by_partner(host: str, links: Sequence[Judged]) -> HeatMap:
    """A matrix or, for many ends, each one's tested partners side by side."""
    tested: defaultdict[str, dict[str, Judged]] = defaultdict(dict)
    for link in links:
        one, other = link.ends
        tested[one][other] = tested[other][one] = link
    ends = sorted(tested, key=lambda name: (len(name), name))

    def cell(link: Judged | None, prefix: str = "") -> Cell | None:
        if link is None:
            return None
        checks = list(link.checks.values())
        return _cell(checks[0], prefix) if checks else _verdict(link, prefix)

    title = f"Links inside {host}" if host else "Links between hosts"
    if len(ends) <= _LARGEST_MATRIX:
        return HeatMap(title, ends, {a: [cell(tested[a].get(b)) for b in ends] for a in ends})
    return HeatMap(title, [], {a: [cell(x, f"{b} ") for b, x in tested[a].items()] for a in ends})
