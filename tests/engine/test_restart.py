"""A change in speed must show again in launches from new fork servers."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
from engine_factories import build

from pytest_hwbench import Case
from pytest_hwbench.engine import gate
from pytest_hwbench.engine.hosts import Hosts
from pytest_hwbench.engine.request import OtherSide, Request
from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.worker.protocol import Job
from pytest_hwbench.workspace.side import Interpreter, Side, locate


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, Hosts() as hosts:
        patch.setenv("HWBENCH_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        yield hosts


@pytest.mark.slow
@pytest.mark.parametrize(("lasting", "verdict"), [(False, "unchanged"), (True, "regressed")])
def test_only_a_slowdown_that_outlasts_its_server_fails(hosts, tmp_path, lasting, verdict):
    def side(**arguments):
        job = Job(case=Case(), factory=locate(build), arguments={"name": "unlucky", **arguments})
        return Side(interpreter=replace(Interpreter.here(), temporary=(str(tmp_path),)), job=job)

    old = replace(side(seconds=1), label="before")
    new = side(seconds=1.15, marker=None if lasting else str(tmp_path / "server"))
    policy = Policy(threshold=0.9, thresholds={"wait": 0.05, "seconds_p50": 9, "seconds_p99": 9})
    request = Request(
        id="a::b", side=new, policy=policy, steps=20, diagnose=False, budget_seconds=0.1
    )
    case = gate.run(request, hosts, OtherSide("before", None, lambda: nullcontext(old)))
    assert case.error is None
    assert case.metrics["wait"].verdict == verdict
    assert case.metrics["wait"].value == pytest.approx(1.15 if lasting else 1)
