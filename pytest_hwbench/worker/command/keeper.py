"""The root of a command's process tree: it starts the command, and reports its end.

    python boot.py IMPORTS pytest_hwbench.worker.command.keeper DESCRIPTOR FOLDER

boot.py has entered the launch's private files, which the command inherits. When the connection to
the host closes, which also happens if the host is killed, this ends all that is left.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

from pytest_hwbench.worker import processes
from pytest_hwbench.worker.command import attach, outsiders
from pytest_hwbench.worker.private.places import COMPILE_CACHES
from pytest_hwbench.worker.protocol import (
    JOB_FILE,
    Channel,
    Exited,
    Failed,
    Job,
    Started,
    free_port,
)

_LOOK_SECONDS = 0.02
_DAEMON_LOOKS = 25


def main() -> None:
    channel, folder = Channel(int(sys.argv[1])), Path(sys.argv[2])
    job = Job.from_json((folder / JOB_FILE).read_bytes())
    processes.adopt_orphans()
    threading.Thread(target=_end_with_host, args=[channel, folder], daemon=True).start()
    words = _words(job)
    _set_variables(job)
    channel.send(Started(pid=os.getpid()))
    try:
        command = subprocess.Popen(words)
    except OSError as error:
        channel.send(Failed(message=_why_not_started(words[0], error), crowded=False))
    else:
        # The host looks at who reads the command's input, which this process must not keep open.
        os.close(0)
        _wait_for_all(command.pid, channel)
    while True:
        signal.pause()


def _end_with_host(channel: Channel, folder: Path) -> None:
    with suppress(OSError, ValueError):
        channel.next_turn()  # No order ever comes.
    with suppress(OSError):
        outsiders.end(folder)
    processes.Tree(os.getpid()).end_descendants()
    os._exit(0)


def _wait_for_all(command: int, channel: Channel) -> None:
    """A command that succeeds may leave a process to finish its work, such as a last upload."""
    pid, status = os.wait()
    while pid != command:
        pid, status = os.wait()
    if not status:
        _wait_for_the_rest()
    channel.send(Exited(rank=0, code=os.waitstatus_to_exitcode(status)))


def _wait_for_the_rest() -> None:
    """A daemon, which has left the session and only sleeps, is no part of the job."""
    tree, last_seen, quiet_looks = processes.Tree(os.getpid()), None, 0
    while quiet_looks < _DAEMON_LOOKS and (left := tree.descendants()):
        seen = {pid: _ticks_of_sleeping_daemon(pid) for pid in left}
        is_quiet = seen == last_seen and None not in seen.values()
        last_seen, quiet_looks = seen, (quiet_looks + 1) * is_quiet
        time.sleep(_LOOK_SECONDS)


def _ticks_of_sleeping_daemon(pid: int) -> int | None:
    """The CPU time that it has used, or None if it is not one."""
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        if fields[0] == b"S" and int(fields[3]) != os.getsid(0):
            return int(fields[11]) + int(fields[12])
    return None


def _why_not_started(program: str, error: OSError) -> str:
    if not isinstance(error, FileNotFoundError):
        return f"can't run {program}: {error.strerror}. Is it executable, with a #! line?"
    if Path(program).is_file() and "/" in program:
        return f"can't run {program}: the interpreter in its #! line was not found"
    cure = f" To run the file of that name, type ./{program}" if Path(program).is_file() else ""
    return f"the command {shlex.quote(program)} was not found.{cure}"


def _words(job: Job) -> list[str]:
    command, case = job.command, job.case
    assert command
    if not command.bare:
        return command.words
    if not command.starts_ranks or job.runs_alone:
        return [sys.executable, *command.words]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={case.nodes}"]
    if not job.rendezvous:
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [*torchrun, f"--nproc-per-node={case.local_world_size}", *command.words]


def _set_variables(job: Job) -> None:
    environ, traits, folder = os.environ, job.case.traits, Path(job.folder)
    assert job.command
    environ["TMPDIR"] = job.folder
    environ.update({name: str(folder / "compiled") for name in COMPILE_CACHES})
    environ["HWBENCH_UNPINNED_CORES"] = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    environ["CUDA_VISIBLE_DEVICES"] = ""  # Libraries take any GPU that they can see.
    if traits.visible_variable:
        environ[traits.visible_variable] = ",".join(job.devices)
    if traits.sets_variables:
        resolve_name(traits.sets_variables)(job)
    if cores := job.cores:
        os.sched_setaffinity(0, cores)
    if job.rendezvous:
        # torchrun takes the default of each option from such a variable.
        host, _, port = job.rendezvous.rpartition(":")
        meeting = {"MASTER_ADDR": host, "MASTER_PORT": port, "NODE_RANK": str(job.node)}
        environ.update(meeting | {f"PET_{name}": value for name, value in meeting.items()})
    else:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            environ.setdefault(name, "lo")
        if traits.port_variable:
            environ[traits.port_variable] = f"127.0.0.1:{free_port()}"
    if job.runs_alone and job.command.starts_ranks:
        size, local_size = str(job.case.world_size), str(job.case.local_world_size)
        environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=size, LOCAL_WORLD_SIZE=local_size)
        environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    launch = {
        "folder": job.folder,
        "keeper": os.getpid(),
        "machine": outsiders.machine_id(),
        "seed": job.case.seed,
        "sampled": job.sampled,
    }
    environ[attach.VARIABLE] = json.dumps(launch)
    outsiders.guard_slurm_tasks(folder)


if __name__ == "__main__":
    main()
