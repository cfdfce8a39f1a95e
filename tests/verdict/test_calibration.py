import pytest

from pytest_hwbench.calibration.rates import PEERS, Series, Trial, calibration_report
from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.verdict.judge import compare, conclude

STALLS = ([0.1] * 9 + [0.5]) * 3


@pytest.mark.parametrize(
    ("after", "failing"),
    [
        (0.1, set()),
        (0.106, {"pytest-benchmark", "Megatron-LM"}),
        (0.09, {"TorchBench", "Megatron-LM"}),
        (0.12, {"pytest-benchmark", "TorchBench", "Megatron-LM", "asv"}),
        (STALLS, set()),
    ],
)
def test_the_peers_rules(measured, after, failing):
    old, new = measured([0.1] * 2).launches, measured([after] * 2).launches
    assert {peer.name for peer in PEERS if peer.fails(old, new, peer.threshold or 0.05)} == failing


def test_the_report_counts_verdicts_and_finds_the_smallest_slowdown(measured):
    def trial(seconds):
        policy, candidate = Policy(threshold=0.025), measured([seconds] * 5)
        comparison = compare(measured([0.1] * 5), candidate, policy, "paired-steps", "main")
        return Trial(conclude(candidate, comparison, policy), 30)

    series = Series("paired", 0.05, [trial(0.1), trial(0.1)], [trial(0.105), trial(0.1025)])
    assert 0.0256 < series.smallest_detectable() <= 0.03
    pytest.LineMatcher(calibration_report(series).splitlines()).fnmatch_lines(
        [
            "pytest-hwbench *2.5% *0 of 2 *1 of 2",
            "TorchBench *7% *0 of 2 *0 of 2",
            "unchanged: 2 unchanged; median step time +0.0%; median run 30 s",
            "slowed:    1 regressed, 1 inconclusive; *",
        ]
    )
