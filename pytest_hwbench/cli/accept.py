"""Make baselines of a run's results, to accept an intended change without the hardware."""

import argparse
from pathlib import Path

from pytest_hwbench.cli.outputs import finishing
from pytest_hwbench.errors import HwbenchError, unknown
from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.files import read_record, unknown_fields
from pytest_hwbench.records.metrics import counted, observed
from pytest_hwbench.records.results import CaseResult, Results, is_named
from pytest_hwbench.reports.overview import machine_name
from pytest_hwbench.reports.wording import bracketed, conditions, number
from pytest_hwbench.units import quantity
from pytest_hwbench.verdict.sampling import unfit_for_baseline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, metavar="RESULTS.json", help="from --hw-json")
    parser.add_argument(
        "-k",
        dest="names",
        action="append",
        metavar="CASE",
        help="a case's id, or a part of 'ID on MACHINE'; can repeat (default: every case)",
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
            {id(c): c for name in arguments.names for c in _named(results.cases, name)}.values()
        )
    if not cases:
        raise HwbenchError(f"{arguments.results} holds no cases")
    if refused := [f"{_label(case)}: {fault}" for case in cases if (fault := _fault(case))]:
        raise HwbenchError(
            "\n  ".join(
                ["nothing was written. Use -k to leave out what can't be accepted:", *refused]
            )
        )
    store = BaselineStore(arguments.baseline_dir or _default_folder(results))
    for each in filter(None, (case.observation for case in cases)):
        store.check_can_save(each.key)
    with finishing():
        lines = []
        try:
            for case in cases:
                change = _change(store, case)
                lines.append(
                    f"{case.id}: {change}  wrote {store.save_case(case, arguments.reason)}\n"
                )
        finally:  # Only now, since a closed pipe would stop the writing.
            print("".join(lines), end="", flush=True)
    return 0


def _change(store: BaselineStore, case: CaseResult) -> str:
    """From the stored baseline to a case's result, in lines."""
    if count := case.count:
        key, stored = count.key, store.load_count(count.key)
        headline = "counts" if stored else "no baseline -> counts"
        before, now = counted(stored) if stored else {}, counted(count)
    else:
        assert case.measurement
        new, key, old = case.measurement, case.measurement.key, store.load(case.measurement.key)
        rate = number(old.samples_per_second) if old else "no baseline"
        headline = f"{rate} -> {number(new.samples_per_second)} samples/s"
        before, now = observed(old) if old else {}, observed(new)
    others = [
        f"  {name}: {quantity(each.metric.unit, before[name].value, each.value)}\n"
        for name, each in now.items()
        if name in before and each.metric.kind != "rate" and before[name].value != each.value
    ]
    place = f"{bracketed(conditions(key))} on {machine_name(key.hardware)}"
    return "".join([f"{headline}{place}\n", *others])


def _default_folder(results: Results) -> Path:
    unmerged = unknown_fields(results).get("unmerged")
    if isinstance(unmerged, dict) and "baseline_dir" in unmerged:
        raise HwbenchError("the merged runs had different baseline folders: give --baseline-dir")
    folder = Path(results.baseline_dir or "baselines")
    comparisons = [case.comparison for case in results.cases if case.comparison]
    had_baselines = any(
        x.method == "stored" and (x.reference or x.reference_count) for x in comparisons
    )
    if folder.is_absolute() or ".." in folder.parts or (had_baselines and not folder.is_dir()):
        raise HwbenchError(
            f"the run's baselines are not in ./{folder}: "
            "run this in the project's root, or give --baseline-dir"
        )
    return folder


def _named(cases: list[CaseResult], name: str) -> list[CaseResult]:
    found = [case for case in cases if is_named(case.id, name)]
    found = found or [case for case in cases if name in case.id]
    found = found or [case for case in cases if name in _label(case)]
    if not found:
        raise unknown("case", name, [case.id for case in cases[:20]])
    # One machine's want of time or memory doesn't stand in the way of another's result.
    ran = {case.id for case in found if case.outcome != "not-run"}
    return [case for case in found if case.outcome != "not-run" or case.id not in ran]


def _label(case: CaseResult) -> str:
    if (side := case.measurement or case.count) is None:
        return case.id
    return f"{case.id} on {machine_name(side.key.hardware)}"


def _was_gated(case: CaseResult) -> bool:
    return case.outcome != "not-run" and not (case.measurement and case.measurement.oversubscribed)


def _fault(case: CaseResult) -> str | None:
    if case.count and not case.error:
        return None
    if case.simulated and not case.error:
        return "it ran on a simulated GPU, so it has no speed"
    if case.error or case.measurement is None:
        fate = "it was not run" if case.outcome == "not-run" else "it failed"
        return f"{fate}: " + (case.error or "nothing was measured").partition("\n")[0]
    return unfit_for_baseline(case.measurement)
