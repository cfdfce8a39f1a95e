"""Two launches at once on one core."""

import os
import subprocess
import sys
import threading
import time

import pytest

from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.verdict import judge
from pytest_hwbench.worker.own_time import LoneThread, OwnClock


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def test_the_own_clock_leaves_out_another_process_and_keeps_a_sleep():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(3)]
    try:
        clock = OwnClock()
        wall, own = time.perf_counter(), clock()
        spin(0.2)
        time.sleep(0.2)
        wall, own = time.perf_counter() - wall, clock() - own
    finally:
        os.sched_setaffinity(0, cores)
        for process in busy:
            process.kill()
            process.wait()
    assert 0.39 < own < wall - 0.3


def test_work_in_another_thread_rules_sharing_out():
    watch, helper = LoneThread(), threading.Thread(target=spin, args=[0.05])
    helper.start()
    helper.join()
    assert not watch.did_all()


def test_shared_launches_give_the_change_and_turns_give_the_speed(measured, tmp_path):
    wobble = [1, 1.003, 0.998, 1.001, 0.997, 1.002, 1, 0.999, 1.001, 1]

    def side(turns, shared):
        return measured(turns, shared_launches=measured(shared).launches)

    old = side([0.010, 0.011, 0.009], [0.012] * 10)
    new = side([0.011, 0.009, 0.010], [0.012 * 1.02 * each for each in wobble])
    policy = Policy(threshold=0.01)
    case = judge.conclude(new, judge.compare(old, new, policy, "paired-steps", "main"), policy)
    assert case.verdict == "regressed"
    assert case.change.estimate == pytest.approx(1 / 1.02 - 1, abs=5e-4)
    assert case.samples_per_second == pytest.approx(800, rel=0.01)
    rate = case.metrics["samples_per_second"]
    assert rate.value / rate.reference - 1 == pytest.approx(case.change.estimate)
    store = BaselineStore(tmp_path)
    store.save(new)
    assert store.load(new.key).shared_launches == []


def test_a_pair_in_doubt_goes_on_at_once(project):
    project.benchmark(each_step="time.sleep(0.002)")
    project.run(
        f"--compare-python={sys.executable}",
        "--hw-threshold=0.01%",
        "--hw-steps=20",
        "--hw-budget=8",
    )
    measurement = project.cases[0]["measurement"]
    assert len(measurement["launches"]) >= 3
    assert measurement["shared_launches"]
    assert min(measurement["shared_launches"][0]["step_seconds"]) > 0.001
