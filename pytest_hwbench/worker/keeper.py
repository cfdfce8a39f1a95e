"""The root of a factory's launch: it starts the ranks and reports the first to exit."""

import importlib
import logging
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path
from typing import Any

from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from pytest_hwbench.worker import processes
from pytest_hwbench.worker.private.places import COMPILE_CACHES
from pytest_hwbench.worker.protocol import Channel, Exited, Failed, Job, Started, free_port
from pytest_hwbench.worker.rank import run_rank

_LONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


def keep(job: Job, descriptors: list[int], start: Path) -> None:
    """Run a launch. The descriptors are its output, the keeper's channel and each rank's."""
    output, own, *ranks = descriptors
    os.dup2(output, 1)
    os.dup2(output, 2)
    processes.adopt_orphans()
    processes.die_with_parent()
    channel = Channel(own)
    channel.send(Started(pid=os.getpid()))
    folder = Path(job.folder)
    os.environ["TMPDIR"] = tempfile.tempdir = job.folder
    os.chdir(start if job.view else folder)  # A mirror is made anew for each launch.
    if job.view:
        job.view.enter(folder / ".view")
        importlib.invalidate_caches()
    if job.whole:
        os.environ.update({name: str(folder / "compiled") for name in COMPILE_CACHES})
    traits = job.case.traits
    # Libraries take a GPU that they can see. So does torchrun's agent if NVML has lost a card,
    # and its forks then can't use any.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["HWBENCH_UNPINNED_CORES"] = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    if job.host_cores:
        os.sched_setaffinity(0, job.host_cores)
    if job.rendezvous is None:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        if traits.port_variable:
            os.environ[traits.port_variable] = f"127.0.0.1:{free_port()}"

    def start_rank() -> None:
        os.close(own)
        if traits.visible_variable:
            os.environ[traits.visible_variable] = ",".join(job.devices)
        logging.disable(logging.NOTSET)
        processes.die_with_parent()
        rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
        if share := len(job.host_cores) // job.case.local_world_size:
            os.sched_setaffinity(0, job.host_cores[local_rank * share :][:share])
        url = "env://" if job.rendezvous else (folder / "process-group").as_uri()
        run_rank(job, rank, Channel(ranks[local_rank]), url)

    if job.case.world_size == 1 or job.runs_alone:
        sizes = {"WORLD_SIZE": job.case.world_size, "LOCAL_WORLD_SIZE": job.case.local_world_size}
        os.environ.update(_LONE_RANK | {name: str(size) for name, size in sizes.items()})
        process = multiprocessing.get_context("fork").Process(target=start_rank)
        process.start()
        # Not join(): it waits on a pipe, which the rank's own children hold open.
        _, status = os.waitpid(process.pid or 0, 0)
        channel.send(Exited(rank=0, code=os.waitstatus_to_exitcode(status)))
    else:
        logging.disable()  # The agent's account of a death would bury the rank's last output.
        try:
            elastic_launch(_torchrun_config(job, folder), start_rank)()
            channel.send(Exited(rank=job.node * job.case.local_world_size, code=0))
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            channel.send(Exited(rank=rank, code=failure.exitcode))
        except Exception as error:
            channel.send(Failed(message=f"the ranks did not meet: {error}", crowded=False))
    while True:  # Orphans stay in this tree until the pytest process ends it.
        signal.pause()


def _torchrun_config(job: Job, folder: Path) -> LaunchConfig:
    """torchrun's agent, set to fork its ranks."""
    meeting: dict[str, Any]
    if job.rendezvous:
        # Not the c10d rendezvous, which unpickles what it reads from the network.
        meeting = {
            "rdzv_backend": "static",
            "rdzv_endpoint": job.rendezvous,
            "rdzv_configs": {"rank": job.node},
        }
    else:
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        meeting = {
            "rdzv_backend": "c10d",
            "rdzv_endpoint": str(folder / "rendezvous"),
            "rdzv_configs": {"store_type": "file"},
            "local_addr": "127.0.0.1",
        }
    return LaunchConfig(
        min_nodes=job.case.nodes,
        max_nodes=job.case.nodes,
        nproc_per_node=job.case.local_world_size,
        run_id="hwbench",
        max_restarts=0,
        start_method="fork",
        **meeting,
    )
