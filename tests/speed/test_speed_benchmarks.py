"""The speed benchmarks still run against today's harness. Their targets are not tested."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.exhaustive
def test_the_harness_is_held_against_the_bare_loops():
    done = subprocess.run(
        [sys.executable, "-m", "speed", "--only=training", "--workload=mlp", "--launches=3"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    ratios = [float(ratio) for ratio in re.findall(r"\| ([\d.]+) ±", done.stdout)]
    assert len(ratios) == 3, done.stderr
    assert all(0.1 < ratio < 10 for ratio in ratios)
    assert done.returncode == ("missed" in done.stdout)
