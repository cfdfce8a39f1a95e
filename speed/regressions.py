"""Run the gate, with default options, on scripts that have a regression planted in them.

A script's folder has a train.py that imports FAULT from knobs.py, which this writes. If
KEEP_RESULTS names a folder, each run's results are copied there.
"""

import argparse
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from typing import TypeVar

from tabulate import tabulate

from pytest_hwbench.processes.servers import STEADY_MALLOC
from pytest_hwbench.records.files import read_record
from pytest_hwbench.records.results import CaseResult, Results
from pytest_hwbench.registry.metrics import JOB_SECONDS
from pytest_hwbench.reports.explanation import causes
from pytest_hwbench.reports.overview import explanation
from pytest_hwbench.scratch import scratch_folder
from pytest_hwbench.workspace import git

_SCRIPTS = Path(__file__).with_name("scripts")
_TURN_SECONDS = 0.2
_ALLOWANCE_SECONDS = 3
"""What a run may take beside its multiple of a plain run."""

# Each step spins for a share of the time that it has computed, so throughput falls by 7.5%.
_NEAR_THRESHOLD = """
import time
from torch.optim.optimizer import register_optimizer_step_post_hook

FAULT, _last = False, []


def _spin(*_):
    now = time.thread_time()
    while _last and time.thread_time() < now + (now - _last[0]) * 0.075 / 0.925:
        pass
    _last[:] = [time.thread_time()]


register_optimizer_step_post_hook(_spin)
"""
_KNOBS = {"none": "FAULT = False\n", "fault": "FAULT = True\n", "near": _NEAR_THRESHOLD}

T = TypeVar("T")


def _prepare(script: Path, folder: Path, *, fault: str) -> Path:
    shutil.copytree(script, folder, dirs_exist_ok=True)
    (folder / "knobs.py").write_text("FAULT = False\n")
    git.run(folder, "init", "--initial-branch=main")
    git.run(folder, "add", ".")
    git.run(folder, "-c", "user.name=-", "-c", "user.email=-", "commit", "--message=script")
    (folder / "knobs.py").write_text(_KNOBS[fault])
    return folder


def _gate(script: Path, core: int, *, fault: str) -> tuple[CaseResult, float]:
    with scratch_folder() as scratch:
        folder, results = (
            _prepare(script, scratch / "project", fault=fault),
            scratch / "results.json",
        )
        command = [sys.executable, "-m", "pytest_hwbench.cli", "run", f"--hw-json={results}"]
        start = time.monotonic()
        subprocess.run(
            ["taskset", "-c", str(core), *command, "--compare-ref", "main", "train.py"],
            cwd=folder,
            stdout=subprocess.DEVNULL,
        )
        seconds = time.monotonic() - start
        if kept := os.environ.get("KEEP_RESULTS"):
            shutil.copy(results, Path(kept, f"{script.name}-{fault}-{scratch.name}.json"))
        return read_record(results, Results).cases[0], seconds


def _plain_seconds(script: Path, core: int, faults: list[str]) -> list[float]:
    """The times of plain runs, which take turns so that the drift cancels.

    Each has a launch's settings, and an empty compile cache. One whose threads sleep is not paused.
    """
    with scratch_folder() as scratch:
        seconds = {}
        for fault in faults:
            process = subprocess.Popen(
                ["taskset", "-c", str(core), sys.executable, "train.py"],
                cwd=_prepare(script, scratch / str(fault), fault=fault),
                env=STEADY_MALLOC
                | os.environ
                | {"TORCHINDUCTOR_CACHE_DIR": str(scratch / f"cache-{fault}")},
                stdout=subprocess.DEVNULL,
                process_group=0,
            )
            os.killpg(process.pid, signal.SIGSTOP)
            seconds[process] = 0.0
        sleeps = "sleep(" in (script / "train.py").read_text()
        while running := [process for process in seconds if process.returncode is None]:
            for process in running:
                start = time.monotonic()
                os.killpg(process.pid, signal.SIGCONT)
                try:
                    process.wait(None if sleeps else _TURN_SECONDS)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGSTOP)
                seconds[process] += time.monotonic() - start
    return list(seconds.values())


