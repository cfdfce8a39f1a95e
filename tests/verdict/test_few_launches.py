"""Verdicts from three or four launches, and from launches too noisy to measure."""

import math
import random
from collections import Counter

import pytest

from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.reports.explanation import explain
from pytest_hwbench.verdict.judge import compare, conclude, judge
from pytest_hwbench.verdict.sampling import Sampling


def launches(draw, count, factor=1.0, luck=0.015, scatter=0.03):
    means = [0.1 * factor * math.exp(draw.gauss(0, luck)) for _ in range(count)]
    return [[mean * math.exp(draw.gauss(0, scatter)) for _ in range(20)] for mean in means]


def concluded(reference, candidate, method="stored", **rules):
    policy = Policy(**rules)
    return conclude(candidate, compare(reference, candidate, policy, method, "main"), policy)


@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.parametrize("method", ["paired-steps", "stored"])
@pytest.mark.parametrize(
    ("factor", "verdict", "least"), [(1.2, "regressed", 48), (1, "unchanged", 30)]
)
def test_a_few_launches_give_a_verdict(measured, count, method, factor, verdict, least):
    """No count is in the policy, as when the budget ends a run or its results are judged again."""
    draw, verdicts = random.Random(count), Counter()
    for _ in range(50):
        sides = measured(launches(draw, count)), measured(launches(draw, count, factor))
        verdicts[judge(*sides, method, Policy()).verdict] += 1
    assert verdicts[verdict] >= least
    assert verdicts.keys() <= {verdict, "inconclusive"}


def test_a_fixed_count_is_one_look(measured):
    draw = random.Random(0)
    sides = measured(launches(draw, 6)), measured(launches(draw, 6))
    fixed, open_ended = (
        judge(*sides, "paired-steps", Policy(launches=count)).change for count in (6, None)
    )
    assert fixed.high - fixed.low < 0.6 * (open_ended.high - open_ended.low)


def test_steps_that_scatter_widen_what_a_few_launches_must_show(measured):
    def verdict(swing):
        slower = [
            [mean * (1 + swing * (-1) ** (step >> launch)) for step in range(16)]
            for launch, mean in enumerate([0.113, 0.115, 0.117])
        ]
        return judge(measured([[0.1] * 16] * 3), measured(slower), "paired-steps", Policy()).verdict

    assert (verdict(0), verdict(0.4)) == ("regressed", "inconclusive")


def test_a_machine_that_moves_between_whole_launches_is_no_regression(measured):
    machine = [1.13, 1.15, 1.17]
    candidate = measured([0.1 * slowness for slowness in machine], machine)
    assert (
        judge(measured([0.1] * 3), candidate, "paired-launches", Policy()).verdict == "inconclusive"
    )


def test_saved_results_of_one_launch_are_never_green(measured):
    case = concluded(measured([0.1] * 16), measured([0.3]))
    assert (case.verdict, case.outcome) == ("inconclusive", "failed")
    assert "a verdict needs 3 launches per side, and one side has 1" in explain(case, "")


WILD = [0.09, 0.4, 0.1, 0.35, 0.11]


@pytest.mark.parametrize("machine", [None, [seconds / 0.1 for seconds in WILD]])
@pytest.mark.parametrize("profile", ["pr", "nightly"])
def test_a_wide_interval_past_the_limit_is_not_called_slower(measured, machine, profile):
    case = concluded(measured([0.1] * 16), measured(WILD, machine), profile=profile)
    assert case.change.estimate < -0.35 < 0 < case.change.high
    assert (case.verdict, case.outcome) == ("inconclusive", "warned")
    assert not Sampling(budget_seconds=60).is_over(5, 10, case.verdict)
    text = explain(case, "")
    assert "could not be measured" in text
    assert "slower" not in text


def test_a_case_that_could_not_be_measured_fails_only_on_request(measured):
    candidate = measured(WILD, each_launch={"compilations": 1})
    case = concluded(measured([0.1] * 16), candidate, fail_inconclusive=True)
    assert (case.outcome, case.comparison.judgement.causes) == ("failed", [])
    assert "fails:   by --hw-fail-inconclusive" in explain(case, "")


def test_more_launches_show_that_the_limit_is_passed(measured):
    def after(machine):
        return concluded(measured([0.1] * 16), measured([0.1 * x for x in machine], machine))

    machine = [1.1, 2.4, 1.2, 2.2, 1.3]
    assert (after(machine).verdict, after(machine).outcome) == ("inconclusive", "warned")
    case = after(machine * 4)
    assert (case.verdict, case.outcome) == ("machine-slower", "failed")
    assert "--hw-max-slowdown" in explain(case, "")
