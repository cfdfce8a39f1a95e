"""The root of one launch's process tree: it starts the ranks and reports the first to exit."""

import logging
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from pytest_hwbench.worker import processes
from pytest_hwbench.worker.protocol import Channel, Job
from pytest_hwbench.worker.rank import run_rank


def keep(job: Job, descriptors: list[int], folder: Path) -> None:
    """Run a launch. The descriptors are its output, the keeper's channel and each rank's."""
    output, own, *ranks = descriptors
    os.dup2(output, 1)
    os.dup2(output, 2)
    processes.adopt_orphans()
    processes.die_with_parent()
    channel = Channel(own)
    channel.send("started", pid=os.getpid())
    folder.mkdir()
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(job.devices) if job.case.backend == "cuda" else ""

    def start_rank() -> None:
        os.close(own)
        logging.disable(logging.NOTSET)
        processes.die_with_parent()
        rank = int(os.environ["RANK"])
        run_rank(job, rank, Channel(ranks[rank]), folder / "process-group")

    if job.case.world_size == 1:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
        process = multiprocessing.get_context("fork").Process(target=start_rank)
        process.start()
        # Not join(): it waits on a pipe, which the rank's own children hold open.
        _, status = os.waitpid(process.pid or 0, 0)
        channel.send("exited", rank=0, code=os.waitstatus_to_exitcode(status))
    else:
        logging.disable()  # The agent's account of a death would bury the rank's last output.
        try:
            elastic_launch(_torchrun_config(job, folder), start_rank)()
            channel.send("exited", rank=0, code=0)
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            channel.send("exited", rank=rank, code=failure.exitcode)
    while True:  # Orphans stay in this tree until the pytest process ends it.
        signal.pause()


def _torchrun_config(job: Job, folder: Path) -> LaunchConfig:
    """torchrun's agent, set to fork its ranks and to listen on nothing but loopback."""
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=job.case.world_size,
        run_id="hwbench",
        rdzv_backend="c10d",
        rdzv_endpoint=str(folder / "rendezvous"),
        rdzv_configs={"store_type": "file"},
        local_addr="127.0.0.1",
        max_restarts=0,
        start_method="fork",
    )