def _with_fault(script: Path, core: int) -> list[str]:
    before, after = _plain_seconds(script, core, ["none", "fault"])
    case, seconds = _gate(script, core, fault="fault")
    change = case.metrics[JOB_SECONDS].change if JOB_SECONDS in case.metrics else None
    stated = f"{change.estimate:+.0%}" if change else ""
    named = next(iter(causes(case)), "").partition(": ")[0]
    cost = f"{(seconds - _ALLOWANCE_SECONDS) / before:.1f}"
    row = [script.name, str(case.verdict), stated, f"{after / before - 1:+.0%}", named, cost]
    print(f"{row}, {seconds:.0f} s: {explanation(case)}", file=sys.stderr, flush=True)
    return row


def _without_fault(script: Path, core: int) -> tuple[str, float]:
    """The verdict, and the run's time in launches of the job."""
    case, seconds = _gate(script, core, fault="none")
    job = case.metrics[JOB_SECONDS].value if JOB_SECONDS in case.metrics else math.nan
    launches = len(case.measurement.launches) if case.measurement else 0
    text = explanation(case) if case.outcome != "passed" else case.verdict
    print(
        f"{script.name}: {seconds:.0f} s, {launches} of {job:.1f} s: {text}",
        file=sys.stderr,
        flush=True,
    )
    return str(case.verdict), (seconds - _ALLOWANCE_SECONDS) / job


def _near_threshold(script: Path, core: int) -> str:
    case, seconds = _gate(script, core, fault="near")
    print(f"{script.name}: {seconds:.0f} s: {case.verdict}, {case.change}", file=sys.stderr)
    return str(case.verdict)


def main() -> None:
    parser = argparse.ArgumentParser("python -m speed.regressions", description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="(default: those in speed/scripts)")
    parser.add_argument("--clean-runs", type=int, default=0, metavar="N", help="with no fault")
    parser.add_argument(
        "--near-runs", type=int, default=0, metavar="N", help="slowed by 1.5 times the threshold"
    )
    parser.add_argument("--no-faults", action="store_true")
    parser.add_argument("--cores", type=int, default=1, help="how many runs go on at once")
    arguments = parser.parse_args()
    scripts = [x.absolute() for x in arguments.folders] or sorted(_SCRIPTS.iterdir())
    free: SimpleQueue[int] = SimpleQueue()
    for core in sorted(os.sched_getaffinity(0))[: arguments.cores]:
        free.put(core)

    def on_a_core(trial: Callable[[Path, int], T], script: Path) -> T:
        core = free.get()
        try:
            return trial(script, core)
        finally:
            free.put(core)

    with ThreadPoolExecutor(free.qsize()) as pool:
        rows = pool.map(partial(on_a_core, _with_fault), [] if arguments.no_faults else scripts)
        clean = [scripts[run % len(scripts)] for run in range(arguments.clean_runs)]
        runs = pool.map(partial(on_a_core, _without_fault), clean)
        slowed = [scripts[run % len(scripts)] for run in range(arguments.near_runs)]
        near = pool.map(partial(on_a_core, _near_threshold), slowed)
        headers = ["Script", "Verdict", "Stated cost", "True cost", "Named first", "Plain runs"]
        print(tabulate(list(rows), headers, "github"), flush=True)
        if found := list(runs):
            verdicts, costs = zip(*found, strict=True)
            print(f"With no fault: {dict(Counter(verdicts))}")
            print(f"Median run: {median(costs):.1f} times the job, plus {_ALLOWANCE_SECONDS} s")
        if slowed:
            print(f"At 1.5 times the threshold: {dict(Counter(near))}")


if __name__ == "__main__":
    main()
