"""Say what is here, what will run, and what would fail or spoil a measurement."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal

from pytest_hwbench.cli.workspace import as_python_m
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.hardware.leases import lock_folder
from pytest_hwbench.hardware.machine import Machine
from pytest_hwbench.hardware.readings import Reading
from pytest_hwbench.hardware.telemetry import Monitor
from pytest_hwbench.plugin import inventory
from pytest_hwbench.records.measurement import POWER_CAP
from pytest_hwbench.registry.devices import drivers
from pytest_hwbench.reports.wording import plural
from pytest_hwbench.worker.private import landlock
from pytest_hwbench.workspace.protection import protection
from pytest_hwbench.workspace.side import Interpreter

_LIBRARIES = ("torchvision", "transformers", "datasets", "deepspeed", "torch-xla", "torch-neuronx")
_TORCH_TIMEOUT_SECONDS = 300

Finding = tuple[Literal["found", "warning", "PROBLEM"], str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="the benchmarks (default: ./benchmarks, if any)"
    )


def run(arguments: argparse.Namespace) -> int:
    machine = Machine()
    paths = arguments.paths or (["benchmarks"] if Path("benchmarks").is_dir() else [])
    sections = {
        "Host": _host(machine),
        "Private files": _private_files(),
        "Accelerators": _accelerators(machine),
        "Software": _software(machine),
        **({"Cases": _cases(paths)} if paths else {}),
    }
    problems = 0
    for title, findings in sections.items():
        print(title)
        for kind, text in findings:
            print(f"  {text}" if kind == "found" else f"  {kind}: {text}", flush=True)
            problems += kind == "PROBLEM"
    print(plural(problems, "problem"))
    return 1 if problems else 0


def _host(machine: Machine) -> Iterator[Finding]:
    pool = machine.cores
    cores = len(pool.ids)
    yield "found", f"{machine.cpu_model}, {plural(cores, 'core')}, {pool.memory_bytes >> 30} GiB"
    if (load := os.getloadavg()[0]) > max(1, (os.cpu_count() or 1) / 2):
        yield "warning", f"the load average is {load:.1f}; stop other work, or use --compare-ref"
    with suppress(OSError):
        governor = Path("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor").read_text().strip()
        if governor != "performance":
            cure = "run `cpupower frequency-set -g performance`"
            yield "warning", f"the {governor} governor varies the CPU's clock; {cure}"
    folder = next(path for path in [lock_folder(), *lock_folder().parents] if path.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        cure = "set HWBENCH_LOCK_DIR to a folder that all users of this host can write"
        yield "PROBLEM", f"devices can't be locked in {lock_folder()}; {cure}"


def _private_files() -> Iterator[Finding]:
    temporary = tempfile.gettempdir()
    try:
        found = protection(Interpreter.here().project)
    except HwbenchError as error:
        yield "PROBLEM", str(error)
        return
    lack = f"overlays don't work here ({found.why_no_overlay})"
    if found.method == "overlay":
        yield "found", "overlays: a launch can write by any path, and your files stay as they are"
    elif found.method == "landlock":
        yield "found", f"Landlock and a mirror of the project, since {lack}"
        yield (
            "found",
            "relative writes are private, and others fail unless --hw-writable names them",
        )
        if landlock.version() < landlock.TRUNCATION_VERSION:
            yield "warning", "before Linux 6.2, Landlock can't stop a job from truncating a file"
    else:
        cure = "allow user namespaces, or use Linux 5.13 or later with Landlock turned on"
        yield "warning", f"no protection: {lack}, nor Landlock; {cure}"
        yield "warning", "a script is not run until --hw-writable says where it may write"
    free = shutil.disk_usage(temporary).free / 2**30
    yield "found", f"what a launch writes is kept in {temporary}, which has {free:,.1f} GiB free"


def _accelerators(machine: Machine) -> Iterator[Finding]:
    for backend, driver in drivers().items():
        (found, problem), vendor = machine.accelerators(backend), driver.vendor
        if not found:
            if driver.loaded_file and Path(driver.loaded_file).exists():
                cure = "check the visible devices, then reload the driver or reboot"
                yield "PROBLEM", f"the {vendor} driver is loaded, but {problem}; {cure}"
            else:
                yield "found", f"no {vendor} device: {problem or 'the driver lists none'}"
            continue
        for (name, memory), count in Counter((x.name, x.memory_bytes) for x in found).items():
            devices = f"{count} {driver.unit.format(name)}"
            yield "found", f"{devices}, {memory / 2**30:.0f} GiB, driver {found[0].driver}"
        with closing(Monitor(driver, [each.id for each in found])) as monitor:
            for readings in monitor.readings(time.monotonic()).values():
                yield from _state(readings[-1])
        if driver.doctor:
            yield from resolve_name(driver.doctor)(found)


def _state(reading: Reading) -> Iterator[Finding]:
    device = f"device {reading.device}"
    if reading.pids:
        cure = "wait for it to end, or leave the device out of the visible ones"
        yield (
            "PROBLEM",
            f"{device} is busy with process {', '.join(map(str, reading.pids))}; {cure}",
        )
    if reasons := [reason for reason in reading.throttle_reasons if reason != POWER_CAP]:
        yield (
            "PROBLEM",
            f"{device} is throttled ({', '.join(reasons)}); check its cooling and power",
        )
    if reading.ecc_errors:
        yield "warning", f"{device} has had {reading.ecc_errors} ECC errors; have it checked"


def _software(machine: Machine) -> Iterator[Finding]:
    found = json.dumps({name: machine.accelerators(name)[0] for name in drivers()}, default=vars)
    command = [sys.executable, "-P", "-m", "pytest_hwbench.worker.checkup", found]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=_TORCH_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        yield "PROBLEM", f"importing torch took over {_TORCH_TIMEOUT_SECONDS} s; reinstall it"
        return
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        yield (
            "PROBLEM",
            f"torch can't be imported ({cause}); pytest-hwbench's `torch` extra brings it",
        )
        return
    torch = json.loads(done.stdout.splitlines()[-1])
    others = {name: x.version for name in _LIBRARIES for x in metadata.distributions(name=name)}
    versions = {"Python": sys.version.split()[0], "torch": torch["torch"], **others}
    yield "found", ", ".join(f"{name} {version}" for name, version in versions.items())
    yield from (("PROBLEM", problem) for problem in torch["problems"])


def _cases(paths: list[str]) -> Iterator[Finding]:
    try:
        cases = inventory.collect(as_python_m(), paths).values()
    except HwbenchError as error:
        yield "PROBLEM", str(error)
        return
    for (device, absent), count in Counter((x.device, x.absent) for x in cases).items():
        fate = f"won't run: {absent}" if absent else "will run"
        yield "found", f"{plural(count, f'{device} case')} {fate}"
    if all(case.absent for case in cases):
        yield "warning", "no case will run here; add this machine's device to a marker"
