"""Make baselines of a run's results, to accept an intended change without the hardware."""

import argparse
from pathlib import Path

from pytest_hwbench.errors import HwbenchError, unknown
from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.files import read_record
from pytest_hwbench.records.results import CaseResult, Results, is_named
from pytest_hwbench.reports.wording import conditions, number
from pytest_hwbench.verdict.sampling import unfit_for_baseline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, metavar="RESULTS.json", help="from --hw-json")
    parser.add_argument(
        "-k",
        dest="names",
        action="append",
        metavar="CASE",
        help="a case's id, or a part of it; can repeat (default: every case)",
    )
    parser.add_argument("--reason", required=True, metavar="TEXT", help="kept in each baseline")
    parser.add_argument(
        "--baseline-dir",
        type=Path,
        metavar="DIR",
        help="default: the run's, from the current folder",
    )


def run(arguments: argparse.Namespace) -> int:
    if not arguments.reason.strip():
        raise HwbenchError("--reason is empty: say why the change is intended")
    results = read_record(arguments.results, Results)
    cases = [case for case in results.cases if _was_gated(case)]
    if arguments.names:
        cases = list(
            {c.id: c for name in arguments.names for c in _named(results.cases, name)}.values()
        )
    if not cases:
        raise HwbenchError(f"{arguments.results} holds no cases")
    if refused := [f"{case.id}: {fault}" for case in cases if (fault := _fault(case))]:
        raise HwbenchError(
            "\n  ".join(
                ["nothing was written. Use -k to leave out what can't be accepted:", *refused]
            )
        )
    store = BaselineStore(arguments.baseline_dir or _default_folder(results))
    measurements = [case.measurement for case in cases if case.measurement]
    previous = [store.load(measurement.key) for measurement in measurements]
    for old, new in zip(previous, measurements, strict=True):
        path = store.save(new, arguments.reason)
        before = number(old.samples_per_second) if old else "no baseline"
        print(
            f"{new.key.id}: {before} -> {number(new.samples_per_second)} samples/s "
            f"({conditions(new.key)})\n  wrote {path}"
        )
    return 0


def _default_folder(results: Results) -> Path:
    folder = Path(results.baseline_dir or "baselines")
    comparisons = [case.comparison for case in results.cases if case.comparison]
    had_baselines = any(each.method == "stored" and each.reference for each in comparisons)
    if folder.is_absolute() or ".." in folder.parts or (had_baselines and not folder.is_dir()):
        raise HwbenchError(
            f"the run's baselines are not in ./{folder}: "
            "run this in the project's root, or give --baseline-dir"
        )
    return folder


def _named(cases: list[CaseResult], name: str) -> list[CaseResult]:
    found = [case for case in cases if is_named(case.id, name)]
    found = found or [case for case in cases if name in case.id]
    if not found:
        raise unknown("case", name, [case.id for case in cases[:20]])
    return found


def _was_gated(case: CaseResult) -> bool:
    return case.outcome != "not-run" and not (case.measurement and case.measurement.oversubscribed)


def _fault(case: CaseResult) -> str | None:
    if case.error or case.measurement is None:
        fate = "it was not run" if case.outcome == "not-run" else "it failed"
        return f"{fate}: " + (case.error or "nothing was measured").partition("\n")[0]
    return unfit_for_baseline(case.measurement)
