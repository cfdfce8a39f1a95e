import fcntl
import importlib
import json
import os
import pkgutil
import shlex
import signal
import subprocess
import sys
import textwrap
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
import scipy.special  # noqa: F401 - pytester forgets a test's imports; NumPy loads only once
from hypothesis import settings

from pytest_hwbench import plugin
from pytest_hwbench.devices.cuda.cards import CARDS
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.simulator.gpus import SimulatedGpu, SimulatedGpus, parse_gpus

# After a run inside this process, pytester forgets the modules that the run imported. The next run
# would then mix two copies of the plugin's classes.
for module in pkgutil.iter_modules(plugin.__path__, f"{plugin.__name__}."):
    importlib.import_module(module.name)

settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("quick")
# A shell's background job ignores SIGINT, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

SLOW_FIXTURES = {"browser", "cuda_build", "engine", "outcomes", "project"}
UNRELATED_PLUGINS = ("anyio", "huggingface_hub", "hydra_pytest", "hypothesispytest", "platformdirs")

TINY = """
import itertools, os, time
import pytest
from pytest_hwbench import Layout, Shape, Training


def tiny(case, sleep=0.0, width=8, lr=0.05, ballast=0):
    import torch

    x = torch.randn(case.batch_size, 8)
    y = x.sum(dim=1, keepdim=True)
    model = torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.Linear(width, 1))
    model.ballast = torch.ones(ballast // 4)
    steps = itertools.count(1)

    def loss(model, batch):
        step = next(steps)
        time.sleep(sleep)
        value = torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])
{each_step}
        return value

    return Training(
        model=model,
        batches={batches},
        loss=loss,
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=lr),
    )


@pytest.mark.hwbench({marker})
def test_tiny(hwbench):
    result = hwbench(tiny, {arguments})
"""

FAKE_NEURON_MONITOR = """#!{python}
import itertools, json, sys, time

assert json.load(open(sys.argv[2]))["period"]
for tick in itertools.count():
    chip = {{"neuron_device_index": 0, "mem_ecc_corrected": tick * {errors}}}
    chip["sram_ecc_uncorrected"] = {uncorrected}
    print(json.dumps({{
        "neuron_runtime_data": [],
        "system_data": {{"neuron_hw_counters": {{"neuron_devices": [chip]}}}},
        "neuron_hardware_info": {{"neuron_device_type": "{kind}"}},
    }}), flush=True)
    time.sleep(0.1)
"""


