"""Planted regressions: the first line of each diagnosis names the cause."""

import gzip
import json
import re
from pathlib import Path

import pytest

BENCHMARK = """
import itertools, time
import pytest
from pytest_hwbench import Training


def planted(case, fault):
    import torch

    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10**6
    x = torch.randn(16, 256)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(2)))
    keys, steps = torch.randn(150_000), itertools.count()
    shift = torch.compile(lambda y, name: y + len(name), backend="eager", dynamic=False)

    def batches():
        while True:
            time.sleep(0.04 * (fault == "loader"))
            yield x

    class Optimizer(torch.optim.SGD):
        def step(self):
            for _ in range(150 * (fault == "optimizer")):
                torch._foreach_norm(self.param_groups[0]["params"])
                torch._foreach_mul(self.param_groups[0]["params"], 2.0)
            super().step()

    def loss(model, batch):
        if fault == "operator":
            keys.sort()
        if fault == "rank" and case.rank == 1:
            time.sleep(0.08)
        if case.variant == "recompile":
            shift(batch, str(next(steps)) if fault else "")
        return model(batch).square().mean()

    return Training(model=model, batches=batches(), loss=loss, optimizer=Optimizer)


@pytest.mark.hwbench(variant="loader")
@pytest.mark.hwbench(variant="operator")
@pytest.mark.hwbench(variant="optimizer")
@pytest.mark.hwbench(variant="recompile")
@pytest.mark.hwbench(variant="rank", world_size=2)
def test_it(hwbench):
    hwbench(planted, fault=FAULT)
"""

CAUSES = {
    "loader": r"input \+",
    "operator": r"forward \+.* ms per step; aten::sort \+",
    "optimizer": r"optimizer \+.* ms per step; aten::",
    "recompile": r"recompiles: 1 per step, from 0",
    "rank": r"rank 1 on .* is slow",
}


@pytest.mark.usefixtures("two_cores")
@pytest.mark.exhaustive
def test_five_planted_regressions_are_named_against_stored_baselines(project, monkeypatch):
    monkeypatch.setenv("NCCL_TOKEN", "hunter2")
    project.write("test_it.py", BENCHMARK.replace("FAULT", "None"))
    quick = ("--hw-launches=3", "--hw-steps=4")
    project.run(*quick, "--save-baseline", diagnose=True).assert_outcomes(passed=5)
    project.write("test_it.py", BENCHMARK.replace("FAULT", "hwbench.case.variant"))
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    result = project.run(*quick, "--compare-baseline", "--hw-traces=traces", diagnose=True)
    result.assert_outcomes(failed=5)
    for case, cause in zip(project.cases, CAUSES.values(), strict=True):
        assert re.match(cause, case["comparison"]["judgement"]["causes"][0]), case["id"]
        [trace] = case["traces"]
        events = json.loads(gzip.decompress(Path(trace).read_bytes()))["traceEvents"]
        assert {"aten::addmm", "hwbench::backward"} <= {event.get("name") for event in events}
        assert len(case["measurement"]["launches"]) == 3
    result.stdout.fnmatch_lines(["  where:   input +*", "  changed: NCCL_ALGO none -> Ring"])
    saved = [path.read_text() for path in project.path.rglob("*.json")]
    assert not any("hunter2" in text for text in saved)
