"""How exact and how cheap counting is: `python -m speed.counts`."""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from typing import Any

from pytest_hwbench.scratch import scratch_folder
from pytest_hwbench.worker.processes import Tree

_CASES = {
    "gpt2_clm": "test_gpt2.py::test_clm",
    "bert_ner": "test_bert.py::test_ner",
    "vit_food101": "test_vit.py::test_food101",
    "cifar_resnet50": "test_cifar.py::test_resnet50",
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m speed.counts", description=__doc__)
    parser.add_argument("--repeats", type=int, default=20, help="runs on a busy machine")
    repeats = parser.parse_args().repeats
    met = True
    for name, test in _CASES.items():
        count, seconds, peak_gib = _count(f"{test}[a100-bf16-ws1]")
        ratio = count["counts"]["totals"]["flops"] / count["formula_flops"]
        print(f"{name}: {ratio:.4f} of the formula's FLOPs, {seconds:.0f} s, {peak_gib:.1f} GiB")
        met &= abs(ratio - 1) <= 0.03 and seconds < 20 and peak_gib < 2.5
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        case = f"{_CASES['gpt2_clm']}[a100-bf16-ws8]"
        found = [_count(case)[0]["counts"] for _ in range(repeats)]
    same = sum(each == found[0] for each in found)
    print(f"{case} on a busy machine: {same} of {repeats} counts are identical")
    return 0 if met and same == repeats else 1


def _count(case: str) -> tuple[dict[str, Any], float, float]:
    """A case's count, the whole command's seconds, and the peak GiB of all its processes."""
    with scratch_folder() as folder:
        path, start, peak = folder / "results.json", time.monotonic(), 0
        command = ["-m", "pytest", f"benchmarks/{case}", "--hw-count", f"--hw-json={path}"]
        with subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL) as run:
            while run.poll() is None:
                peak = max(
                    peak, sum(map(_proportional_kib, {run.pid, *Tree(run.pid).descendants()}))
                )
                time.sleep(0.5)
        [result] = json.loads(path.read_text())["cases"]
    if result["error"]:
        raise SystemExit(f"{case}: {result['error']}")
    return result["count"], time.monotonic() - start, peak / 2**20


def _proportional_kib(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/smaps_rollup") as file:  # noqa: PTH123
            return next((int(line.split()[1]) for line in file if line.startswith("Pss:")), 0)
    except OSError:
        return 0


if __name__ == "__main__":
    sys.exit(main())
