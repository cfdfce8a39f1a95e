"""Processes that a command has another program start, as srun has Slurm's daemon do.

They inherit the launch's variables, and neither its private files nor its place in the process
tree. So each enters the launch's files as it attaches, or is stopped before the job's code runs.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

OUTSIDERS = "outsiders"
"""The folder, in the launch's, that has a file named after each one's process id."""
OTHER_HOST = (
    "hwbench stopped a process that the command started on another host, where your files are not "
    "protected. To run on several nodes, name them with --hw-hosts: the command is then started "
    "once on each"
)

_ADOPTED_VARIABLE = "HWBENCH_ADOPTED"
_WRAPPERS = ("env", "uv", "numactl", "taskset")


def machine_id() -> str:
    """The same for the processes that can see each other's ids."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()} {os.uname().nodename}"


def descends_from(launch: dict[str, Any]) -> bool:
    """Whether this process comes from the launch's keeper, or from a process that has joined it."""
    roots = (launch["keeper"], int(os.environ.get(_ADOPTED_VARIABLE, -1)))
    pid = os.getpid()
    try:
        while pid and pid not in roots:
            pid = _parent_of(pid)
    except OSError:
        return False  # An ancestor has just ended, and joining twice does no harm.
    return bool(pid) and launch["machine"] == machine_id()


def adopt(launch: dict[str, Any]) -> None:
    from pytest_hwbench.worker.protocol import JOB_FILE, Job

    if launch["machine"] != machine_id():
        _stop(OTHER_HOST)
    folder = Path(launch["folder"])
    try:
        view = Job.from_json((folder / JOB_FILE).read_bytes()).view
        assert view
        (folder / OUTSIDERS / str(os.getpid())).touch()
        view.join(launch["keeper"])
    except OSError as error:
        _stop(f"hwbench stopped a process that can't be given private files: {error}")
    os.environ[_ADOPTED_VARIABLE] = str(os.getpid())


def living(folder: Path) -> set[int]:
    """Those that have joined the launch in a folder and are still there, with their children."""
    from pytest_hwbench.worker.processes import Tree

    found = set()
    for file in (folder / OUTSIDERS).iterdir():
        with suppress(OSError):
            # Its id may have gone to another process since.
            if bytes(folder) in Path(f"/proc/{file.name}/environ").read_bytes():
                found |= {int(file.name), *Tree(int(file.name)).descendants()}
    return found


def end(folder: Path) -> None:
    import signal

    from pytest_hwbench.worker.processes import send

    send(living(folder), signal.SIGKILL)


def was_stopped_elsewhere(output: str) -> bool:
    """Whether a task could not start for want of its prolog, or said it was on another host."""
    return OTHER_HOST in output or ("hwbench-task-prolog" in output and "No such file" in output)


def guard_slurm_tasks(folder: Path) -> None:
    """Have Slurm ask before each task. On another host the file is missing, and the task fails."""
    import shlex

    guard = folder / "hwbench-task-prolog"
    code = f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"
    words = [sys.executable, "-I", "-S", "-c", code, str(os.getpid()), machine_id()]
    then = shlex.quote(os.environ.get("SLURM_TASK_PROLOG") or "true")
    guard.write_text(f"#!/bin/sh\n{shlex.join(words)} && exec {then}\n")
    guard.chmod(0o700)
    os.environ["SLURM_TASK_PROLOG"] = str(guard)


def _check_slurm_task(keeper: int, machine: str) -> None:
    """Only a Python attaches. A shell that ran before it could already have removed a file."""
    import shutil

    if machine != machine_id():
        _stop(OTHER_HOST)
    for words in _commands_below(keeper):
        if Path(words[0]).name != "srun":
            continue
        found = [shutil.which(word) for word in words[1:] if not word.startswith("-")]
        programs = [Path(x) for x in found if x and Path(x).name not in _WRAPPERS]
        if programs and not _is_python(programs[0]):
            _stop(
                f"hwbench stopped `srun {programs[0].name}`, since only a Python program can be "
                "given private files there. Put srun directly before python or torchrun"
            )


def _commands_below(root: int) -> list[list[str]]:
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            pid = int(entry.name)
            while pid not in (0, root):
                pid = _parent_of(pid)
            if pid:
                found.append(os.fsdecode((entry / "cmdline").read_bytes()).split("\0"))
        except OSError:
            continue
    return found


def _is_python(program: Path) -> bool:
    with program.open("rb") as file:
        first_line = file.readline(256)
    return program.name.startswith("python") or (
        first_line[:2] == b"#!" and b"python" in first_line
    )


def _parent_of(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _stop(reason: str) -> NoReturn:
    # Slurm shows what a task's prolog prints after the word `print`.
    print(f"print {reason}" if __name__ == "__main__" else reason, flush=True)
    os._exit(1)


if __name__ == "__main__":
    _check_slurm_task(int(sys.argv[1]), sys.argv[2])