def pytest_addoption(parser):
    parser.addoption("--skip-nothing", action="store_true", help="fail a test that is skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # These folders need an environment or a machine of their own.
    is_elsewhere = item.path.parent.name in ("xla", "gpu")
    if report.skipped and item.config.getoption("skip_nothing") and not is_elsewhere:
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report


def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")


class Project:
    """A user's folder, with pytest run in it as a real process."""

    def __init__(self, pytester):
        self.pytester = pytester
        self.path = pytester.path

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def benchmark(
        self,
        arguments="",
        *,
        marker="batch_size=4",
        each_step="",
        batches='itertools.repeat({"x": x, "y": y})',
        after="",
        name="test_tiny.py",
    ):
        """Write a tiny regression benchmark. `each_step` runs in its loss function."""
        each_step = textwrap.indent(textwrap.dedent(each_step), " " * 8)
        text = TINY.format(marker=marker, arguments=arguments, each_step=each_step, batches=batches)
        return self.write(name, text + textwrap.dedent(after))

    def run(self, *arguments, diagnose=False):
        """Profiling, watching and other plugins take seconds, and few tests are about them."""
        flags = [f"-pno:{name}" for name in ("cacheprovider", *UNRELATED_PLUGINS)]
        flags += [] if diagnose else ["--hw-no-diagnosis"]
        return self.pytester.runpytest_subprocess(
            *flags, "--hw-watch=0", "--hw-json=results.json", *arguments, timeout=600
        )

    def quick(self, *arguments, **how):
        return self.run("--hw-launches=1", "--hw-steps=5", *arguments, **how)

    @property
    def cases(self):
        return json.loads((self.path / "results.json").read_text())["cases"]

    def git(self, *arguments, cwd=None):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        command = ["git", *identity, "-c", "protocol.file.allow=always", *arguments]
        return subprocess.run(
            command, cwd=cwd or self.path, check=True, capture_output=True, text=True
        ).stdout

    def commit(self):
        self.git("init", "--initial-branch=main")
        self.write(".git/info/exclude", "results.json\nstd*\nrunpytest-*\n__pycache__\n.cache\n")
        self.git("add", "--all")
        self.git("commit", "--message=commit")

    def processes(self, *also):
        """The processes that were started from this folder, or those, and are still there."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            try:
                ours = any(map((entry / "cwd").readlink().is_relative_to, [self.path, *also]))
            except OSError:
                continue
            if ours and int(entry.name) != os.getpid():
                found.append(int(entry.name))
        return found


@pytest.fixture(autouse=True)
def _unknown_machine(monkeypatch, tmp_path_factory):
    """No test sees the range of speeds that other runs have shown this machine to have."""
    folder = tmp_path_factory.getbasetemp() / "machines" / os.urandom(8).hex()
    monkeypatch.setenv("HWBENCH_MACHINE_DIR", str(folder))


@pytest.fixture
def project(pytester, monkeypatch, tmp_path, request):
    monkeypatch.setenv("HWBENCH_LOCK_DIR", str(tmp_path / "locks"))
    cores = sorted(os.sched_getaffinity(0))
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        monkeypatch.delenv("PYTEST_XDIST_WORKER")
        # With lock folders of their own, tests that run at once would all take the same core.
        if "two_cores" not in request.fixturenames:
            os.sched_setaffinity(0, [cores[int(worker.removeprefix("gw")) % len(cores)]])
    yield Project(pytester)
    os.sched_setaffinity(0, cores)


@pytest.fixture
def outbox(project, monkeypatch, tmp_path):
    """A folder, at $OUTBOX, for messages from launches. Their other writes are private."""
    folder = tmp_path / "outbox"
    folder.mkdir()
    monkeypatch.setenv("OUTBOX", str(folder))
    monkeypatch.setenv("PYTEST_ADDOPTS", shlex.quote(f"--hw-writable={folder}"), prepend=" ")
    return folder


@pytest.fixture
def leftovers(project, monkeypatch, tmp_path):
    """List the processes, temporary files and locks that outlast a run by more than a moment."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))

    def is_held(lock):
        with lock.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def now():
        locks = filter(Path.is_file, (tmp_path / "locks").rglob("*"))
        return [*project.processes(scratch), *scratch.iterdir(), *filter(is_held, locks)]

    def find():
        deadline = time.monotonic() + 30
        while now() and time.monotonic() < deadline:
            time.sleep(0.1)
        return now()

    return find


@pytest.fixture
def two_cores():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPU cores")


@pytest.fixture
def gpus(monkeypatch, tmp_path_factory):
    """Have NVML report simulated cards, and return their UUIDs.

    A card is a name, or what --hw-simulate takes. None for the list is a driver that is not loaded.
    """

    def card(given):
        if not isinstance(given, str):
            return [given]
        if " " in given and given not in CARDS:
            return [SimulatedGpu(name=given, card=CARDS["NVIDIA A100-SXM4-40GB"])]
        return parse_gpus(given)

    def install(cards, cuda_version=99_000):
        machine = SimulatedGpus(
            [gpu for given in cards or () for gpu in card(given)],
            tmp_path_factory.mktemp("gpus"),
            cuda_version=0 if cards is None else cuda_version,
        )
        for name, value in machine.nvml_environ(os.environ).items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        return machine.uuids

    return install


@pytest.fixture
def trainium(monkeypatch, tmp_path):
    """Stand in for neuron-ls and neuron-monitor."""

    def install(chips=1, kind="trainium", errors=0, uncorrected=0, lnc=2):
        cores = 2 if kind == "trainium" else 8 // lnc
        gib = {"trainium": 32, "trainium3": 144}.get(kind, 96)
        listing = [
            {
                "neuron_device": chip,
                "cpu_affinity": "0-7",
                "nc_count": cores,
                "logical_neuroncore_config": 1 if kind == "trainium" else lnc,
                "memory_size": gib * 2**30,
                "neuroncore_ids": list(range(chip * cores, (chip + 1) * cores)),
            }
            for chip in range(chips)
        ]
        tools = {
            "neuron-ls": f"#!/bin/sh\necho '{json.dumps(listing)}'\nexit {0 if chips else 1}",
            "neuron-monitor": FAKE_NEURON_MONITOR.format(
                python=sys.executable, kind=kind, errors=errors, uncorrected=uncorrected
            ),
        }
        (tmp_path / "neuron").mkdir(exist_ok=True)
        for name, text in tools.items():
            (tmp_path / "neuron" / name).write_text(text)
            (tmp_path / "neuron" / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path / "neuron"), prepend=os.pathsep)
        monkeypatch.delenv("NEURON_RT_VISIBLE_CORES", raising=False)

    return install


@pytest.fixture(scope="session")
def measured():
    """Make a measurement from each launch's step time, and the machine's slowness during it."""

    def make(
        seconds,
        machine=None,
        *,
        id="test_a.py::test_a[cpu-fp32-ws1]",
        losses=(2.0, 1.5, 1.2, 1.0),
        memory_mib=1000,
        parameters=100,
        precision="fp32",
        scale="small",
        cpu="EPYC 7763",
        torch="2.14.1",
        threads=1,
        world_size=1,
        each_launch=None,
        **fields,
    ):
        launches = [
            {
                "seconds_to_first_step": 0.5,
                "warmup_seconds": [0.3, 0.1],
                "settled": True,
                "step_seconds": step if isinstance(step, list) else [step] * 20,
                "samples": 8 * (len(step) if isinstance(step, list) else 20),
                "peak_memory_bytes": memory_mib * 2**20,
                "losses": losses,
                "probes": dict.fromkeys(("compute", "memory", "dispatch"), 0.005 * slowness),
                **(each_launch or {}),
            }
            for step, slowness in zip(seconds, machine or [1] * len(seconds), strict=True)
        ]
        return Measurement(
            key={
                "id": id,
                "scale": scale,
                "data": "synthetic",
                "hardware": {"device": "cpu", "cpu": cpu},
            },
            settings={
                "device": "cpu",
                "precision": precision,
                "world_size": world_size,
                "batch_size": 8,
                "compile": False,
            },
            recorded_at=datetime(2026, 3, 12, tzinfo=UTC),
            commit="3f2a9c1",
            environment={
                "host": "runner",
                "kernel": "6.1",
                "devices": ["1"],
                "threads": threads,
                "stack": {"torch": torch},
            },
            work={
                "parameters": parameters,
                "trainable_parameters": parameters,
                "input_shapes": {"x": [8, 4]},
                "samples_per_step": 8,
            },
            launches=launches,
            **fields,
        )

    return make
