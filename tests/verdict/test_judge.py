import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.reports.explanation import explain
from pytest_hwbench.verdict.judge import compare_stored, conclude, judge
from pytest_hwbench.verdict.sampling import Sampling

JITTER = [1.002, 0.998, 1.001, 0.999, 1.0, 1.003, 0.997, 1.0, 1.001, 0.999]


def times(factor):
    return [0.1 * factor * jitter for jitter in JITTER]


@pytest.mark.parametrize(
    ("factor", "verdict"),
    [(1, "unchanged"), (1.03, "unchanged"), (1.048, "inconclusive"), (1.06, "regressed"),
     (3, "regressed"), (0.97, "unchanged"), (0.9, "improved")],
)  # fmt: skip
def test_paired_verdicts(measured, factor, verdict):
    found = judge(measured(times(1)), measured(times(factor)[::-1]), "paired-steps", Policy())
    assert found.verdict == verdict
    assert found.change.estimate == pytest.approx(1 / factor - 1, abs=1e-3)
    assert found.change.low < found.change.estimate < found.change.high


def test_pairing_cancels_a_drifting_machine(measured):
    drift = [0.1, 0.2, 0.13, 0.3, 0.11]
    slower = [seconds * 1.08 for seconds in drift]
    assert judge(measured(drift), measured(slower), "paired-steps", Policy()).verdict == "regressed"


def test_a_stall_on_every_tenth_step_counts(measured):
    stalling = [([0.1] * 9 + [0.25]) * 2] * 5
    found = judge(measured([0.1] * 5), measured(stalling), "paired-steps", Policy())
    assert found.verdict == "regressed"
    assert found.change.estimate == pytest.approx(1 / 1.15 - 1)


def test_one_disturbed_launch_does_not_decide(measured):
    found = judge(measured(times(1)), measured([*times(1)[1:], 0.5]), "paired-steps", Policy())
    assert found.verdict == "unchanged"


def test_two_launches_give_no_verdict(measured):
    found = judge(measured([0.1] * 2), measured([0.3] * 2), "paired-steps", Policy())
    assert (found.verdict, found.change) == ("inconclusive", None)


@pytest.mark.parametrize(
    ("code", "machine", "changes", "profile", "verdict", "outcome"),
    [
        (1, 1, {}, "pr", "unchanged", "passed"),
        (1.15, 1, {}, "pr", "regressed", "failed"),
        (0.85, 1, {}, "pr", "improved", "passed"),
        (1, 1.15, {}, "pr", "machine-slower", "warned"),
        (1, 1.15, {}, "nightly", "machine-slower", "failed"),
        (1.04, 1.2, {}, "pr", "inconclusive", "warned"),
        (1.04, 1.2, {}, "nightly", "inconclusive", "failed"),
        (1, 1.5, {}, "pr", "machine-slower", "failed"),
        (1, 0.92, {}, "pr", "unchanged", "passed"),
        (1.15, 1 / 1.15, {}, "pr", "regressed", "failed"),
        (1.2, 1.1, {}, "pr", "regressed", "failed"),
        (1, 1.15, {"torch": "2.15"}, "pr", "regressed", "failed"),
        (1, 1.15, {"threads": 2}, "pr", "regressed", "failed"),
        (1.15, 1 / 1.15, {"torch": "2.15"}, "pr", "inconclusive", "warned"),
    ],
)
def test_stored_verdicts(measured, code, machine, changes, profile, verdict, outcome):
    policy = Policy(profile=profile)
    candidate = measured(times(code * machine), [machine] * 10, **changes)
    case = conclude(candidate, compare_stored(measured(times(1)), candidate, policy, []), policy)
    assert (case.verdict, case.outcome) == (verdict, outcome)
    assert case.change.estimate == pytest.approx(1 / (code * machine) - 1)
    assert case.adjusted_change.estimate == pytest.approx(1 / code - 1)


def test_five_launches_settle_a_machine_whose_speed_flips(measured):
    machine = [1.15, 1.3, 1.2, 1.32, 1.25]
    candidate = measured([0.1 * slowness for slowness in machine], machine)
    assert judge(measured(times(1)), candidate, "stored", Policy()).verdict == "machine-slower"


def test_a_noisy_baseline_leaves_a_steady_run_inconclusive(measured):
    baseline, candidate = measured([0.08, 0.1, 0.125]), measured(times(1.08))
    policy = Policy(fail_inconclusive=True)
    case = conclude(candidate, compare_stored(baseline, candidate, policy, []), policy)
    assert (case.verdict, case.outcome) == ("inconclusive", "failed")
    assert "use --compare-ref" in explain(case, "")


def test_less_work_is_not_an_improvement(measured):
    found = judge(measured(times(1)), measured(times(0.5), parameters=60), "stored", Policy())
    assert (found.verdict, found.change) == ("work-changed", None)
    assert found.findings[0] == "parameters 100 -> 60"


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [(1000, 1090, "unchanged"), (1000, 1110, "regressed"), (20, 40, "unchanged"),
     (1000, 500, "unchanged")],
)  # fmt: skip
def test_memory_gate(measured, before, after, verdict):
    sides = [measured(times(1), memory_mib=size) for size in (before, after)]
    assert judge(*sides, "stored", Policy()).verdict == verdict


