"""What private files add to a launch and to a step, in a large repository.

Run it as it is, and again where namespaces are forbidden, such as in Docker.
"""

import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from pytest_hwbench import Case
from pytest_hwbench.scratch import scratch_folder
from pytest_hwbench.worker.protocol import Command, Job
from pytest_hwbench.workspace import git
from pytest_hwbench.workspace.private_files import PrivateFiles
from pytest_hwbench.workspace.side import Interpreter, Side

_FOLDERS, _FILES_EACH, _DATA_BYTES = 500, 100, 10 * 10**9
_LAUNCHES = 9
_STEP_PAIRS = 4
# A step that reads a batch from one file, computes for about a millisecond, and logs to another.
_STEPS = """
import time
log, start = open("log", "w"), time.process_time()
for step in range(2000):
    with open(f"data/{step % 10}", "rb") as file:
        file.read(2**14)
    sum(range(50_000))
    print(step, file=log, flush=True)
print(time.process_time() - start)
"""


def _fill(project: Path) -> None:
    for folder in range(_FOLDERS):
        (project / f"src/{folder}").mkdir(parents=True)
        for file in range(_FILES_EACH):
            (project / f"src/{folder}/{file}.py").write_text("x = 1\n")
    (project / "data").mkdir()
    for shard in range(10):
        with (project / f"data/{shard}").open("wb") as data:
            data.truncate(_DATA_BYTES // 10)  # It is sparse, and a copy would not be.
    (project / ".gitignore").write_text("data\nlog\n")
    git.run(project, "init")
    git.run(project, "add", ".")


def _start(files: PrivateFiles, job: Job, *words: str) -> "subprocess.Popen[bytes]":
    assert job.view
    enter = partial(job.view.enter, Path(job.folder, "view"))
    return subprocess.Popen(
        words, cwd=files.interpreter.cwd, stdout=subprocess.PIPE, preexec_fn=enter
    )


def main() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with scratch_folder() as scratch:
        _fill(project := scratch / "project")
        job = Job(case=Case(), command=Command(words=["true"]))
        side = Side(interpreter=replace(Interpreter.here(), cwd=str(project)), job=job)
        added, ratios = [], []
        for _ in range(_LAUNCHES):
            start = time.perf_counter()
            subprocess.run(["true"], preexec_fn=os.getpid)  # It forks, as the other does.
            middle = time.perf_counter()
            with PrivateFiles(side) as files, files.launch(job) as launched:
                _start(files, launched, "true").communicate()
            added.append((time.perf_counter() - middle) - (middle - start))
        for _ in range(_STEP_PAIRS):
            # Both share the core at once, so that its changing speed cancels.
            with PrivateFiles(side) as files, files.launch(job) as launched:
                words = [sys.executable, "-c", _STEPS]
                private = _start(files, launched, *words)
                plain = subprocess.Popen(words, cwd=project, stdout=subprocess.PIPE)
                ratios.append(float(private.communicate()[0]) / float(plain.communicate()[0]))
    print(f"{files.view.method}: a launch takes {1e3 * median(added):.0f} ms more", end="")
    print(f" (the first {1e3 * added[0]:.0f} ms), and a step {median(ratios) - 1:+.2%}")


if __name__ == "__main__":
    main()
