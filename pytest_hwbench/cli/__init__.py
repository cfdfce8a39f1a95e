"""The `hwbench` command."""

import argparse
import sys
from collections.abc import Sequence

from pytest_hwbench.cli import accept, calibrate, compare
from pytest_hwbench.errors import HwbenchError


def main(argv: Sequence[str] | None = None) -> int:
    """Exit statuses are pytest's: 0 passed, 1 failed, 2 interrupted, 4 could not do as asked."""
    parser = argparse.ArgumentParser(prog="hwbench", description="Training benchmarks' results.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (compare, accept, calibrate):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except HwbenchError as error:
        print(f"hwbench: error: {error}", file=sys.stderr)
        return 4
    except KeyboardInterrupt:
        return 2
