"""Trainium, against stand-ins for Neuron's tools and for torch_neuronx."""

import os
import sys

import pytest

from pytest_hwbench import Case, HwbenchError, Layout
from pytest_hwbench.devices.neuron import doctor
from pytest_hwbench.devices.neuron import driver as neuron
from pytest_hwbench.hardware.leases import lease
from pytest_hwbench.hardware.machine import AbsentHardware, Machine
from pytest_hwbench.worker.protocol import Job


@pytest.mark.parametrize(
    ("kind", "lnc", "device", "cores", "gib", "tflops"),
    [
        ("trainium", 1, "trn1", 32, 16, 95),
        ("trainium2", 2, "trn2", 64, 24, 166.75),
        ("trainium2", 1, "trn2", 128, 12, 83.375),
        ("trainium3", 2, "trn3", 64, 36, 167.75),
    ],
)
def test_cores_are_found(trainium, kind, lnc, device, cores, gib, tflops):
    trainium(16, kind, lnc=lnc)
    assert Machine().pool_for(Case(device=device, world_size=cores))
    pool = Machine().pool(device, cores)
    assert (len(pool.ids), pool.memory_bytes) == (cores, gib * 2**30)
    assert pool.card.peak_flops("bf16") == tflops * 1e12


@pytest.mark.parametrize(
    ("chips", "kind", "visible", "case", "reason"),
    [
        (0, "trainium", None, Case(device="trn1"), "neuron-ls found no device"),
        (1, "inferentia2", None, Case(device="neuron"), "can't train"),
        (1, "trainium", None, Case(device="trn2"), "has Trainium"),
        (1, "trainium", None, Case(device="trn1", world_size=8), "only 2 Trainium cores"),
        (
            4,
            "trainium",
            None,
            Case(device="neuron", world_size=4),
            "trn1 runs only 1, 2, 8, 32 ranks",
        ),
        (1, "trainium2", None, Case(device="trn2", world_size=2), "only 1, 4, 16, 64 ranks"),
        (1, "trainium", None, Case(device="neuron", layout=Layout(zero=3)), "only ZeRO 0 and 1"),
        (4, "trainium", "1-2", Case(device="trn1", world_size=2), "starts at a multiple of 2"),
        (1, "trainium", "all", Case(device="trn1"), "is not like 0-7"),
    ],
)
def test_absent_cores_have_a_reason(trainium, monkeypatch, chips, kind, visible, case, reason):
    trainium(chips, kind)
    if visible:
        monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", visible)
    with pytest.raises(AbsentHardware, match=reason):
        Machine().pool_for(case)


def test_a_lease_starts_at_a_multiple_of_its_size(trainium, monkeypatch, tmp_path):
    monkeypatch.setenv("HWBENCH_LOCK_DIR", str(tmp_path))
    trainium(8)
    pool = Machine().pool("trn1", 16)
    with (
        lease(pool, 1, pytest.fail) as one,
        lease(pool, 2, pytest.fail) as two,
        lease(pool, 8, pytest.fail) as eight,
    ):
        assert (one, two, eight) == (("0",), ("2", "3"), tuple(map(str, range(8, 16))))


def test_a_chips_errors_count_once_and_a_process_only_where_it_works():
    cores = {"0": {"neuroncore_utilization": 0}, "1": {"neuroncore_utilization": 80.5}}
    chip = {"neuron_device_index": 0, "mem_ecc_corrected": 2, "sram_ecc_uncorrected": 1}
    report = {
        "neuron_runtime_data": [
            {"pid": 7, "report": {"neuroncore_counters": {"neuroncores_in_use": cores}}}
        ],
        "system_data": {"neuron_hw_counters": {"neuron_devices": [chip]}},
    }
    found = neuron.readings(report, {"0": 0, "1": 0})
    assert [(each.ecc_errors, each.pids) for each in found] == [(3, []), (None, [7])]


@pytest.fixture
def open_native(monkeypatch):
    from pytest_hwbench.devices.neuron import flows

    monkeypatch.setattr(os, "environ", {"NEURON_CC_FLAGS": "-O1"})
    monkeypatch.setattr(flows, "find_spec", lambda name: None)
    job = Job(case=Case(device="trn2", world_size=4), factory=None, devices=("4", "5", "6", "7"))
    return lambda: flows.open_flow(job)


def test_the_placeholder_package_is_named_with_its_cure(open_native, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_neuronx", None)
    with pytest.raises(HwbenchError, match=r"placeholder.*AWS's index"):
        open_native()


@pytest.mark.parametrize(
    ("versions", "python", "problem"),
    [
        ({}, "3.13.1", None),
        ({}, "3.11.9", "needs Python 3.12 to 3.14"),
        ({"torch": "2.11.0"}, "3.13.1", "needs torch 2.14"),
        ({"torch-neuronx": "2.9.0.2"}, "3.13.1", "is the XLA flow"),
    ],
)
def test_the_doctor_checks_the_native_flow(trainium, monkeypatch, versions, python, problem):
    trainium(1, "trainium2")
    sound = {"torch": "2.14.0", "torch-neuronx": "2.14.3.0", "neuronx-cc": "2.28"}
    monkeypatch.setattr(doctor, "_version", (sound | versions).get)
    monkeypatch.setattr(doctor.platform, "python_version", lambda: python)
    found = [text for _, text in doctor.findings(Machine().accelerators("neuron")[0])]
    assert [problem in text for text in found] == [True] * bool(problem)
