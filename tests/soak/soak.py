"""Run the gate many times, with faults and signals at random moments, and check what is left.

It fails if a run is green without having measured every case, if a file is damaged, or if a
process or a temporary file outlives its run. speed/README.md has the latest figures.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

from tabulate import tabulate

from pytest_hwbench import HwbenchError
from pytest_hwbench.records.baselines import Baseline
from pytest_hwbench.records.files import read_record
from pytest_hwbench.records.results import Results
from pytest_hwbench.worker import processes

BENCHMARK = """
import ctypes, itertools, json, os, subprocess, time
import pytest
from pytest_hwbench import Case, Training

FAULTS = {
    "exception": lambda: 1 / 0,
    "segfault": lambda: ctypes.string_at(0),
    "exit 0": lambda: os._exit(0),
    "hang": lambda: time.sleep(3600),
    "NaN": lambda: float("nan"),
    "daemon": lambda: subprocess.Popen(["sleep", "3600"], start_new_session=True) and 1,
}


def tiny(case):
    import torch

    fault, at = json.loads(os.environ["SOAK_FAULT"])
    x, steps = torch.randn(4, 8), itertools.count(1)

    def loss(model, batch):
        time.sleep(0.02)
        factor = FAULTS[fault]() if next(steps) == at and fault in FAULTS else 1
        return model(batch).square().mean() * factor

    return Training(
        model=torch.nn.Linear(8, 1),
        batches=itertools.repeat(x),
        loss=loss,
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.01),
    )


@pytest.mark.parametrize("name", ["first", "second"])
@pytest.mark.hwbench(batch_size=4)
def test_tiny(hwbench, name):
    hwbench(tiny)
"""
SCRIPT = """
from test_tiny import Case, tiny

training = tiny(Case())
optimizer = training.optimizer(training.model.parameters())
for _, batch in zip(range(25), training.batches):
    training.loss(training.model, batch).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
CASES = 2
MODES = {
    "save": ["--save-baseline"],
    "plain": [],
    "stored": ["--compare-baseline"],
    "ref": ["--compare-ref=main"],
    "xdist": ["--compare-baseline", "-n2"],
    "command": [
        *("--compare-ref=main", "--hw-launches=2"),
        "--hw-timeout=30",  # Its first step waits for a cold start.
        *("sh", "-c", "python train.py && true"),
    ],
}
IN_A_WORKER = ["exception", "segfault", "exit 0", "hang", "NaN", "daemon"]
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL]
FAULTS = {"in a worker": 3, "signal to pytest": 3, "signal to its group": 2, "a process killed": 2}
OUTPUTS = ["--hw-json=out/results.json", "--hw-markdown=out/report.md", "--hw-html=out/report.html"]
LONGEST_RUN_SECONDS = 180
CLEANUP_SECONDS = 30


