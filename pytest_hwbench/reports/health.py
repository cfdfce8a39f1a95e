"""What `hwbench health` prints."""

from collections import Counter
from collections.abc import Sequence

from pytest_hwbench.records.health import CheckResult, HealthReport, Judged
from pytest_hwbench.reports.tables import table, wrapped
from pytest_hwbench.reports.wording import plural, printable, signed
from pytest_hwbench.units import quantity

_LISTED_DEVICES = 16
_SHOWN_EVIDENCE = 3


def health_headline(report: HealthReport) -> str:
    groups = {"device": report.devices, "host": report.hosts, "link": report.links}
    *first, last = (plural(len(parts), noun) for noun, parts in groups.items() if parts)
    whole = " and ".join(filter(None, [", ".join(first), last]))
    where = " (simulated)" * report.simulated
    if not (suspects := report.suspects):
        return f"healthy: nothing is suspected among {whole}{where}"
    counts = Counter(part.verdict for part in suspects)
    return f"{', '.join(f'{n} {verdict}' for verdict, n in counts.items())} among {whole}{where}"


def health_text(report: HealthReport, *, verbose: bool = False) -> str:
    """The suspects come first, and the last line is short enough for a node's drain reason."""
    lines = []
    for part in report.suspects:
        evidence = part.evidence
        if not verbose and len(evidence) > _SHOWN_EVIDENCE + 1:
            more = f"and {len(evidence) - _SHOWN_EVIDENCE} more checks (-v)"
            evidence = [*evidence[: _SHOWN_EVIDENCE - 1], more, evidence[-1]]
        model = f" ({part.model})" if part.kind == "accelerator" and part.model else ""
        evidence = [*evidence, f"id: {part.uuid}"] if part.uuid else evidence
        lines += [f"{part.verdict.upper()}: {part.label}{model}", *(f"  {x}" for x in evidence)]
    few = verbose or len(report.devices) <= _LISTED_DEVICES
    parts = [
        wrapped("\n".join(lines)),
        _table(report.devices if few else [], verbose),
        *(_checks_table(part) for part in report.hosts if verbose),
        _table(report.links if verbose else [], verbose),
        wrapped("\n".join(f"note: {note}" for note in report.notes)),
        wrapped(f"hwbench health: {health_headline(report)}"),
    ]
    return printable("\n\n".join(filter(None, parts)))


def brief(check: CheckResult) -> str:
    share = f" ({check.share_of_peak:.0%})" if check.share_of_peak else ""
    return quantity(check.unit, check.value) + share


def _table(parts: Sequence[Judged], whole: bool) -> str:
    several = len({part.host for part in parts}) > 1
    rows = [
        {
            "part": part.label if several else part.name,
            "verdict": part.verdict,
            **{name.removeprefix("matrix_"): brief(check) for name, check in part.checks.items()},
        }
        for part in parts
    ]
    names = list(dict.fromkeys(name for row in rows for name in row))
    return table(rows, left=names[:2], optional=names[2:], whole=whole)


def _checks_table(part: Judged) -> str:
    rows = [
        {
            part.label: name,
            "median": brief(check),
            "against peers": signed(check.against_peers.estimate) if check.against_peers else None,
            "against its past": signed(check.against_past.estimate) if check.against_past else None,
        }
        for name, check in part.checks.items()
    ]
    return table(rows, left=[part.label])
