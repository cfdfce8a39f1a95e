"""The tables and remarks at the end of a run."""

from collections.abc import Callable, Sequence

from pytest_hwbench.records.results import CaseResult, Results
from pytest_hwbench.reports import machines
from pytest_hwbench.reports.evidence import cautions_of, observations_of
from pytest_hwbench.reports.explanation import deserves_explaining
from pytest_hwbench.reports.one_run import one_run_report
from pytest_hwbench.reports.overview import (
    EDIT_KINDS,
    accept_command,
    change_cell,
    explanation,
    key_of,
    metric_rows,
    mixed_commits,
    tally,
    verdict_label,
)
from pytest_hwbench.reports.predictions import cost_rows
from pytest_hwbench.reports.scaling import scaling_series
from pytest_hwbench.reports.tables import Row, short_ids, table, wrapped
from pytest_hwbench.reports.wording import (
    conditions,
    data_label,
    dollars,
    duration,
    mebibytes,
    number,
    plural,
    printable,
    scale_label,
    signed_change,
)
from pytest_hwbench.units import quantity

_TEXT_COLUMNS = ("case", "scale", "data", "metric", "verdict", "bound by")
_OPTIONAL_COLUMNS = (
    *(
        "scale",
        "data",
        "samples/s",
        "net of machine",
        "peak MiB",
        "predicted step",
        "bound by",
        "tokens/s",
        "MFU",
    ),
    *("epoch", "cost/epoch", "input", "first step", "launches"),
)
"""The first are the last to be left out of a narrow terminal."""


def results_report(
    results: Results,
    record_command: Callable[[CaseResult], str] = accept_command,
    *,
    verbose: bool = False,
) -> str:
    """All that saved results have to say."""
    cases = results.cases
    explained = [
        case
        for case in cases
        if deserves_explaining(case) or (verbose and machines.is_about_the_machine(case))
    ]
    parts = [
        mixed_commits(cases),
        *(explanation(case, record_command(case), verbose=verbose) for case in explained),
        *map(str, machines.reports(cases)),
        "\n".join(remarks([case for case in cases if not deserves_explaining(case)])),
        "\n".join([*edit_lines(results), *(f"hwbench: ERROR: {x}" for x in results.errors)]),
    ]
    return printable(
        "\n\n".join(filter(None, [tables(cases, verbose=verbose), *map(wrapped, parts)]))
    )


def tables(cases: Sequence[CaseResult], *, verbose: bool = False) -> str:
    """With `verbose`, the columns that don't fit follow in further tables."""
    ran = [case for case in cases if case.outcome != "not-run"]
    parts = [results_table(ran, verbose=verbose), _metric_tables(ran), scaling_table(ran)]
    parts += [_cost_table(case) for case in ran if case.priced_cards]
    return "\n\n".join(filter(None, [*parts, wrapped(tally(cases))]))


def results_table(cases: Sequence[CaseResult], *, verbose: bool = False) -> str:
    ids = short_ids([case.id for case in cases])
    rows = [{"case": ids[case.id], **_row(case)} for case in cases]
    shared = {conditions(key) for case in cases if (key := key_of(case))}
    if len(shared) == 1:  # It is said once, under the table.
        rows = [row | {"scale": None, "data": None} for row in rows]
    text = table(rows, left=_TEXT_COLUMNS, optional=_OPTIONAL_COLUMNS, whole=verbose)
    caption = shared.pop() if len(shared) == 1 else ""
    return f"{text}\n{printable(f'({caption})')}" if caption else text


def scaling_table(cases: Sequence[CaseResult]) -> str:
    found = scaling_series(cases)
    names = short_ids([series.name for series in found])
    rows = [
        {
            "case": names[series.name],
            "scale": scale_label(series.key),
            "data": data_label(series.key),
            "world size": str(point.world_size),
            "samples/s": number(point.samples_per_second),
            "speed-up": f"{point.speedup:.2f}",
            "efficiency": f"{point.efficiency:.0%}",
        }
        for series in found
        for point in series.points
    ]
    return table(rows, left=_TEXT_COLUMNS, optional=("samples/s", "scale", "data"))


def remarks(cases: Sequence[CaseResult]) -> list[str]:
    """What there is to say of cases that get no explanation of their own."""
    lines = [
        f"{case.id}: {text}"
        for case in cases
        for text in [*(f"{k}: {v}" for k, v in observations_of(case)), *cautions_of(case)]
    ]
    lines += filter(None, map(one_run_report, cases))
    if count := sum(case.simulated for case in cases):
        lines.append(f"{plural(count, 'case')} ran on a simulated GPU, which gives no speed")
    if skipped := [case for case in cases if case.outcome == "not-run"]:
        lines.append(f"not run: {plural(len(skipped), 'case')}")
        lines += [f"  {case.id}: {case.error}" for case in skipped]
    return lines


def edit_lines(results: Results) -> list[str]:
    if not results.edits:
        return []
    state = "approved" if results.edits_approved else "they need a maintainer's approval"
    return [
        f"hwbench: {plural(len(results.edits), 'edit')} to the gate itself ({state}):",
        *(f"  {EDIT_KINDS[x.kind].lower()}: {x.subject}: {x.detail}" for x in results.edits),
    ]


def _cost_table(case: CaseResult) -> str:
    rows = table(cost_rows(case), left=("card", "wider, since"), optional=["wider, since"])
    return f"{printable(case.id)}, as predicted\n{rows}"


def _metric_tables(cases: Sequence[CaseResult]) -> str:
    """One for each case, under its id."""
    return "\n\n".join(
        printable(case.id)
        + "\n"
        + table([row | {"case": None} for row in rows], left=_TEXT_COLUMNS, optional=["before"])
        for case in cases
        if (rows := metric_rows([case]))
    )


def _row(case: CaseResult) -> Row:
    key, peak = key_of(case), case.peak_memory_bytes
    judged = case.verdict or case.outcome == "failed" or case.error or case.simulated or case.count
    estimates = case.count.estimates if case.count else []
    measurement = case.measurement
    launches = [*measurement.launches, *measurement.shared_launches] if measurement else []
    wait, first = measurement and measurement.input_share, case.seconds_to_first_step
    return {
        "scale": scale_label(key) if key else None,
        "data": data_label(key) if key else None,
        "samples/s": number(case.samples_per_second) if case.samples_per_second else None,
        "tokens/s": number(case.tokens_per_second) if case.tokens_per_second else None,
        "MFU": f"{case.mfu:.1%}" if case.mfu else None,
        "epoch": duration(case.seconds_per_epoch) if case.seconds_per_epoch else None,
        "cost/epoch": dollars(case.cost_per_epoch) if case.cost_per_epoch else None,
        "input": None if wait is None else f"{wait:.0%}",
        "peak MiB": None if peak is None else mebibytes(peak),
        "predicted step": quantity("s", case.prediction.step_seconds) if case.prediction else None,
        "bound by": f"{estimates[0].bound} (estimate)" if estimates else None,
        "first step": f"{first:.2f} s" if first else None,
        "launches": str(len(launches)) if launches else None,
        "change": change_cell(case) if case.change else None,
        "net of machine": signed_change(case.adjusted_change) if case.adjusted_change else None,
        "verdict": verdict_label(case) if judged else None,
    }
