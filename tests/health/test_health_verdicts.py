import itertools
import math

import pytest
from fleet_samples import device, host, link
from hypothesis import given
from hypothesis import strategies as st

from pytest_hwbench import HwbenchError
from pytest_hwbench.health.blame import diagnose_fleet
from pytest_hwbench.health.examination import schedule
from pytest_hwbench.health.records import PastStore
from pytest_hwbench.health.report import health_page, health_text
from pytest_hwbench.health.slowness import rounds_needed


def blamed(parts, past=None):
    return {part.label: part.verdict for part in diagnose_fleet(parts, past or {}).suspects}


@given(st.integers(0, 300))
def test_pairs_are_disjoint_and_their_rounds_grow_as_the_logarithm(count):
    rounds = schedule(count)
    pairs = [pair for each in rounds for pair in each]
    assert all(len({end for pair in each for end in pair}) == 2 * len(each) for each in rounds)
    assert len(set(pairs)) == len(pairs)
    if count <= 8:
        assert set(pairs) == set(itertools.combinations(range(count), 2))
    else:
        assert len(rounds) == math.ceil(math.log2(count))
        assert all(len(each) == count // 2 for each in rounds)


def test_a_slow_device_is_named_with_an_interval_that_holds_the_truth():
    report = diagnose_fleet([device(n, 90 if n == 5 else 100) for n in range(8)], {})
    [suspect] = report.suspects
    change = suspect.checks["product"].against_peers
    assert (suspect.name, suspect.verdict) == ("cuda:5", "slow")
    assert change.low < -0.1 < change.high < -0.05
    assert "SLOW: cuda:5 on a (A100)" in health_text(report)


@pytest.mark.parametrize("size", [2, 8, 512])
def test_noisy_fleets_of_any_size_are_not_blamed(size):
    rounds = rounds_needed(max(size, 64))
    for seed in range(2048 // max(size, 16)):
        assert not blamed([device(n, seed=seed, noise=0.15, rounds=rounds) for n in range(size)])


@pytest.mark.parametrize("kind", ["core", "accelerator"])
@pytest.mark.parametrize(("speed", "suspects"), [(48, 0), (30, 1)])
def test_launches_at_half_their_speed_are_the_hosts_noise(kind, speed, suspects):
    parts = [
        part.model_copy(
            update={
                "kind": kind,
                "samples": {"launches": part.samples["product"]},
                "units": {"launches": part.units["product"]},
            }
        )
        for part in (device(0), device(1, speed))
    ]
    assert len(blamed(parts)) == suspects


def test_too_few_samples_blame_nothing():
    assert not blamed([device(n, 100 if n else 10, rounds=3) for n in range(8)])


def test_two_peers_name_the_slower_and_say_what_is_unknown():
    report = diagnose_fleet([device(0), device(1, 80)], {})
    assert [part.name for part in report.suspects] == ["cuda:1"]
    assert "If both are slow" in report.notes[0]


def test_unlike_devices_are_not_peers_and_the_catalogue_catches_a_whole_slow_fleet():
    assert not blamed([device(0), device(1), device(2, 30, model="T4")])
    assert len(blamed([device(n, peaks={"product": 400}) for n in range(3)])) == 3


def test_a_lone_device_is_judged_by_its_past_which_keeps_only_healthy_runs(tmp_path):
    store = PastStore(tmp_path)
    first = diagnose_fleet([device(0)], {})
    assert "no peer and no past" in first.notes[0]
    store.add(first, {})
    past = store.load(["a"])
    slow = diagnose_fleet([device(0, 80)], past)
    assert "than its own past" in slow.suspects[0].evidence[0]
    store.add(slow, past)
    assert store.load(["a"]) == past
    next(tmp_path.glob("*.json")).write_text("{")
    with pytest.raises(HwbenchError, match="--forget-past"):
        store.load(["a"])


@pytest.mark.parametrize(
    ("fields", "wrong"),
    [
        ([{}, {}, {"digest": 8}], [2]),
        ([{}, {"digest": 8}], [0, 1]),
        ([{}, {"digest": 8, "wrong_answers": 1}], [1]),
        ([{}, {"digest": 8, "software": "another driver"}], []),
        ([{}, {"error": "it fell off the bus"}], [1]),
    ],
)
def test_wrong_answers(fields, wrong):
    parts = [device(n, **each) for n, each in enumerate(fields)]
    assert blamed(parts) == {f"cuda:{n} on a": "wrong" for n in wrong}


@pytest.mark.parametrize("count", [3, 4, 40])
def test_a_host_whose_pairs_are_slow_is_named_and_its_partners_are_not(count):
    pairs = [pair for each in schedule(count) for pair in each]
    links = [link(f"n{a}", f"n{b}", 20 if 2 in (a, b) else 100) for a, b in pairs]
    assert blamed([*(host(f"n{n}") for n in range(count)), *links]) == {"n2": "slow"}


def test_one_slow_pair_is_a_link_and_a_dead_host_is_down():
    links = [
        link(a, b, 20 if (a, b) == ("b", "d") else 100)
        for a, b in itertools.combinations("abcd", 2)
    ]
    parts = [
        *map(host, "abcd"),
        host("e", error="<b>lost"),
        host("f", error="x", hung=True),
        *links,
    ]
    assert blamed(parts) == {"e": "down", "f": "hung", "b <-> d": "slow"}
    page = health_page(diagnose_fleet(parts, {}))
    assert "Links between hosts" in page
    assert "&lt;b&gt;lost" in page


def test_links_that_are_narrow_by_design_are_compared_only_with_their_twins():
    def machine(name, broken=None):
        pairs = list(itertools.combinations(range(8), 2))
        speeds = [10 if pair == broken else (50, 100, 25)[n % 3] for n, pair in enumerate(pairs)]
        return [
            *(device(n, host=name) for n in range(8)),
            *(
                link(f"cuda:{a}", f"cuda:{b}", x, inside=name)
                for (a, b), x in zip(pairs, speeds, strict=True)
            ),
        ]

    assert not blamed(machine("a"))
    assert blamed([*machine("a"), *machine("b", (0, 2))]) == {"cuda:0 <-> cuda:2 on b": "slow"}
