"""The XLA flow's set-up on Trainium, with stand-ins for torch-xla and Neuron's libraries."""

import os
import platform
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from pytest_hwbench import Case
from pytest_hwbench.hardware.machine import Machine
from pytest_hwbench.records.measurement import Environment
from pytest_hwbench.worker.protocol import Factory, Job


@pytest.fixture
def neuron(monkeypatch, tmp_path):
    """`open` gives the real XLA back end, in an environment that was not activated."""
    from pytest_hwbench.devices.neuron import flows

    class Cache:
        def hlo_acquire_lock(self, graph):
            try:
                Path(f"{graph}.lock").touch(exist_ok=False)
            except FileExistsError:
                return False
            return True

    xla = MagicMock()
    xla.runtime.device_type.return_value = "NEURON"
    xla.device.return_value.type = "xla"
    modules = {
        "torch_xla": xla,
        "torch_xla.core": xla.core,
        "torch_xla.core.xla_model": xla.core.xla_model,
        "torch_xla._internal": xla._internal,
        "torch_xla.debug": xla.debug,
        "torch_neuronx": SimpleNamespace(),
        "libneuronxla.neuron_cc_cache": SimpleNamespace(CompileCacheFs=Cache),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(flows, "find_spec", lambda name: xla)
    monkeypatch.setattr(os, "environ", {"PATH": os.defpath})
    os.environ["NEURON_COMPILE_CACHE_URL"] = str(tmp_path / "cache")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path / "the venv" / name))

    def open_backend(name="mine", module="test_mine"):
        factory = Factory(module=module, name=name, file="")
        return flows.open_flow(Job(case=Case(device="trn1"), factory=factory, devices=("0",)))

    yield SimpleNamespace(open=open_backend, xm=xla.core.xla_model, cache=Cache())
    sys.modules.pop("pytest_hwbench.devices.xla.backend", None)


@pytest.mark.parametrize(("reported", "peak"), [(-1, None), (4096, 4096)])
def test_an_unknown_peak_is_not_a_number(neuron, reported, peak):
    neuron.xm.get_memory_info.return_value = {"peak_bytes_used": reported}
    assert neuron.open().peak_memory_bytes() == peak


@pytest.mark.parametrize("told", [True, False])
@pytest.mark.usefixtures("two_cores")
def test_the_environments_compiler_is_found_and_gets_every_core(neuron, tmp_path, told):
    compiler = tmp_path / "the venv/scripts/neuronx-cc"
    compiler.parent.mkdir(parents=True)
    compiler.write_text('#!/bin/sh\necho "$1"; nproc')
    compiler.chmod(0o755)
    cores = os.sched_getaffinity(0)
    if told:
        os.environ["HWBENCH_UNPINNED_CORES"] = ",".join(map(str, cores))
    os.sched_setaffinity(0, [min(cores)])
    try:
        neuron.open()
        output = subprocess.check_output(["neuronx-cc", "a $b"], env=os.environ, text=True)
        assert os.sched_getaffinity(0) == {min(cores)}
    finally:
        os.sched_setaffinity(0, cores)
    assert output.splitlines() == ["a $b", str(len(cores) if told else 1)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_only_a_killed_launchs_locks_are_removed(neuron, tmp_path):
    def graph(name):
        folder = tmp_path / "cache/neuronxcc-2.24" / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder / "model.hlo_module.pb"

    def locked():
        return {path.parent.name for path in tmp_path.rglob("*.lock")}

    def start_compiling(name):
        if (pid := os.fork()) == 0:
            try:
                neuron.open()
                neuron.cache.hlo_acquire_lock(graph(name))
                os.kill(os.getpid(), signal.SIGSTOP)
            finally:
                os._exit(1)
        os.waitpid(pid, os.WUNTRACED)
        return pid

    def kill(pid):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)

    neuron.cache.hlo_acquire_lock(graph("another program"))
    Path(f"{graph('another host')}.lock").write_text("elsewhere 1234\n")
    running = start_compiling("running")
    try:
        kill(start_compiling("killed"))
        assert "killed" in locked()
        neuron.open()
        assert locked() == {"another program", "another host", "running"}
        assert not neuron.cache.hlo_acquire_lock(graph("running"))
    finally:
        kill(running)
    assert neuron.cache.hlo_acquire_lock(graph("running"))


