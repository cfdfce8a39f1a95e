"""The nightly gate's error rates on one case, with old baselines and a machine that swings.

Run it once with --record, and again half an hour later. It must be root to slow the machine.
"""

import argparse
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from statistics import median

from pytest_hwbench.calibration.rates import Series, Trial, calibration_report
from pytest_hwbench.calibration.trials import Trials
from pytest_hwbench.cli.workspace import as_python_m, call_of
from pytest_hwbench.engine.machine_log import MachineLog

_THRESHOLD, _SLOWDOWN, _FALL = 0.05, 0.08, 0.3
_BASELINES, _LEARNING_RUNS = 2, 6
_NEIGHBOUR = """
import time
block = bytearray(2**26)
while True:
    start = time.monotonic()
    bytes(block)
    time.sleep(6 * (time.monotonic() - start))
"""


@contextmanager
def beside(code: str, niceness: int = 0) -> Iterator[None]:
    """Run some Python on the cores that the trials have."""
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        try:
            os.setpriority(os.PRIO_PROCESS, process.pid, niceness)
            yield
        finally:
            process.kill()


def _with_neighbour(index: int) -> AbstractContextManager[None]:
    return beside(_NEIGHBOUR) if index % 3 == 1 else nullcontext()


def _slower_machine(folder: Path, usual: Trial) -> AbstractContextManager[None]:
    """A process that takes so much of the core that the rest is 30% below the range."""
    measurement = usual.sides[1]
    runs = [run for run in MachineLog(folder / "machines").past_of(measurement) if run.is_usual]
    lowest = math.exp(min(run.slowest for run in runs) - median(run.typical for run in runs))
    share = (1 - _FALL) * lowest
    # Each step of niceness changes a process's weight by a quarter.
    niceness = round(-math.log(1 / share - 1, 1.25))
    print(
        f"the range reaches {lowest:.0%} of the usual speed, so it is left {share:.0%} of its core"
    )
    return beside("while True: pass", niceness)


def main() -> None:
    parser = argparse.ArgumentParser("python -m speed.nights", description=__doc__)
    parser.add_argument("case", help="a case's id")
    parser.add_argument("folder", type=Path, help="where its baselines and results are kept")
    parser.add_argument("--record", action="store_true")
    parser.add_argument(
        "--trials",
        type=int,
        nargs=3,
        default=[15, 10, 5],
        metavar="N",
        help="unchanged, slowed, and on a slower machine",
    )
    arguments = parser.parse_args()
    with call_of(arguments.case, as_python_m(), [arguments.case]) as call:
        trials = Trials(*call, arguments.folder)
        baselines = trials.record_baselines(_BASELINES)
        if arguments.record:
            for index in range(_LEARNING_RUNS):
                with _with_neighbour(index):
                    trials.learn_from_a_run(f"range-{index}")
            return
        added = round(_SLOWDOWN / trials.cost_of_a_product(_SLOWDOWN))

        def trial(kind: str, index: int, work: int = 0) -> Trial:
            return trials.compare(
                f"{kind}-{index}", baselines[index % _BASELINES], work, _THRESHOLD
            )

        counts, unchanged, slowed = arguments.trials, [], []
        for index in range(max(counts[:2])):
            with _with_neighbour(index):
                unchanged += [trial("unchanged", index)] if index < counts[0] else []
                slowed += [trial("slowed", index, added)] if index < counts[1] else []
        print(calibration_report(Series("stored", _SLOWDOWN, unchanged, slowed)))
        at_once = [each.seconds for each in unchanged if not each.rerun]
        print(
            f"{len(at_once)} unchanged runs had no rerun, and took {median(at_once or [0]):.0f} s"
        )
        with _slower_machine(arguments.folder, unchanged[-1]):
            on_slower = [trial("slower-machine", index).case for index in range(counts[2])]
    found = [(case.verdict, case.outcome) for case in on_slower]
    red = found.count(("machine-slower", "failed"))
    print(f"a slower machine was red, with the code cleared, in {red} of {len(found)}: {found}")


if __name__ == "__main__":
    main()
