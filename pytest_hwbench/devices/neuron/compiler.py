"""Neuron's compiler: where it is found, its flags, its cores, and the locks in its cache."""

import fcntl
import os
import platform
import shlex
import shutil
import sys
import sysconfig
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from pytest_hwbench.cache import cache_folder
from pytest_hwbench.worker.protocol import Factory, Job

# As in AWS's training recipes, by the first word of a built-in factory's name.
_MODEL_TYPES = {
    **dict.fromkeys(("bert", "gpt2", "megatron", "vit"), "transformer"),
    **dict.fromkeys(("cifar", "mnist"), "cnn-training"),
}
# At a low priority, so that it gives way to the timed steps of other cases.
_UNPIN = (
    "import os, sys; os.sched_setaffinity(0, map(int, sys.argv[1].split(','))); os.nice(19); "
    "os.execv(sys.argv[2], sys.argv[2:])"
)


def set_variables(job: Job) -> None:
    """Name the cores, the caches and the compiler's settings, all of which are read on import."""
    first, last = job.devices[0], job.devices[-1]
    os.environ["NEURON_RT_VISIBLE_CORES"] = first if first == last else f"{first}-{last}"
    os.environ.pop("NEURON_RT_NUM_CORES", None)
    os.environ.setdefault("NEURON_COMPILE_CACHE_URL", str(cache_folder() / "neuron"))
    os.environ.setdefault("TORCH_NEURONX_NEFF_CACHE_DIR", str(cache_folder() / "neff"))
    os.environ.setdefault("TORCH_NEURONX_HLO_CACHE_DIR", str(cache_folder() / "hlo"))
    # It holds the caches' locks, and must be local. The usual one is not a launch's to write in.
    locks = Path(tempfile.gettempdir(), "neff-locks")
    os.environ.setdefault("TORCH_NEURONX_NEFF_LOCAL_CACHE_DIR", str(locks))
    # Forming the native flow's process group would move each rank off the cores that it was given.
    os.environ.setdefault("NEURON_NUMA_PIN", "0")
    # The compiler's default differs by release, and would turn fp32 into bf16 unseen.
    add_default_flag("--auto-cast", "none")
    put_tools_on_path()
    unpin_compiler()
    if job.command:  # Nothing else would import torch_neuronx for a script that doesn't.
        os.environ.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)


def put_tools_on_path() -> None:
    """Neuron's libraries run its programs by name, and the environment may not be activated."""
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path(), "/opt/aws/neuron/bin"]
    os.environ["PATH"] = os.pathsep.join(dict.fromkeys(folders))


def add_default_flag(name: str, value: str) -> None:
    flags = os.environ.get("NEURON_CC_FLAGS", "")
    if name not in (word.partition("=")[0] for word in flags.split()):
        os.environ["NEURON_CC_FLAGS"] = f"{flags} {name}={value}".strip()


def follow_recipe(factory: Factory | None) -> None:
    """Set up the XLA flow for a built-in workload, unless the user has chosen otherwise."""
    if factory is None or factory.module != "pytest_hwbench.workloads":
        return
    # Without functionalization, a split such as that of GPT-2's attention can give wrong values.
    os.environ.setdefault("XLA_DISABLE_FUNCTIONALIZATION", "0")
    if model_type := _MODEL_TYPES.get(factory.name.partition("_")[0]):
        add_default_flag("--model-type", model_type)


def unpin_compiler() -> None:
    """Have the compiler run on all the cores that the launch could use, and not on its rank's."""
    cores, compiler = os.environ.get("HWBENCH_UNPINNED_CORES"), shutil.which("neuronx-cc")
    if not cores or not compiler:
        return
    wrapper = Path(tempfile.mkdtemp(), "neuronx-cc")  # The launch's TMPDIR is removed with it.
    command = shlex.join([sys.executable, "-I", "-S", "-c", _UNPIN, cores, compiler])
    wrapper.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    wrapper.chmod(0o700)
    os.environ["PATH"] = os.pathsep.join([str(wrapper.parent), *os.get_exec_path()])


def guard_cache_locks() -> None:
    """Remove the locks of killed launches, and let later ones tell whether ours are stale.

    libneuronxla's lock is an empty file, which says nothing of its owner. So a rank writes its
    host's name in each that it takes, and holds a `flock` on it, which ends with the process.
    """
    for lock in Path(os.environ["NEURON_COMPILE_CACHE_URL"]).glob("*/*/*.lock"):
        _remove_if_stale(lock)
    try:
        cache = import_module("libneuronxla.neuron_cc_cache").CompileCacheFs
        acquire = cache.hlo_acquire_lock
    except (ImportError, AttributeError):
        return
    held: list[IO[str]] = []

    def acquire_and_sign(self: Any, graph: str) -> Any:
        lock = Path(f"{graph}.lock")
        _remove_if_stale(lock)  # Its owner may have been killed while this rank waited.
        if acquired := acquire(self, graph):
            for released in [file for file in held if not os.fstat(file.fileno()).st_nlink]:
                held.remove(released)
                released.close()
            with suppress(OSError):  # On a file system without flock, it stays unsigned.
                held.append(file := lock.open("r+"))
                fcntl.flock(file, fcntl.LOCK_EX)
                print(*_host_names(), file=file, flush=True)
        return acquired

    cache.hlo_acquire_lock = acquire_and_sign


def _remove_if_stale(lock: Path) -> None:
    with suppress(OSError), lock.open("r+", errors="replace") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Another host's flock may not be visible here.
        signed_here = set(file.read().split()).intersection(_host_names())
        if signed_here and os.path.samestat(os.fstat(file.fileno()), lock.stat()):
            lock.unlink()


def _host_names() -> list[str]:
    """The first outlasts a reboot, and the second a container."""
    return [platform.node(), Path("/proc/sys/kernel/random/boot_id").read_text().strip()]
