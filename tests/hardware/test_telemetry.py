import time
from contextlib import closing

import pytest

from pytest_hwbench.hardware.readings import Reading
from pytest_hwbench.hardware.telemetry import Monitor, summarize
from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.records.measurement import Telemetry
from pytest_hwbench.registry.devices import drivers
from pytest_hwbench.reports.explanation import explain
from pytest_hwbench.verdict import judge
from pytest_hwbench.verdict.sampling import Sampling, unfit_for_baseline


def watch(backend, devices, launches=1):
    with closing(Monitor(drivers()[backend], devices)) as monitor:
        while len(monitor.readings(0)) < len(devices):
            pass
        start = time.monotonic()
        return monitor.summarize([(start, start + 0.4)], ours={11}, ranks=launches)


@pytest.mark.parametrize("driver", ["", ":old_nvml"])
def test_gpus_are_watched_through_nvml(gpus, driver):
    uuids = gpus([f"t4{driver}", "t4:throttled:taken_gib=1"])
    seen = watch("cuda", uuids, launches=0)
    assert (seen.clock_mhz, seen.lowest_clock_mhz, seen.power_watts) == (1238.5, 1077, 250)
    assert seen.energy_joules == pytest.approx(2 * 250 * 0.4, rel=0.3)
    assert (seen.highest_celsius, seen.throttle_reasons) == (90, ["thermal"])
    assert (seen.ecc_errors, seen.other_processes, seen.lost) == (0, 1, False)


def test_a_mig_slice_has_the_readings_of_its_card(gpus):
    _, part = gpus(["a100:mig=1:throttled"])
    assert watch("cuda", [part]).throttle_reasons == ["thermal"]


def test_trainium_is_watched_through_neuron_monitor(trainium):
    trainium(errors=1)
    seen = watch("neuron", ["0", "1"])
    assert seen.ecc_errors >= 1
    assert (seen.other_processes, seen.clock_mhz, seen.energy_joules) == (0, None, None)


@pytest.mark.parametrize("cards", [None, ["t4:lost_after=0"]])
def test_a_dead_driver_or_card_is_not_taken_for_a_quiet_one(gpus, cards):
    with closing(Monitor(drivers()["cuda"], gpus(cards) or ["GPU-00ab"])) as monitor:
        assert monitor.summarize([(0, 1)], ours=set(), ranks=1) == Telemetry(lost=True)


@pytest.mark.parametrize(("on_second", "others"), [([901], 0), ([900, 901], 0), ([901, 77], 1)])
def test_in_a_container_our_ranks_are_told_by_their_number(gpus, monkeypatch, on_second, others):
    """The ids are the host's. Rank 0 may have a context on the second card too."""
    uuids = gpus(["2xt4"])
    readings = {
        uuid: [Reading(device=uuid, at=at, pids=pids) for at in range(3)]
        for uuid, pids in zip(uuids, [[900], on_second], strict=True)
    }
    with closing(Monitor(drivers()["cuda"], uuids)) as monitor:
        monkeypatch.setattr(monitor, "readings", lambda _: readings)
        seen = monitor.summarize([(0.5, 1.5)], ours={1, 2}, ranks=2)
    assert bool(seen.other_processes) == bool(others)


def test_only_the_timed_turns_count():
    readings = [
        Reading(
            device="a",
            at=second,
            clock_mhz=1000 if second in (2, 6) else 500,
            energy_joules=100 * second,
            throttle_reasons=["thermal"] * (second == 4),
            ecc_errors=7,
            pids=[900, 901],  # The host's ids, as seen from a container.
        )
        for second in range(9)
    ]
    seen = summarize(readings, [(1.5, 2.5), (5.5, 7)], ours={1, 2}, ranks=2)
    assert seen == Telemetry(
        clock_mhz=1000, lowest_clock_mhz=1000, energy_joules=250, ecc_errors=0, other_processes=0
    )


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"telemetry": {"throttle_reasons": ["power cap", "thermal"]}}, "throttling (thermal)"),
        ({"telemetry": {"ecc_errors": 1}}, "ECC errors"),
        ({"telemetry": {"other_processes": 1}}, "another process"),
        ({"compilations": 1}, "a compilation"),
        ({"varying_fallbacks": ["aten::unique"]}, "a fall-back to the CPU in only some steps"),
    ],
)
def test_a_disturbed_launch_is_flagged_and_never_saved(measured, tmp_path, fault, words):
    clean = measured([0.1] * 3, each_launch={"telemetry": {"throttle_reasons": ["power cap"]}})
    disturbed = measured([0.2] * 3, each_launch=fault)
    assert words in unfit_for_baseline(disturbed)
    mixed = clean.model_copy(update={"launches": clean.launches + disturbed.launches})
    assert unfit_for_baseline(mixed) is None
    store = BaselineStore(tmp_path)
    store.save(mixed)
    assert store.load(mixed.key) == clean
    case = judge.conclude(mixed, judge.compare_stored(clean, mixed, Policy(), []), Policy())
    assert f"3 launches disturbed by {words}" in explain(case, "")


def test_a_baseline_replaces_its_disturbed_launches_unless_all_are():
    sampling = Sampling(budget_seconds=1e9, wanted=16)
    over = [sampling.is_over(count, 1, None, unfit) for count, unfit in [(17, 2), (18, 2), (5, 5)]]
    assert over == [False, True, True]


def test_telemetry_is_shown_with_the_verdict(measured):
    def side(seconds, mhz, reasons):
        seen = {"clock_mhz": mhz, "energy_joules": 320, "throttle_reasons": reasons}
        return measured([seconds] * 5, each_launch={"telemetry": seen})

    old, new = side(0.1, 1410, []), side(0.13, 1080, ["thermal"])
    case = judge.conclude(new, judge.compare(old, new, Policy(), "paired-steps", "main"), Policy())
    lines = explain(case, "").splitlines()
    assert lines[2] == "  where:   throttling: clock 1,410 -> 1,080 MHz (thermal)"
    assert lines[3] == "  devices: 1,080 MHz, 2 J per sample, held back by thermal"
