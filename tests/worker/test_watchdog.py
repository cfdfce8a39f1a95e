import subprocess
import sys

GROUPS = """
import os, sys
from datetime import timedelta
import torch, torch.distributed as dist
from pytest_hwbench.worker.watchdog import outlast_pauses

outlast_pauses()
brief = timedelta(seconds=5)
dist.init_process_group("gloo", f"file://{sys.argv[1]}", brief, world_size=1, rank=0)
for group in (dist.group.WORLD, dist.new_group(timeout=brief)):
    print(group._get_backend(torch.device("cpu")).options._timeout.days)
print(os.environ["TORCH_NCCL_ENABLE_MONITORING"])
"""


def test_no_process_group_times_out_during_a_pause(tmp_path):
    command = [sys.executable, "-c", GROUPS, tmp_path / "store"]
    assert subprocess.check_output(command, text=True).split() == ["7", "7", "0"]
