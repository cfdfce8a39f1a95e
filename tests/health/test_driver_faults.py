"""What a driver knows of its devices, from the reading to the blame."""

import itertools
import json

import pytest
from fleet_samples import device, host, link

from pytest_hwbench.cli import main
from pytest_hwbench.devices.cuda.conditions import xids
from pytest_hwbench.health.blame import diagnose_fleet
from pytest_hwbench.health.records import Condition, PastStore

SOUND = {
    "uncorrected_errors": 0,
    "pcie_lanes": 16,
    "most_pcie_lanes": 16,
    "nvlinks": 12,
    "active_nvlinks": 12,
    "power_limit_watts": 400,
    "usual_power_limit_watts": 400,
}


def board(first, others=None, count=8):
    conditions = [first, *[others or {}] * (count - 1)]
    return [device(n, condition=Condition(**SOUND | x)) for n, x in enumerate(conditions)]


@pytest.mark.parametrize(
    ("fault", "verdict", "evidence"),
    [
        ({"uncorrected_errors": 2}, "wrong", "2 uncorrected ECC errors"),
        ({"remap_pending": True}, "wrong", "only a reset"),
        ({"remap_failed": True}, "wrong", "failed to remap"),
        ({"xids": [79]}, "wrong", "Xid 79"),
        ({"needs_recovery": True}, "wrong", "needs a reset"),
        ({"throttle_reasons": ["thermal"]}, "slow", "throttled (thermal)"),
        ({"pcie_lanes": 8}, "slow", "8 of 16 lanes"),
        ({"active_nvlinks": 11}, "slow", "11 of its 12 NVLinks are up"),
        ({"nvlink_recoveries": 3}, "slow", "3 times"),
        ({"power_limit_watts": 250}, "slow", "250 W, and its default is 400 W"),
    ],
)
def test_a_fault_is_its_own_cards_and_has_a_next_step(fault, verdict, evidence):
    [suspect] = diagnose_fleet(board(fault), {}).suspects
    assert (suspect.name, suspect.verdict, len(suspect.next_steps)) == ("cuda:0", verdict, 1)
    assert evidence in suspect.evidence[0]


@pytest.mark.parametrize(
    "shared",
    [
        dict.fromkeys(SOUND),
        {"pcie_lanes": 8},
        {"power_limit_watts": 300},
        {"throttle_reasons": ["power cap"]},
    ],
)
def test_what_is_unknown_or_is_the_sites_choice_is_no_fault(shared):
    assert not diagnose_fleet(board(shared, shared), {}).suspects


def test_a_whole_board_without_nvlink_is_not_its_own_standard():
    down = {"active_nvlinks": 0}
    assert len(diagnose_fleet(board(down, down), {}).suspects) == 8


@pytest.mark.parametrize("count", [4, 8])
def test_a_card_with_slow_links_is_found_on_one_host_and_never_becomes_its_past(count, tmp_path):
    links = [
        link(f"cuda:{a}", f"cuda:{b}", 10 if 2 in (a, b) else 100, inside="a")
        for a, b in itertools.combinations(range(count), 2)
    ]
    report = diagnose_fleet([*map(device, range(count)), *links], {})
    assert [part.name for part in report.suspects] == ["cuda:2"]
    PastStore(tmp_path).add(report, {})
    assert not list(tmp_path.iterdir())


def test_one_bad_network_card_of_eight_is_named():
    links = [
        link(a, b, 20 if "c" in (a, b) and n == 5 else 100).model_copy(
            update={"through": f"cuda:{n}"}
        )
        for a, b in itertools.combinations("abcd", 2)
        for n in range(8)
    ]
    [suspect] = diagnose_fleet([*map(host, "abcd"), *links], {}).suspects
    assert (suspect.name, suspect.next_steps) == ("c", ["check its network link at cuda:5"])


def test_only_a_cards_own_recent_hardware_xids_count():
    log = [
        "4,1,1000000,-;NVRM: Xid (PCI:0000:3b:00): 48, an old one",
        "4,2,7000000000,-;NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.",
        "4,3,7000000000,-;NVRM: Xid (PCI:0000:3b:00): 31, pid=1, a program's page fault",
        "4,4,7000000000,-;NVRM: Xid (PCI:0000:5e:00): 74, another card's",
    ]
    assert xids(log, (0, 0x3B, 0), now=7200) == [79]


def quick(tmp_path, *words):
    status = main(["health", "--quick", f"--hw-json={tmp_path}/health.json", *words])
    return status, json.loads((tmp_path / "health.json").read_text())["devices"]


def test_a_quick_check_reads_each_simulated_fault_through_nvml(tmp_path, capsys):
    cards = "4xa100,a100:old_nvml,a100:nvlink_down,a100:ecc_errors=2,a100:pcie_lanes=4"
    status, devices = quick(tmp_path, f"--hw-simulate={cards}")
    assert [each["verdict"] for each in devices] == [*["healthy"] * 5, "slow", "wrong", "slow"]
    assert (status, devices[0]["condition"]["remap_failed"]) == (1, None)
    assert "next: reseat the card" in capsys.readouterr().out
    assert quick(tmp_path, "--hw-simulate=8xa100")[0] == 0


def test_a_quick_check_blames_the_cores_of_a_chip_with_uncorrected_errors(tmp_path, trainium):
    trainium(2, uncorrected=1)
    _, devices = quick(tmp_path, "--device=neuron")
    assert [each["verdict"] for each in devices] == ["wrong", "wrong", "healthy", "healthy"]
