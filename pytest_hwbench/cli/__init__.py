"""The `hwbench` command."""

import io
import sys
from collections.abc import Sequence
from importlib import import_module

from pytest_hwbench import debug, redaction
from pytest_hwbench.cli.arguments import Parser
from pytest_hwbench.errors import HwbenchError

_COMMANDS = (
    "init",
    "doctor",
    "run",
    "health",
    "compare",
    "accept",
    "merge",
    "calibrate",
    "report",
    "history",
    "bisect",
    "explain",
    "plan",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit statuses are pytest's: 0 passed, 1 failed, 2 interrupted, 4 could not do as asked."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A case's id need not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    redaction.learn(words)
    if words[:1] == ["--version"]:
        from importlib.metadata import version

        print(f"hwbench {version('pytest-hwbench')}")
        return 0
    if not words or words[0] not in _COMMANDS:
        _overview().parse_args(words)  # It exits, with the help or an error.
    # Only the chosen command is imported, so that a light one starts at once.
    name, command = words[0], import_module(f"{__name__}.{words[0]}")
    parser = Parser(f"hwbench {name}", description=command.__doc__, allow_abbrev=name != "run")
    command.add_arguments(parser)
    parse = getattr(command, "parse", Parser.parse_args)
    try:
        debug.start_if_asked()
        return int(command.run(parse(parser, words[1:])))
    except HwbenchError as error:
        print(f"hwbench: error: {error}", file=sys.stderr)
        return 4
    except KeyboardInterrupt:
        return 2


def _overview() -> Parser:
    parser = Parser("hwbench", description="Set up, run and judge training benchmarks.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        commands.add_parser(name, help=import_module(f"{__name__}.{name}").__doc__)
    return parser
