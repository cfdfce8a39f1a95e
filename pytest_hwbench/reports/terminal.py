"""The table at the end of a run."""

from collections.abc import Sequence

from tabulate import tabulate

from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.reports.wording import number, signed_change

_TEXT_COLUMNS = ("case", "scale", "data", "verdict")


def results_table(cases: Sequence[CaseResult]) -> str:
    rows = [_row(case) for case in cases]
    columns = [name for name in max(rows, key=len) if any(row.get(name) for row in rows)]
    return tabulate(
        [[row.get(name) or "-" for name in columns] for row in rows],
        headers=columns,
        colalign=["left" if name in _TEXT_COLUMNS else "right" for name in columns],
        disable_numparse=True,
    )


def _row(case: CaseResult) -> dict[str, str | None]:
    measurement = case.measurement
    verdict: str | None = case.verdict or ("error" if case.error else None)
    if case.outcome == "warned" and case.policy.waived:
        verdict = f"{verdict} (waived)"
    if measurement is None:
        return {"case": case.id, "verdict": verdict}
    tokens, mfu = measurement.tokens_per_second, measurement.mfu
    return {
        "case": case.id,
        "scale": measurement.key.scale,
        "data": measurement.key.data,
        "samples/s": number(measurement.samples_per_second),
        "tokens/s": number(tokens) if tokens else None,
        "MFU": f"{mfu:.1%}" if mfu else None,
        "peak MiB": f"{measurement.peak_memory_bytes / 2**20:,.0f}",
        "first step": f"{measurement.seconds_to_first_step:.2f} s",
        "launches": str(len(measurement.launches)),
        "change": signed_change(case.change) if case.change else None,
        "net of machine": signed_change(case.adjusted_change) if case.adjusted_change else None,
        "verdict": verdict,
    }
