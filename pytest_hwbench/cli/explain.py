"""Say where a step's time goes in torch.profiler's traces, and what grew between two."""

import argparse
from pathlib import Path

from pytest_hwbench.cli.outputs import check_outputs, finishing
from pytest_hwbench.records.files import write_text
from pytest_hwbench.reports.wording import printable
from pytest_hwbench.traces.events import trace_files
from pytest_hwbench.traces.report import traces_json, traces_page, traces_report
from pytest_hwbench.traces.summary import summarize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = "a .json or .json.gz file, or a folder with one for each rank"
    parser.add_argument("trace", type=Path, metavar="TRACE", help=what)
    parser.add_argument("later", type=Path, nargs="?", metavar="LATER_TRACE", help="the same")
    parser.add_argument("--hw-json", "--json", type=Path, metavar="PATH", help="write the figures")
    parser.add_argument("--hw-html", "--html", type=Path, metavar="PATH", help="write a page")


def run(arguments: argparse.Namespace) -> int:
    given = {"traces": arguments.hw_json, "html": arguments.hw_html}
    outputs = {kind: path for kind, path in given.items() if path}
    check_outputs(outputs)
    sides = [
        [summarize(file) for file in trace_files(path)]
        for path in filter(None, [arguments.trace, arguments.later])
    ]
    with finishing():
        for kind, path in outputs.items():
            write_text(path, traces_json(sides) if kind == "traces" else traces_page(sides))
    print(printable(traces_report(sides)))
    return 0
