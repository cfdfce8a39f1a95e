"""The time and memory of whole commands, each in a new process."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from pytest_hwbench.scratch import scratch_folder
from speed.figures import Figure, mean_and_margin

_ROOT = Path(__file__).parent.parent
_PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider")
_START_UP_ROUNDS = 60
_COLLECTIONS = 7
_NIGHTS = 365


def start_up() -> Iterator[Figure]:
    blocked = {
        "all": [],
        "the plugin": ["-pno:hwbench"],
        "the plugin, pytest-benchmark and xdist": ["-pno:hwbench", "-pno:benchmark", "-pno:xdist"],
    }
    seconds: dict[str, list[float]] = {name: [] for name in blocked}
    with scratch_folder() as folder:
        (folder / "test_plain.py").write_text("def test_plain():\n    assert True\n")
        _run(folder, *_PYTEST)  # It writes bytecode.
        for turn in range(_START_UP_ROUNDS):
            for name in list(blocked)[:: -1 if turn % 2 else 1]:
                seconds[name].append(_run(folder, *_PYTEST, *blocked[name])[0])
    whole = seconds.pop("all")
    for name, without in seconds.items():
        added, margin = mean_and_margin(
            [1e3 * (a - b) for a, b in zip(whole, without, strict=True)]
        )
        value = f"{added:.0f} ± {margin:.0f} ms of {1e3 * median(whole):.0f}"
        target = ("≤ 30 ms", added <= 30) if name == "the plugin" else ("", True)
        yield Figure(f"Start-up added by {name}", value, *target)


def collection() -> Iterator[Figure]:
    runs = [_run(_ROOT, *_PYTEST, "benchmarks", "--collect-only") for _ in range(_COLLECTIONS)]
    seconds = median(seconds for seconds, _ in runs)
    yield Figure("Collecting the whole suite", f"{seconds:.2f} s", "≤ 2 s", seconds <= 2)


def reports() -> Iterator[Figure]:
    costs: dict[str, list[tuple[float, int]]] = {"history": [], "report": []}
    for nights in (_NIGHTS // 10, _NIGHTS):
        with scratch_folder() as folder:
            _run(folder, str(_ROOT / "tests/reports/make_nights.py"), "nights", str(nights))
            files = sorted(f"nights/{path.name}" for path in (folder / "nights").iterdir())
            hwbench = ("-m", "pytest_hwbench.cli")
            costs["history"].append(_run(folder, *hwbench, "history", "nights", "--html=a.html"))
            costs["report"].append(_run(folder, *hwbench, "report", *files, "--html=b.html"))
    for name, ((tenth, _), (seconds, peak_bytes)) in costs.items():
        yield Figure(
            f"`{name} --html`, {_NIGHTS} nights of 200 cases",
            f"{seconds:.1f} s, {peak_bytes / 1e6:.0f} MB, {seconds / tenth:.1f} x a tenth's time",
            "≤ 30 s, 1 GB, about 10 x",
            seconds <= 30 and peak_bytes <= 1e9 and seconds <= 12 * tenth,
        )


def _run(folder: Path, *arguments: str) -> tuple[float, int]:
    """Python's wall time and peak resident bytes."""
    environ = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, env=environ, stdout=output, stderr=output
        )
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if process.returncode:
            output.seek(0)
            raise SystemExit(f"python {' '.join(arguments[:4])} failed:\n{output.read()}")
    return seconds, usage.ru_maxrss * 1024
