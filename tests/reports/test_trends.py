"""False alarms and detection, on seeded series of made-up nights."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from report_data import START, measurement

from pytest_hwbench.history.outline import NightlyResult
from pytest_hwbench.history.trends import trend

SAMPLE = measurement()
TRIALS = 40


def nights(code, machine=None, *, seed=0, noise=0.01, kind="plain"):
    """`code` and `machine` are log speeds. The probes follow the machine, with their own noise."""
    random = np.random.default_rng(seed)
    count = len(code)
    machine = np.zeros(count) if machine is None else machine
    errors = random.normal(0, noise, count)
    if kind == "bad nights":
        errors -= (random.random(count) < 0.02) * random.uniform(0.05, 0.4, count)
    if kind == "correlated":
        for index in range(1, count):
            errors[index] = 0.5 * errors[index - 1] + 0.866 * errors[index]
    rates = 100 * np.exp(code + machine + errors)
    probes = 0.005 / np.exp(machine + random.normal(0, 0.003, count))
    return [
        NightlyResult(
            key=SAMPLE.key,
            recorded_at=START + timedelta(days=index),
            commit=str(index),
            samples_per_second=rates[index],
            probes={"compute": probes[index]},
            probed_apart=False,
            oversubscribed=False,
            threshold=0.05,
            settings=SAMPLE.settings,
            environment=SAMPLE.environment,
            work=SAMPLE.work,
        )
        for index in range(count)
    ]


def step(change, at=30, count=60):
    return np.log1p(change) * (np.arange(count) >= at)


def summary(found):
    return [(shift.kind, shift.cause, shift.after.commit) for shift in found.shifts]


@pytest.mark.parametrize("kind", ["plain", "bad nights", "correlated"])
@pytest.mark.parametrize(("count", "noise"), [(10, 0.01), (60, 0.02), (365, 0.015)])
def test_steady_series_hardly_ever_raise_an_alarm(count, noise, kind):
    series = (nights(np.zeros(count), seed=s, noise=noise, kind=kind) for s in range(TRIALS))
    trends = [trend(each) for each in series]
    assert not any(each.slowdown for each in trends)
    assert sum(bool(each.shifts) for each in trends) <= 1


@pytest.mark.parametrize(("at", "count"), [(6, 12), (30, 60), (57, 60), (200, 365)])
def test_a_step_is_found_on_its_night(at, count):
    trends = [trend(nights(step(-0.08, at, count), seed=seed)) for seed in range(TRIALS)]
    found = [each for each in trends if summary(each) == [("step", "code", str(at))]]
    assert len(found) >= 0.9 * TRIALS
    assert all(each.slowdown == pytest.approx(-0.08, abs=0.025) for each in found)


@pytest.mark.parametrize(
    "code",
    [
        np.linspace(0, -0.1, 60),
        np.linspace(0, -0.1, 365),
        np.r_[[0] * 200, np.linspace(0, -0.1, 100)],
    ],
)
def test_creep_is_found_and_blames_no_single_night(code):
    trends = [trend(nights(code, seed=seed)) for seed in range(TRIALS)]
    assert all(each.slowdown for each in trends)
    only_creep = [[s.kind for s in each.shifts] == ["creep"] for each in trends]
    assert sum(only_creep) >= 0.9 * TRIALS


def test_a_step_does_not_absorb_the_creep_around_it():
    found = trend(nights(np.linspace(0, -0.09, 90), step(-0.1, 70, 90), noise=0.005))
    assert summary(found) == [("step", "machine", "70"), ("creep", "code", "89")]
    assert found.shifts[0].change == pytest.approx(-0.1, abs=0.01)


def test_small_steps_add_up():
    one, two = step(-0.035, 20), step(-0.035, 20) + step(-0.035, 40)
    assert summary(trend(nights(one, noise=0.003))) == [("step", "code", "20")]
    assert trend(nights(one, noise=0.003)).slowdown is None
    assert trend(nights(two, noise=0.003)).slowdown == pytest.approx(-0.069, abs=0.01)


def test_a_slowdown_that_was_fixed_is_listed_and_no_longer_stands():
    found = trend(nights(step(-0.1, 20) - step(-0.1, 40)))
    assert summary(found) == [("step", "code", "20"), ("step", "code", "40")]
    assert found.slowdown is None


def test_two_bad_last_nights_are_not_yet_a_step():
    assert summary(trend(nights(step(-0.2, 58)))) == []


@pytest.mark.parametrize(
    ("machine", "kind"), [(step(-0.1), "step"), (np.linspace(0, -0.15, 60), "creep")]
)
def test_a_slower_machine_is_not_put_down_to_the_code(machine, kind):
    found = trend(nights(np.zeros(60), machine))
    assert [(shift.kind, shift.cause) for shift in found.shifts] == [(kind, "machine")]
    assert found.slowdown is None


@pytest.mark.parametrize("machine", [step(0.1), np.random.default_rng(1).normal(0, 0.08, 60)])
def test_a_faster_or_restless_machine_does_not_hide_slower_code(machine):
    found = trend(nights(step(-0.09), machine))
    assert summary(found) == [("step", "code", "30")]
    assert found.slowdown == pytest.approx(-0.09, abs=0.015)


def test_probes_excuse_nothing_when_torch_changed():
    series = nights(np.zeros(60), step(-0.1))
    upgraded = measurement(torch="2.15.0").environment
    series[30:] = [replace(night, environment=upgraded) for night in series[30:]]
    found = trend(series)
    assert summary(found) == [("step", "code", "30")]
    assert found.shifts[0].adjusted_change is None


def test_speeds_are_not_compared_across_a_change_of_work():
    series = nights(step(-0.5))
    series[30:] = [replace(night, work=measurement(length=256).work) for night in series[30:]]
    found = trend(series)
    assert (found.shifts, found.slowdown) == ([], None)
    assert [(old.commit, new.commit) for old, new in found.work_changes] == [("29", "30")]


def test_series_without_probes_or_noise_work_and_oversubscribed_ones_never_fail():
    bare = [replace(night, probes={}) for night in nights(step(-0.1), noise=0)]
    assert trend(bare).slowdown == pytest.approx(-0.1)
    assert trend([replace(night, oversubscribed=True) for night in bare]).slowdown is None
    assert all(trend(bare[:count]).shifts == [] for count in range(1, 14))


@pytest.mark.parametrize(
    "code",
    [
        np.r_[np.linspace(0, -0.12, 80), [0] * 20],
        np.r_[[0] * 30, np.linspace(-0.1, 0, 80), [0] * 15],
    ],
    ids=["creep that one commit fixed", "a step that was slowly won back"],
)
def test_a_slowdown_that_is_gone_no_longer_stands(code):
    assert not any(trend(nights(code, seed=seed)).slowdown for seed in range(TRIALS))


def test_a_step_and_creep_compound():
    found = trend(nights(np.linspace(0, -0.1, 120) + step(-0.1, 60, 120), noise=0.003))
    assert found.slowdown == pytest.approx(-0.175, abs=0.02)
