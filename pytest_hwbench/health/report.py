"""What `hwbench health` prints, and its page of heat maps."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_hwbench.health.records import CheckResult, HealthReport, Judged
from pytest_hwbench.reports.tables import table, wrapped
from pytest_hwbench.reports.wording import plural, printable, signed
from pytest_hwbench.units import quantity

_LISTED_DEVICES = 16
_SHOWN_EVIDENCE = 3
_HOTTEST_SLOWDOWN = 0.3
_LARGEST_MATRIX = 16


def health_headline(report: HealthReport) -> str:
    groups = {"device": report.devices, "host": report.hosts, "link": report.links}
    *first, last = (plural(len(parts), noun) for noun, parts in groups.items() if parts)
    whole = " and ".join(filter(None, [", ".join(first), last]))
    if report.simulated:
        whole += " (simulated)"
    if not report.suspects:
        return f"healthy: nothing is suspected among {whole}"
    counts = Counter(part.verdict for part in report.suspects)
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    return f"{verdicts} among {whole}"


def health_text(report: HealthReport, *, verbose: bool = False) -> str:
    """The suspects come first, and the last line is short enough for a node's drain reason."""
    suspects = [_suspect(part, verbose) for part in report.suspects]
    sections = [wrapped("\n".join(suspects))]
    if verbose or len(report.devices) <= _LISTED_DEVICES:
        sections.append(_table(report.devices, verbose))
    if verbose:
        sections += [_checks_table(host) for host in report.hosts]
        sections.append(_table(report.links, verbose))
    sections.append(wrapped("\n".join(f"note: {note}" for note in report.notes)))
    sections.append(wrapped(f"hwbench health: {health_headline(report)}"))
    return printable("\n\n".join(filter(None, sections)))


def _suspect(part: Judged, verbose: bool) -> str:
    title = f"{part.verdict.upper()}: {part.label}"
    if part.kind == "accelerator" and part.model:
        title += f" ({part.model})"
    evidence = list(part.evidence)
    if not verbose and len(evidence) > _SHOWN_EVIDENCE + 1:
        # The last line stays, since it has the telemetry.
        more = f"and {len(evidence) - _SHOWN_EVIDENCE} more checks (-v)"
        evidence[_SHOWN_EVIDENCE - 1 : -1] = [more]
    evidence += [f"next: {step}" for step in part.next_steps]
    if part.uuid:
        evidence.append(f"id: {part.uuid}")
    return "\n  ".join([title, *evidence])


def _brief(check: CheckResult) -> str:
    """A speed above the catalogue's peak says only that the peak does not apply to it."""
    share = check.share_of_peak
    of_peak = f" ({share:.0%} of peak)" if share and share <= 1 else ""
    return quantity(check.unit, check.value) + of_peak


def _table(parts: Sequence[Judged], whole: bool) -> str:
    several_hosts = len({part.host for part in parts}) > 1
    rows = []
    for part in parts:
        row = {"part": part.label if several_hosts else part.name, "verdict": part.verdict}
        for name, check in part.checks.items():
            row[name.removeprefix("matrix_")] = _brief(check)
        rows.append(row)
    names = list(dict.fromkeys(name for row in rows for name in row))
    return table(rows, left=names[:2], optional=names[2:], whole=whole)


def _checks_table(part: Judged) -> str:
    rows = [
        {
            part.label: name,
            "median": _brief(check),
            "against peers": signed(check.against_peers.estimate) if check.against_peers else None,
            "against its past": signed(check.against_past.estimate) if check.against_past else None,
        }
        for name, check in part.checks.items()
    ]
    return table(rows, left=[part.label])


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
    from pytest_hwbench.reports.page.templates import render  # Only a page needs its libraries.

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
    return Cell(_brief(check), note, max(heat, 30 * check.slow), check.slow)


def _verdict(part: Judged, note: str = "") -> Cell:
    bad = part.verdict != "healthy"
    return Cell(part.verdict, note, 60 * bad, bad)


def _by_check(title: str, parts: Sequence[Judged]) -> HeatMap:
    names = list(dict.fromkeys(name for part in parts for name in part.checks))
    rows = {}
    for part in sorted(parts, key=lambda part: part.verdict == "healthy"):
        cells = {name: _cell(check) for name, check in part.checks.items()}
        rows[part.label] = [_verdict(part), *map(cells.get, names)]
    return HeatMap(title, ["verdict", *(name.replace("_", " ") for name in names)], rows)


def _by_partner(host: str, links: Sequence[Judged]) -> HeatMap:
    """A matrix or, for many ends, each one's tested partners side by side."""
    tested: defaultdict[str, dict[str, Judged]] = defaultdict(dict)
    for link in links:
        one, other = link.ends
        # Two hosts have a link for each of their devices, and the map shows the worst.
        if other not in tested[one] or link.verdict != "healthy":
            tested[one][other] = tested[other][one] = link
    ends = sorted(tested, key=lambda name: (len(name), name))

    def cell(link: Judged | None, prefix: str = "") -> Cell | None:
        if link is None:
            return None
        checks = list(link.checks.values())
        return _cell(checks[0], prefix) if checks else _verdict(link, prefix)

    title = f"Links inside {host}" if host else "Links between hosts"
    rows = {}
    if len(ends) <= _LARGEST_MATRIX:
        for end in ends:
            rows[end] = [cell(tested[end].get(partner)) for partner in ends]
        return HeatMap(title, ends, rows)
    for end in ends:
        rows[end] = [cell(link, f"{partner} ") for partner, link in tested[end].items()]
    return HeatMap(title, [], rows)
