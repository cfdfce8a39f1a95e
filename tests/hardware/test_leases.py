import subprocess
import sys

import pytest

from pytest_hwbench.hardware.leases import lease
from pytest_hwbench.hardware.machine import Pool

POOL = Pool(name="card", ids=("a", "b", "c"), memory_bytes=1)
HOLD = """
from pytest_hwbench.hardware.leases import lease
from pytest_hwbench.hardware.machine import Pool
with lease(Pool(name="card", ids=("a", "b", "c"), memory_bytes=1), 2, print) as devices:
    print(*devices, flush=True)
    input()
"""


def test_a_lease_holds_across_processes_until_its_holder_dies(tmp_path, monkeypatch):
    monkeypatch.setenv("HWBENCH_LOCK_DIR", str(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLD], **pipes) as holder:
        assert holder.stdout.readline() == "a b\n"
        with lease(POOL, 1, pytest.fail) as devices:
            assert devices == ("c",)
        with lease(POOL, 3, on_wait=holder.kill) as devices:
            assert devices == ("a", "b", "c")
        assert holder.wait(10) == -9
