"""Measure how often the gate errs on this machine, with unchanged and slowed copies of a case."""

import argparse
from pathlib import Path

from pytest_hwbench import values
from pytest_hwbench.cli.arguments import checked
from pytest_hwbench.errors import HwbenchError

_DEFAULT_CASE = "benchmarks/test_gpt2.py::test_clm[cpu-fp32-ws1]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    percentage = {"type": checked(values.fraction), "metavar": "PERCENT"}
    parser.add_argument(
        "pytest_arguments",
        nargs="*",
        default=[_DEFAULT_CASE],
        metavar="CASE",
        help="a case's id or, after --, pytest arguments that select one "
        f"(default: {_DEFAULT_CASE})",
    )
    parser.add_argument("--mode", choices=["paired", "stored", "both"], default="both")
    parser.add_argument(
        "--trials",
        type=checked(values.count),
        default=30,
        metavar="N",
        help="unchanged runs, and as many slowed ones, in each mode (default: 30)",
    )
    parser.add_argument("--threshold", help="default: 2.5%% paired, 5%% stored", **percentage)  # type: ignore[arg-type]
    parser.add_argument(
        "--slowdown",
        help="time added to a step (default: 5%% paired, 8%% stored)",
        **percentage,  # type: ignore[arg-type]
    )
    parser.add_argument(
        "--baseline-age",
        type=checked(values.seconds),
        default=600.0,
        metavar="SECONDS",
        help="how old a baseline must be before it is compared with (default: 600)",
    )
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="DIR",
        help="keep every run's results there, and use the baselines that were kept",
    )


def run(arguments: argparse.Namespace) -> int:
    from pytest_hwbench.calibration.rates import calibration_report
    from pytest_hwbench.calibration.trials import Experiment, Trials
    from pytest_hwbench.cli.workspace import as_python_m, call_of, serial_flags, workspace
    from pytest_hwbench.plugin import inventory

    experiments = [
        Experiment(mode, arguments.threshold or threshold, arguments.slowdown or slowdown)
        for mode, threshold, slowdown in (("paired", 0.025, 0.05), ("stored", 0.05, 0.08))
        if arguments.mode in (mode, "both")
    ]
    words, interpreter = arguments.pytest_arguments, as_python_m()
    advice = "name exactly one case, as in 'test_mlp.py::test_mlp[cpu-fp32-ws1]'"
    try:
        listed = inventory.collect(interpreter, [*words, *serial_flags(words)])
    except HwbenchError as error:
        raise HwbenchError(f"{advice}: {error}") from None
    if len(due := [name for name, case in listed.items() if case.due]) != 1:
        raise HwbenchError("\n  ".join([f"{advice}; {len(due)} can run here", *due[:20]]))
    with workspace("calibrate") as scratch, call_of(due[0], interpreter, words) as call:
        trials = Trials(*call, arguments.keep or scratch)
        for series in trials.run(experiments, arguments.trials, arguments.baseline_age):
            print(f"\n{calibration_report(series)}\n", flush=True)
    return 0