class Lane:
    """One project, in which runs follow each other. This process adopts all that they start."""

    def __init__(self, folder, core):
        os.sched_setaffinity(0, [core])
        processes.adopt_orphans()
        self.tree = processes.Tree(os.getpid())
        self.project, self.temporary = folder / "project", folder / "tmp"
        self.project.mkdir()
        self.temporary.mkdir()
        self.environ = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "TMPDIR": str(self.temporary),
            "HWBENCH_LOCK_DIR": str(folder / "locks"),
            "HWBENCH_MACHINE_DIR": str(folder / "machines"),
        }
        (self.project / "test_tiny.py").write_text(BENCHMARK)
        (self.project / "train.py").write_text(SCRIPT)
        (self.project / ".gitignore").write_text("baselines\nout\noutput\n")
        git = ["git", "-c", "user.name=soak", "-c", "user.email=soak@example.com"]
        for words in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "Add a benchmark"]):
            subprocess.run([*git, *words], cwd=self.project, check=True, capture_output=True)
        self.seconds = {}
        for mode in MODES:
            start = time.monotonic()
            status = self.start(mode, [None, 0]).wait()
            self.seconds[mode] = time.monotonic() - start
            assert status == 0, (self.project / "output").read_text()

    def start(self, mode, fault):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *OUTPUTS]
        if mode == "command":
            command = [sys.executable, "-m", "pytest_hwbench.cli", "run", "-q", *OUTPUTS]
        with (self.project / "output").open("w") as output:
            return subprocess.Popen(
                [*command, "--hw-launches=3", "--hw-steps=5", "--hw-timeout=5", *MODES[mode]],
                cwd=self.project,
                env=self.environ | {"SOAK_FAULT": json.dumps(fault)},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=lambda: [signal.signal(x, signal.SIG_DFL) for x in SIGNALS[:3]],
            )

    def run(self, number):
        """Return the kind of fault, whether the run was green, and all that was wrong after it."""
        chance = random.Random(number)
        mode = chance.choice(list(MODES))
        [kind] = chance.choices(list(FAULTS), list(FAULTS.values()))
        detail = chance.choice(IN_A_WORKER if kind == "in a worker" else SIGNALS)
        moment = chance.uniform(0, self.seconds[mode])
        began = time.time()
        process = self.start(mode, [detail, chance.randint(1, 10)])
        with suppress(subprocess.TimeoutExpired):
            process.wait(moment)
        if process.poll() is None:
            if kind == "signal to pytest":
                process.send_signal(detail)
            elif kind == "signal to its group":
                os.killpg(process.pid, detail)
            elif kind == "a process killed" and (others := self.tree.descendants() - {process.pid}):
                victim = chance.choice(sorted(others))
                with suppress(OSError):
                    detail = Path(f"/proc/{victim}/cmdline").read_text()[-200:]
                processes.send([victim], signal.SIGKILL)
        wrong = []
        try:
            process.wait(LONGEST_RUN_SECONDS)
        except subprocess.TimeoutExpired:
            wrong.append(("never ended", ""))
        wrong += [*self.leftovers(), *self.damaged_files()]
        if process.wait() == 0:
            wrong += self.unmeasured(mode, began)
        for what, where in wrong:
            print(f"run {number} ({mode}, {kind}, {detail!r} at {moment:.1f} s): {what} {where}")
            print((self.project / "output").read_text()[-1500:], flush=True)
        return kind, process.returncode == 0, {what for what, _ in wrong}

    def leftovers(self):
        def files():
            # pytest keeps its own base folder on purpose.
            ours = [x for x in self.temporary.iterdir() if not x.name.startswith("pytest-of-")]
            return [*ours, *self.project.rglob(".hwbench-draft-*")]

        deadline = time.monotonic() + CLEANUP_SECONDS
        while self.tree.descendants() and time.monotonic() < deadline:
            time.sleep(0.1)
        found = [("process left", pid) for pid in self.tree.descendants()]
        self.tree.end_descendants()
        found += [("temporary file left", path) for path in files()]
        subprocess.run(["rm", "-rf", *files()], check=True)
        return found

    def damaged_files(self):
        records = {"out/*.json": Results, "baselines/*/*.json": Baseline}
        for pattern, schema in records.items():
            for path in self.project.glob(pattern):
                try:
                    read_record(path, schema)
                except HwbenchError as error:
                    yield "damaged file", error
        if len(list(self.project.glob("baselines/*/*.json"))) != CASES:
            yield "damaged file", "a baseline is gone"
        for name, ending in {"report.md": "\n", "report.html": "</html>"}.items():
            path = self.project / "out" / name
            if path.exists() and ending not in path.read_text()[-10:]:
                yield "damaged file", path

    def unmeasured(self, mode, began):
        path = self.project / "out/results.json"
        fresh = path.exists() and path.stat().st_mtime >= began
        cases = read_record(path, Results).cases if fresh else []
        done = [x for x in cases if x.measurement and (x.verdict or mode in ("plain", "save"))]
        wanted = 1 if mode == "command" else CASES
        return [] if len(done) == wanted else [("green and unmeasured", f"{len(done)} cases")]


def run_lane(core, numbers):
    with tempfile.TemporaryDirectory() as folder:
        return list(map(Lane(Path(folder), core).run, numbers))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first run's number, and seed")
    arguments = parser.parse_args()
    numbers = range(arguments.first, arguments.first + arguments.runs)
    cores = sorted(os.sched_getaffinity(0))[: min(8, arguments.runs)]
    with ProcessPoolExecutor(len(cores)) as lanes:
        shares = [numbers[index :: len(cores)] for index in range(len(cores))]
        runs = [run for lane in lanes.map(run_lane, cores, shares) for run in lane]
    columns = ["green and unmeasured", "damaged file", "process left", "temporary file left"]
    columns.append("never ended")
    counts = {kind: Counter() for kind in FAULTS}
    for kind, green, wrong in runs:
        counts[kind].update(["runs", *["green"] * green, *wrong])
    headers = ["runs", "green", *columns]
    rows = [[kind, *(count[name] for name in headers)] for kind, count in counts.items()]
    print(tabulate(rows, ["fault", *headers]))
    return any(wrong for _, _, wrong in runs)


if __name__ == "__main__":
    sys.exit(main())
