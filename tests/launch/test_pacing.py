import pytest

from pytest_hwbench.engine import pacing
from pytest_hwbench.engine.pacing import Pace, Plan
from pytest_hwbench.engine.runner import merge_ranks
from pytest_hwbench.registry.devices import DEVICES
from pytest_hwbench.worker.protocol import Turn


def warmup_steps(seconds, plan=None, in_flight=0):
    taken = 1
    while not (
        pacing.has_settled(seconds[:taken], plan, in_flight)
        or pacing.warmup_is_overdue(seconds[:taken])
    ):
        taken += pacing.next_warmup_steps(taken, plan)
    return taken


def test_warmup_is_short_when_only_the_first_step_is_slow():
    assert warmup_steps([3.0] + [0.1] * 99) == 5


def test_warmup_lasts_while_step_times_fall():
    seconds = [0.1 + 0.5 * 0.85**step for step in range(200)]
    assert seconds[warmup_steps(seconds)] < 0.105


def test_two_compiling_steps_do_not_use_up_the_warmup():
    seconds = [90, 60] + [0.1] * 99
    taken = warmup_steps(seconds)
    assert 5 <= taken <= 7
    assert pacing.has_settled(seconds[:taken], None)


def test_warmup_of_very_slow_steps_is_cut_short():
    assert warmup_steps([21.0] * 99) == 4


def test_warmup_outlasts_a_loaders_head_start():
    assert warmup_steps([0.1] * 99, in_flight=4) >= 16


def test_later_launches_time_the_same_steps():
    assert warmup_steps([3.0] + [0.1] * 99, Plan(11, 20)) == 11
    assert Pace.of(DEVICES["cpu"]).timed_steps(0.1, Plan(11, 30)) == 30


@pytest.mark.parametrize(("seconds", "steps"), [(0.1, 20), (0.011, 80), (1e-5, 2000), (21, 3)])
def test_timed_steps(seconds, steps):
    assert Pace.of(DEVICES["cpu"]).timed_steps(seconds, None) == steps


def test_a_plan_for_far_faster_code_is_dropped():
    assert Pace.of(DEVICES["cpu"]).timed_steps(1.0, Plan(5, 2000)) == 20


def test_a_step_ends_when_the_slowest_rank_ends_it():
    def turn(ends, losses):
        counts = {"samples": [4, 4], "tokens": [30, 20], "flops": [None, None]}
        counts["input_seconds"] = [0.1, 0.1]
        return Turn(ends=ends, losses=losses, skipped=[False, False], **counts)

    steps = merge_ranks([turn([1, 5], [2, 1]), turn([3, 4], [4, 2])])
    assert [(s.seconds, s.loss, s.samples, s.tokens, s.flops) for s in steps] == [
        (3, 3, 8, 60, None),
        (2, 1.5, 8, 40, None),
    ]


@pytest.mark.parametrize(
    ("seconds", "warmup", "timed"), [(0.01, 10, 300), (0.3, 10, 40), (2, 7, 20)]
)
def test_a_gpu_is_warmed_up_and_timed_for_longer(seconds, warmup, timed):
    pace = Pace.of(DEVICES["cuda"])
    assert (pace.timed_steps(seconds, None), pace.least_warmup_steps(seconds)) == (timed, warmup)


def test_a_gpu_baseline_keeps_its_shorter_window():
    assert Pace.of(DEVICES["cuda"]).timed_steps(0.3, Plan(5, 20)) == 20


def test_inputs_that_vary_are_watched_for_twenty_steps():
    steps = [Pace.of(DEVICES["cpu"]).least_warmup_steps(0.1, sizes) for sizes in ([8, 8], [8, 6])]
    assert steps == [0, 21]
