"""The engine, called directly, with real workers."""

import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
from engine_factories import build

from pytest_hwbench import Case, Layout
from pytest_hwbench.engine import gate
from pytest_hwbench.engine.hosts import Hosts
from pytest_hwbench.engine.request import Deadline, NewBaseline, OtherSide, Request, StoredBaseline
from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.worker.protocol import Job
from pytest_hwbench.workspace.side import Interpreter, Side, locate

ONE_RANK = Case(batch_size=4)
TWO_RANKS = Case(batch_size=4, world_size=2)


class Engine:
    def __init__(self, hosts):
        self.hosts = hosts
        self.interpreter = Interpreter.here()

    def side(self, name, case=ONE_RANK, **arguments):
        job = Job(case=case, factory=locate(build), arguments={"name": name, **arguments})
        return Side(interpreter=self.interpreter, job=job)

    def run(self, side, against=None, *, launches=1, limits=(), steps=20, **fields):
        policy = Policy(launches=launches, limits=limits)
        request = Request(
            id="a::b", side=side, policy=policy, steps=steps, diagnose=False, **fields
        )
        if isinstance(against, Side):
            other = replace(against, label="before")
            against = OtherSide("before", None, lambda: nullcontext(other))
        return gate.run(request, self.hosts, against)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, Hosts() as hosts:
        patch.setenv("HWBENCH_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        yield Engine(hosts)


def test_it_needs_neither_pytest_nor_torch():
    code = "import sys, pytest_hwbench.engine.gate; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, env=os.environ)
    assert not {"pytest", "torch"} & set(loaded.split())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_operation_gets_cast_inputs_and_reports_its_rate_and_percentiles(engine, precision):
    case = engine.run(engine.side("gemm", Case(precision=precision)), steps=500)
    values = {name: metric.value for name, metric in case.metrics.items()}
    assert (case.outcome, case.measurement.task) == ("passed", "operation")
    assert values["flops_per_second"] == pytest.approx(2 * 64**3 * case.samples_per_second)
    assert values["seconds_p50"] <= values["seconds_p99"]
    assert values["matrix_bytes"] == 16384


def test_a_module_is_cast_too_and_takes_keywords(engine):
    case = engine.run(engine.side("layer", Case(precision="bf16")))
    work = case.measurement.work
    assert (work.parameters, work.input_shapes) == (10, {"input": [3, 4]})


def test_a_stall_shows_in_the_99th_percentile_and_not_in_the_median(engine):
    metrics = engine.run(engine.side("stalling", stall=0.05), steps=60).metrics
    assert metrics["seconds_p50"].value < 0.025 < metrics["seconds_p99"].value


@pytest.mark.usefixtures("two_cores")
def test_an_operation_on_two_ranks_counts_both(engine):
    case = engine.run(engine.side("all_reduce", TWO_RANKS))
    launch = case.measurement.launches[0]
    assert (launch.samples, launch.bytes, launch.recorded) == (40, 40960, {"total": 2, "rank": 0.5})
    assert case.metrics["bytes_per_second"].value == pytest.approx(40960 / launch.seconds)


def test_a_limit_fails_a_case_that_is_compared_with_nothing(engine):
    case = engine.run(engine.side("gemm"), limits=["matrix_bytes<=16383", "flops_per_second>=1"])
    assert (case.outcome, case.verdict) == ("failed", None)
    assert case.broken_limits == ["matrix_bytes is 16,384 B, and the limit is matrix_bytes<=16383"]


def test_a_baseline_is_taken_by_the_engine_and_saved_by_its_caller(engine, tmp_path):
    side = engine.side("gemm")
    saved = engine.run(side, NewBaseline(tmp_path), launches=3)
    assert not list(tmp_path.iterdir())
    BaselineStore(tmp_path).save(saved.measurement)
    case = engine.run(engine.side("gemm", flops=1000), StoredBaseline(tmp_path), launches=3)
    assert case.comparison.judgement.findings == ["declared flops 524,288 -> 1,000"]
    assert (case.verdict, case.outcome) == ("work-changed", "failed")


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("gemm", {"flops": -1}, "Operation.flops must be a number above 0"),
        ("gemm", {"case": Case(layout=Layout(zero=1))}, "drop the marker's layout"),
        ("recording", {"metric": "a", "value": "7"}, "a must be one number"),
        ("recording", {"metric": "a", "value": float("nan")}, "a must be one number"),
        ("recording", {"metric": "a b", "value": 1}, "a name starts with a letter"),
        ("recording", {"metric": "seconds_p50", "value": 1}, "is measured by the harness"),
    ],
)
def test_a_wrong_operation_or_metric_fails_with_its_cause(engine, name, arguments, message):
    case = engine.run(engine.side(name, **arguments))
    assert case.outcome == "failed"
    assert message in case.error


def test_a_required_metric_that_is_missing_gets_the_nearest_name(engine):
    case = engine.run(engine.side("gemm"), required_metrics=("matrix_byts",))
    assert "unknown metric 'matrix_byts'; did you mean 'matrix_bytes'?" in case.error


def test_nothing_starts_after_the_deadline(engine):
    request = Request(id="a::b", side=engine.side("gemm"))
    case = gate.run(request, engine.hosts, deadline=Deadline(0, "it is late"))
    assert (case.outcome, case.error) == ("not-run", "it is late")


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        pytest.param(ONE_RANK, {"tenth_step": 0.3}, id="tenth step"),
        pytest.param(ONE_RANK, {"per_sample": 0.02}, id="loader"),
        pytest.param(TWO_RANKS, {"per_rank": 0.04}, id="one rank", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.usefixtures("two_cores")
def test_slowdowns_that_hide_from_a_median_are_caught(engine, case, fault):
    slowed, before = engine.side("training", case, **fault), engine.side("training", case)
    found = engine.run(slowed, before, launches=None, steps=10)
    assert found.verdict == "regressed"
    assert found.change.estimate < -0.3


def test_a_factorys_job_can_be_watched(engine):
    case = engine.run(engine.side("training"), watch_seconds=0.5, steps=5)
    [watch] = case.measurement.watches
    assert watch.step_seconds
    assert watch.ending_seconds is None
    assert case.metrics["job_seconds"].value > case.metrics["seconds_to_first_step"].value
