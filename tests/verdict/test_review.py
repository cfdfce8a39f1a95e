"""What fails a case, or warns, though its speed is the same."""

import pytest

from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.records.results import Results
from pytest_hwbench.reports.explanation import headlines
from pytest_hwbench.reports.terminal import results_report
from pytest_hwbench.verdict.judge import compare_stored, conclude


@pytest.fixture
def report(measured):
    def make(before, after, seconds=0.1, machine=None):
        old, new = measured([0.1] * 5, **before), measured([seconds] * 5, machine, **after)
        case = conclude(new, compare_stored(old, new, Policy(), []), Policy())
        return case.outcome, results_report(
            Results(format=1, created_at=new.recorded_at, cases=[case]), verbose=True
        )

    return make


def skipping(count):
    return {"each_launch": {"skipped_seconds": [0.1] * count}}


def scored(**metrics):
    return {"metrics": metrics, "epoch_samples": 1000}


FALLING_BACK = {"each_launch": {"fallbacks": ["aten::unique"]}}


@pytest.mark.parametrize(
    ("before", "after", "outcome", "words"),
    [
        ({}, FALLING_BACK, "warned", "newly fall back to the CPU: aten::unique"),
        (FALLING_BACK, FALLING_BACK, "passed", "aten::unique"),
        ({}, skipping(60), "failed", "the gradient scaler skips 75% of the steps (before: 0%)"),
        (skipping(60), skipping(60), "warned", "skips 75%"),
        ({}, skipping(1), "passed", "did not count"),
        ({}, {"losses": []}, "failed", "the loss is no longer reported"),
        ({}, {"losses": [2.0]}, "failed", "the loss is no longer reported"),
        ({"losses": []}, {"losses": []}, "passed", "can't be gated"),
        (scored(accuracy=0.9), scored(accuracy=0.6), "failed", "worse: accuracy 0.9 -> 0.6"),
        (scored(accuracy=0.9), scored(accuracy=0.87), "warned", "worse: accuracy 0.9 -> 0.87"),
        (scored(accuracy=0.01), scored(accuracy=0.009), "passed", "accuracy 0.009"),
        (scored(accuracy=0.6), scored(accuracy=0.9), "passed", "accuracy 0.9"),
        (scored(val_ppl=30), scored(val_ppl=40), "failed", "worse: val_ppl 30 -> 40"),
        (scored(top1_error=0.3), scored(top1_error=0.1), "passed", "top1_error 0.1"),
        (scored(spread=3), scored(spread=1), "warned", "changed: spread 3 -> 1"),
        (scored(f1=0.8), scored(), "warned", "no longer reports f1"),
        ({}, {"notes": ["Found 3 files."]}, "passed", "data: Found 3 files."),
    ],
)
def test_the_summary_says_what_went_wrong(report, before, after, outcome, words):
    found, text = report(before, after)
    assert found == outcome
    assert words in text


def test_another_recipe_gates_speed_but_not_learning(report):
    before = scored(accuracy=0.9)
    after = scored(accuracy=0.5) | {"losses": [9, 9, 9, 9], "recipe": "lr 0.01"}
    outcome, text = report(before, after)
    assert outcome == "passed"
    assert "not compared, since the recipe changed (none -> lr 0.01)" in text
    assert report(before, after, seconds=0.12)[0] == "failed"
    assert report(before | {"recipe": "lr 0.01"}, after)[0] == "failed"


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([0.11] * 20 + [0.1] * 20, "the last timed steps took 9% less time"),
        ([0.1] * 20 + [0.12] * 20, "the last timed steps took 20% more time"),
        (([0.1] * 9 + [0.5]) * 3, None),
    ],
)
def test_timed_steps_that_have_not_settled_are_noted(report, steps, words):
    _, text = report({}, {}, seconds=steps)
    assert (words in text) if words else ("not settled" not in text)


@pytest.mark.parametrize(
    ("share", "seconds", "verdict", "words"),
    [
        (0.95, 0.119, "machine-slower", ["dispatch -16.7% (weight 0.95)", "bound by the host"]),
        (0.05, 0.119, "regressed", ["dispatch -16.7% (weight 0.05)", "bound by the card"]),
    ],
)
def test_a_slower_host_excuses_only_a_case_that_it_bounds(report, share, seconds, verdict, words):
    probes = {"compute": 0.005, "memory": 0.005, "dispatch": 0.006}
    before, after = {"host_share": share}, {"host_share": share, "probes": probes}
    _, text = report({"each_launch": before}, {"each_launch": after}, seconds)
    assert all(each in text for each in [f"] {verdict}: ", *words])


def test_a_failure_leads_with_what_failed_and_not_with_a_warning(measured):
    slower = measured([0.2] * 5, **FALLING_BACK)
    found = compare_stored(measured([0.1] * 5), slower, Policy(), [])
    first, second = headlines(conclude(slower, found, Policy()))
    assert (first[:23], second[:20]) == ("throughput 50.0% slower", "operators newly fall")