def curve(rate=0.05, scale=1.0, seed=0, noise=0.02):
    draw = random.Random(seed)
    return [scale * (1 + 4 * math.exp(-rate * step)) + draw.gauss(0, noise) for step in range(40)]


@pytest.mark.parametrize(
    ("losses", "precision", "verdict"),
    [
        (curve(scale=1.001), "fp32", "improved"),
        (curve(seed=1), "fp32", "improved"),
        (curve(scale=1.04), "bf16", "improved"),
        (curve(scale=1.04), "fp32", "regressed"),
        (curve(rate=0), "bf16", "regressed"),
        (curve(rate=0.04), "fp32", "regressed"),
        ([0.0] * 40, "fp32", "regressed"),
    ],
)
def test_faster_counts_only_if_it_still_learns_the_same(measured, losses, precision, verdict):
    baseline = measured(times(1), losses=curve(), precision=precision)
    candidate = measured(times(0.7), losses=losses, precision=precision)
    assert judge(baseline, candidate, "stored", Policy()).verdict == verdict


def test_no_baseline_says_what_differs(measured):
    candidate, other = measured(times(1)), measured(times(1), scale="full", cpu="Xeon 8175")
    case = conclude(candidate, compare_stored(None, candidate, Policy(), [other.key]), Policy())
    text = explain(case, "pytest --save-baseline")
    assert (case.verdict, case.outcome) == ("no-baseline", "failed")
    assert "scale full (here small), cpu Xeon 8175 (here EPYC 7763)" in text
    assert "to record one: pytest --save-baseline" in text


def test_a_failure_gives_figures_causes_and_the_next_command(measured):
    candidate = measured(times(1.25), torch="2.15.0")
    comparison = compare_stored(measured(times(1)), candidate, Policy(), [])
    pytest.LineMatcher(
        explain(conclude(candidate, comparison, Policy()), "COMMAND").splitlines()
    ).fnmatch_lines(
        [
            "test_a.py::test_a[[]cpu-fp32-ws1] regressed: 20.0% slower (1*% to 2*%), threshold 5%",
            "  80 -> 64 samples/s, 10 launches against the baseline of 12 March 2026 "
            "(commit 3f2a9c1) (small scale, synthetic data)",
            "  changed: torch 2.14.1 -> 2.15.0",
            "  machine: compute +0.0%, *",
            "  note:    the probes excuse nothing, since torch changed",
            "  to find the release: hwbench bisect --package torch 2.14.1 2.15.0 -k *",
            "  if intended: COMMAND",
        ]
    )


launch_times = st.lists(st.floats(1e-6, 1e3), min_size=3, max_size=12)


@given(launch_times, launch_times, st.sampled_from(["stored", "paired-steps"]))
def test_any_times_give_an_ordered_interval_that_agrees_with_the_verdict(
    measured, before, after, method
):
    count = min(len(before), len(after))
    found = judge(measured(before[:count]), measured(after[:count]), method, Policy())
    change = found.change
    assert -1 <= change.low <= change.estimate <= change.high
    if found.verdict == "regressed":
        assert change.estimate <= -0.05
        assert change.high < -0.025
    if found.verdict == "unchanged":
        assert change.low > -0.05


@pytest.mark.parametrize(
    ("sampling", "launches", "seconds", "verdict", "over"),
    [
        (Sampling(budget_seconds=60), 4, 8, "unchanged", False),
        (Sampling(budget_seconds=60), 5, 10, "unchanged", True),
        (Sampling(budget_seconds=60), 20, 40, "inconclusive", False),
        (Sampling(budget_seconds=60), 20, 58, "inconclusive", True),
        (Sampling(budget_seconds=1), 2, 58, "inconclusive", False),
        (Sampling(budget_seconds=600), 40, 80, "inconclusive", True),
        (Sampling(budget_seconds=60, wanted=10), 9, 18, None, False),
        (Sampling(budget_seconds=1, exactly=7), 6, 18, "regressed", False),
    ],
)
def test_sampling_stops_on_a_verdict_or_the_budget(sampling, launches, seconds, verdict, over):
    assert sampling.is_over(launches, seconds, verdict) is over


@pytest.mark.parametrize(("computing", "verdict"), [(0.02, "unchanged"), (1, "regressed")])
def test_a_faster_machine_is_expected_to_speed_up_only_what_computes(measured, computing, verdict):
    each_launch = {"computing_share": computing}
    baseline = measured([0.1] * 8, each_launch=each_launch)
    candidate = measured([0.1] * 8, [0.6] * 8, each_launch=each_launch)
    assert judge(baseline, candidate, "stored", Policy()).verdict == verdict