@pytest.mark.parametrize(
    ("name", "given", "flags", "functionalization"),
    [
        ("gpt2_clm", {}, "--auto-cast=none --model-type=transformer", "0"),
        ("vit_food101_evaluation", {}, "--auto-cast=none --model-type=transformer", "0"),
        ("cifar_resnet50", {}, "--auto-cast=none --model-type=cnn-training", "0"),
        (
            "bert_ner",
            {"NEURON_CC_FLAGS": "--model-type generic", "XLA_DISABLE_FUNCTIONALIZATION": "1"},
            "--model-type generic --auto-cast=none",
            "1",
        ),
        ("gpt2_of_my_own", {}, "--auto-cast=none", "unset"),
    ],
)
def test_built_in_workloads_follow_the_recipes(neuron, name, given, flags, functionalization):
    from pytest_hwbench import workloads
    from pytest_hwbench.worker import stack

    os.environ.update(given)
    backend = neuron.open(name, workloads.__name__ if name in workloads.__all__ else "mine")
    assert stack.describe_variables()["NEURON_CC_FLAGS"] == flags
    assert (
        stack.describe_loaded(backend).stack["XLA_DISABLE_FUNCTIONALIZATION"] == functionalization
    )


def test_a_variable_that_a_baseline_did_not_record_is_no_change(monkeypatch):
    from pytest_hwbench.worker import stack

    name = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
    gpu = SimpleNamespace(settings=(name,), versions=dict)

    def recorded(without=None):
        found = {"stack": stack.describe_loaded(gpu).stack, "variables": stack.describe_variables()}
        found = {key: {k: v for k, v in x.items() if k != without} for key, x in found.items()}
        return Environment(host="a", kernel="6", devices=["0"], threads=1, **found)

    monkeypatch.delenv(name, raising=False)
    unset = recorded()
    monkeypatch.setenv(name, "1")
    assert list(map(str, recorded().differences_since(unset, on_cpu=False))) == [
        f"{name} unset -> 1"
    ]
    assert recorded().differences_since(recorded(without=name), on_cpu=False) == []


def test_doctor_names_what_the_xla_flow_lacks(trainium, monkeypatch, tmp_path):
    from pytest_hwbench.devices.neuron import doctor

    trainium()
    machine = Machine()
    monkeypatch.setenv("NEURON_COMPILE_CACHE_URL", str(tmp_path / "cache"))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))

    def findings(python, glibc, islpy):
        versions = {"neuronx_cc": "2.24.5133.0+58f8de22", "torch_xla": "2.9.0", "islpy": islpy}
        for name, version in versions.items():
            (folder := tmp_path / islpy / f"{name}-{version}.dist-info").mkdir(parents=True)
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path / islpy)
        monkeypatch.setattr(platform, "python_version", lambda: python)
        monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
        return [
            f"{kind}: {text}" for kind, text in doctor.findings(machine.accelerators("neuron")[0])
        ]

    (lock := tmp_path / "cache/neuronxcc/MODULE_1/model.hlo_module.pb.lock").parent.mkdir(
        parents=True
    )
    lock.touch()
    pytest.LineMatcher(findings("3.13.1", "2.34", "2026.2.1")).fnmatch_lines(
        [
            "PROBLEM: islpy 2026.2.1 *'islpy<2026.2'*",
            f"warning: *{lock}*",
            "PROBLEM: *Python 3.12 or older, and this is 3.13.1",
            "PROBLEM: *glibc 2.35, and this is 2.34*",
            "warning: Python's headers are missing*",
        ]
    )
    lock.unlink()
    (tmp_path / "Python.h").touch()
    assert findings("3.12.3", "2.39", "2026.1") == []
