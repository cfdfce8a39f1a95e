"""Find change points and slow creep in nightly results."""

import argparse
import sys
from pathlib import Path

from pytest_hwbench import values
from pytest_hwbench.cli.arguments import checked
from pytest_hwbench.cli.outputs import check_outputs, finishing, is_among
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.history.archive import read_archive
from pytest_hwbench.history.report import history_json, history_page, history_report
from pytest_hwbench.history.trends import MIN_NIGHTS, history
from pytest_hwbench.records.files import write_text

_STDOUT = Path("-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="--hw-json files, at any depth")
    parser.add_argument(
        "--last",
        type=checked(values.count),
        metavar="NIGHTS",
        help="look at only this many of each case's latest results",
    )
    parser.add_argument(
        "--threshold",
        "--hw-threshold",
        type=checked(values.fraction),
        metavar="PERCENT",
        help="default: each case's own, on its latest night",
    )
    parser.add_argument("--html", "--hw-html", type=Path, metavar="PATH", help="write a page")
    parser.add_argument(
        "--json",
        type=Path,
        nargs="?",
        const=_STDOUT,
        metavar="PATH",
        help="write the findings; with no path, print them in place of the report",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="exit with 1 if a case's code is still slower, or worse in a metric, by the "
        "threshold, or a case is failing or has gone unmeasured for over 7 days; or with 4 if a "
        "file is damaged",
    )
    parser.add_argument(
        "--retired",
        action="append",
        default=[],
        metavar="NAME",
        help="a case, a test file or a CPU that is no longer run, on purpose; can repeat",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.last and arguments.last < MIN_NIGHTS:
        raise HwbenchError(f"--last is {arguments.last}, and a trend needs {MIN_NIGHTS} nights")
    archive = read_archive(arguments.folder)
    given = {"html": arguments.html, "history": arguments.json != _STDOUT and arguments.json}
    outputs = {kind: path for kind, path in given.items() if path}
    for path in outputs.values():
        if is_among(path, (each.path for each in archive.runs)):
            raise HwbenchError(f"{path} is one of the results, and would be overwritten")
    check_outputs(outputs)
    for fault in archive.damaged:
        print(f"hwbench: left out of the history: {fault}", file=sys.stderr)

    found = history(
        archive, last=arguments.last, threshold=arguments.threshold, retired=arguments.retired
    )
    with finishing():
        if "history" in outputs:
            write_text(arguments.json, history_json(found))
        if arguments.html:
            write_text(arguments.html, history_page([], found))
    print(history_json(found).rstrip() if arguments.json == _STDOUT else history_report(found))
    if not arguments.check:
        return 0
    if not found.trends:
        raise HwbenchError(f"no case in {arguments.folder} was measured, so nothing was checked")
    if found.fails:
        return 1
    return 4 if archive.damaged else 0
