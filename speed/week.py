"""A scripted week of nights on two built-in workloads, in a clone of this repository.

Each night is a real `pytest --compare-baseline --hw-profile nightly`. It must be root, to slow the
machine, and should be given one core with taskset.
"""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from pytest_hwbench.records.files import read_record
from pytest_hwbench.records.results import Results
from pytest_hwbench.reports.explanation import causes
from pytest_hwbench.reports.wording import signed
from pytest_hwbench.scratch import scratch_folder
from pytest_hwbench.verdict.machine import LEARNING_RUNS
from pytest_hwbench.workspace import git
from speed.nights import beside

_CASES = [
    "benchmarks/test_gpt2.py::test_clm[cpu-fp32-ws1]",
    "benchmarks/test_vit.py::test_food101[cpu-fp32-ws1]",
]
_SLOWER_CODE = """

import time

_last = []


def _recount(*_):
    now = time.thread_time()
    while _last and time.thread_time() < now + (now - _last[0]) * {share}:
        pass
    _last[:] = [time.thread_time()]


from torch.optim.optimizer import register_optimizer_step_post_hook

register_optimizer_step_post_hook(_recount)
"""
_SLOWER_LIBRARY = """

def _checked_forward(self, input):
    input.detach().flatten()[:40_000].sort()
    return self.act(input)


GELUActivation.forward = _checked_forward
"""


class _Project:
    """The clone, its commits and its nights."""

    def __init__(self, scratch: Path) -> None:
        self.scratch, self.tree, self.nights = scratch, scratch / "clone", 0
        git.run(scratch, "clone", "--quiet", str(Path(__file__).parents[1]), str(self.tree))
        self._file = self.tree / "pytest_hwbench/workloads/gpt2.py"
        self._source = self._file.read_text()

    def commit(self, share: float) -> None:
        """GPT-2's steps then take this much longer than they did at first."""
        self._file.write_text(self._source + _SLOWER_CODE.format(share=share) * bool(share))
        git.run(self.tree, "-c", "user.name=-", "-c", "user.email=-", "commit", "-am", "change")

    def night(self, story: str, *flags: str, libraries: Path | None = None) -> None:
        self.nights += 1
        results = self.scratch / f"results/{self.nights:02}.json"
        environ = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, [self.tree, libraries]))),
            "HWBENCH_MACHINE_DIR": str(self.scratch / "machines"),
        }
        words = [*_CASES, f"--baseline-dir={self.scratch}/baselines", f"--hw-json={results}"]
        words += flags or ["--compare-baseline", "--hw-profile=nightly"]
        command = [sys.executable, "-m", "pytest", *words]
        status = subprocess.run(command, cwd=self.tree, env=environ, capture_output=True).returncode
        print(f"{story}: {'red' if status else 'green'}")
        for case in read_record(results, Results).cases:
            judgement = case.comparison.judgement if case.comparison else None
            parts = dict(judgement.parts or {}) if judgement else {}
            found = [f"{name} {signed(x.estimate)}" for name, x in parts.items() if x]
            found += [judgement.machine.standing] if judgement and judgement.machine else []
            print(
                f"  {case.id}: {case.verdict}, {case.outcome}",
                *found,
                *causes(case)[:1],
                sep="; ",
                flush=True,
            )


def _slower_transformers(folder: Path) -> Path:
    """A next release, whose GELU is slower. ViT uses it, and GPT-2 has another."""
    spec = find_spec("transformers")
    assert spec
    assert spec.origin
    copy = folder / "site-packages/transformers"
    shutil.copytree(Path(spec.origin).parent, copy)
    with (copy / "activations.py").open("a") as file:
        file.write(_SLOWER_LIBRARY)
    first = copy / "__init__.py"
    first.write_text(first.read_text().replace('__version__ = "', '__version__ = "1', 1))
    return copy.parent


def main() -> None:
    with scratch_folder() as scratch:
        project = _Project(scratch)
        project.night("The baselines", "--save-baseline")
        for run in range(1, LEARNING_RUNS):
            project.night(f"Before the week, run {run}")
        project.night("1. Nothing changed")
        project.commit(0.12)
        project.night("2. GPT-2's code is 12% slower")
        project.commit(0)
        project.night(
            "3. That is undone, and a library slows ViT", libraries=_slower_transformers(scratch)
        )
        with beside("while True: pass", -2):
            project.night("4. That is undone, and the machine is slower")
        commits = 0
        for night, total in ((5, 1), (6, 3), (7, 10)):
            while commits < total:
                commits += 1
                project.commit(1.01**commits - 1)
            project.night(f"{night}. {total} commits have each added 1% to GPT-2")
        subprocess.run([sys.executable, "-m", "pytest_hwbench.cli", "history", scratch / "results"])


if __name__ == "__main__":
    main()
