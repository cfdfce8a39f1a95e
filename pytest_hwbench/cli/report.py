"""Report saved results: in the terminal, as Markdown or a page, or for other tools."""

import argparse
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from pytest_hwbench.cli.outputs import check_outputs, finishing, is_among
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.history.archive import Archive, newest_results, read_archive, read_run
from pytest_hwbench.history.outline import Run
from pytest_hwbench.history.report import history_page, history_report
from pytest_hwbench.history.trends import history
from pytest_hwbench.records.files import write_text
from pytest_hwbench.reports import exports
from pytest_hwbench.reports.markdown import markdown
from pytest_hwbench.reports.terminal import results_report
from pytest_hwbench.reports.wording import plural
from pytest_hwbench.verdict.runs import merged

_OUTPUTS = {
    "markdown": "for a pull-request comment or a job summary",
    "html": "one page that works offline",
    "csv": "one row per case",
    "bencher": "Bencher Metric Format",
    "github-benchmark": "for github-action-benchmark's customBiggerIsBetter",
    "github-benchmark-smaller": "the metrics for its customSmallerIsBetter",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results",
        type=Path,
        nargs="+",
        metavar="RESULTS.json",
        help="from --hw-json; of several, each case's newest result on each machine is reported",
    )
    for name, purpose in _OUTPUTS.items():
        parser.add_argument(f"--{name}", f"--hw-{name}", type=Path, metavar="PATH", help=purpose)
    parser.add_argument(
        "--bmf-version",
        type=int,
        choices=(0, 1),
        help="the Bencher project's version of the format (default: 0; new projects have 1)",
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="print every detail")
    parser.add_argument(
        "--history",
        type=Path,
        metavar="DIR",
        help="nightly results, whose trends join the page and the terminal's report",
    )


def run(arguments: argparse.Namespace) -> int:
    given = {name: vars(arguments)[name.replace("-", "_")] for name in _OUTPUTS}
    outputs = {name: path for name, path in given.items() if path}
    inputs = {path.resolve(): path for path in arguments.results}
    for name, path in outputs.items():
        if is_among(path, arguments.results):
            raise HwbenchError(f"--{name} {path} would overwrite the results that it reports")
    check_outputs(outputs)
    if arguments.bmf_version is not None and "bencher" not in outputs:
        raise HwbenchError("--bmf-version needs --bencher PATH")

    if arguments.history and outputs and "html" not in outputs:
        raise HwbenchError("--history needs --html, or no output option: the others show no trends")

    runs = [read_run(path) for path in inputs.values()]
    with finishing() if outputs else nullcontext():
        _report(runs, outputs, arguments)
    return 0


def _report(runs: list[Run], outputs: dict[str, Path], arguments: argparse.Namespace) -> None:
    shows_trends = "html" in outputs or not outputs
    newest = newest_results(runs)
    results = merged(newest)
    superseded = sum(len(each.cases) for each in runs) - len(results.cases)
    if superseded:
        print(f"hwbench: newer ones replace {plural(superseded, 'result')}", file=sys.stderr)

    trends = None
    if (arguments.history or superseded) and shows_trends:
        archive = read_archive(arguments.history, runs) if arguments.history else Archive(runs)
        for fault in archive.damaged:
            print(f"hwbench: left out of the history: {fault}", file=sys.stderr)
        trends = history(archive)

    texts: dict[str, Callable[[], str]] = {
        "markdown": lambda: markdown(results),
        "html": lambda: history_page(newest, trends),
        "csv": lambda: exports.csv_table(results),
        "bencher": lambda: exports.bencher(results, arguments.bmf_version or 0),
        "github-benchmark": lambda: exports.github_benchmark(results),
        "github-benchmark-smaller": lambda: exports.github_benchmark(results, "lower"),
    }
    faults = []
    for name, path in outputs.items():
        try:
            write_text(path, texts[name]())
        except HwbenchError as error:  # One file that can't be written doesn't cost the others.
            faults.append(str(error))
    if faults:
        raise HwbenchError("\n  ".join(faults))
    if not outputs:
        print(results_report(results, verbose=arguments.verbose))
        if trends:
            print(f"\n{history_report(trends)}")
