"""The throughput that hwbench reports under each launcher, over that in the job's own log.

Plain runs and measured ones alternate. srun is included inside a Slurm allocation.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from tabulate import tabulate

from pytest_hwbench.processes.servers import STEADY_MALLOC
from pytest_hwbench.records.files import read_record
from pytest_hwbench.records.results import Results
from pytest_hwbench.scratch import scratch_folder

_COMMANDS = {
    "a shell script with a pipe": "sh -c 'python logged.py plain | cat'",
    "make": "make -s train",
    "uv run": f"uv run --offline --no-project -p {sys.executable} logged.py plain",
    "torchrun": "torchrun --nproc_per_node=2 logged.py ddp",
    "accelerate": "env ACCELERATE_USE_CPU=true accelerate launch --config_file two.yaml "
    "logged.py accelerate",
    "deepspeed": "deepspeed --num_accelerators 2 logged.py deepspeed",
    "mp.spawn": "python logged.py spawn",
    "Lightning": "python logged.py lightning",
    "srun": "srun -N1 -n2 python logged.py slurm",
}
# It ends with an error that holds its figure, since a launch's output is shown only then.
_STARTS = """
import statistics, subprocess, sys, timeit
times = timeit.repeat(lambda: subprocess.run([sys.executable, "-c", "pass"]), number=1, repeat=40)
sys.exit(f"a start takes {statistics.median(times)} s")
"""


def _ratio(command: str, folder: Path, pairs: int) -> list[float]:
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environ = STEADY_MALLOC | os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"}

    def output_of(*words: str) -> str:
        return subprocess.check_output(
            words, cwd=folder, env=environ, text=True, stderr=subprocess.STDOUT
        )

    def plain() -> float:
        return float(re.findall(r"logged ([\d.]+) samples/s", output_of(*shlex.split(command)))[0])

    def reported() -> float:
        gate = [sys.executable, "-m", "pytest_hwbench.cli", "run", "--hw-json=results.json"]
        output_of(*gate, *shlex.split(command))
        return read_record(folder / "results.json", Results).cases[0].samples_per_second or 0

    # The order alternates, so that a steady drift cancels.
    return [1 / plain() * reported() if pair % 2 else reported() / plain() for pair in range(pairs)]


def _attach_seconds(folder: Path) -> float:
    """What a Python that imports no torch gains in a launch, over one just before and after."""
    (folder / "starts.py").write_text(_STARTS)

    def seconds(*words: str) -> float:
        command = [sys.executable, *words, "starts.py"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        return float(re.findall(r"a start takes ([\d.]+) s", done.stdout + done.stderr)[0])

    before = seconds()
    inside = seconds("-m", "pytest_hwbench.cli", "run", "--hw-whole-launches")
    return inside - (before + seconds()) / 2


def main() -> None:
    parser = argparse.ArgumentParser("python -m speed.launchers", description=__doc__)
    parser.add_argument("--only", action="append", choices=list(_COMMANDS), help="can repeat")
    parser.add_argument("--pairs", type=int, default=2)
    arguments = parser.parse_args()
    usual = [name for name in _COMMANDS if name != "srun" or "SLURM_JOB_ID" in os.environ]
    with scratch_folder() as folder:
        shutil.copy(Path(__file__).with_name("jobs") / "logged.py", folder)
        (folder / "Makefile").write_text("train:\n\tpython logged.py plain\n")
        (folder / "two.yaml").write_text(
            "distributed_type: MULTI_GPU\nnum_processes: 2\ngpu_ids: all"
        )
        rows = []
        for name in arguments.only or usual:
            ratios = _ratio(_COMMANDS[name], folder, arguments.pairs)
            rows.append([name, f"{fmean(ratios):.3f}", " ".join(f"{x:.3f}" for x in ratios)])
            print(rows[-1], file=sys.stderr, flush=True)
        print(tabulate(rows, ["Command", "Ratio", "Each pair"], "github", disable_numparse=True))
        print(f"Attaching adds {1e3 * _attach_seconds(folder):.0f} ms to a Python without torch")


if __name__ == "__main__":
    main()
