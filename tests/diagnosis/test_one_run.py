"""What a run with nothing to compare with says of a real job."""

import re
import subprocess
import sys

import pytest
import torch

from pytest_hwbench.diagnosis.breakdown import Breakdown
from pytest_hwbench.records.files import read_record
from pytest_hwbench.records.results import Results
from pytest_hwbench.reports.one_run import advice, one_run_report
from pytest_hwbench.reports.page import page

JOB = """
    import os, sys, time
    import torch

    waste = sys.argv[1]

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 80

        def __getitem__(self, index):
            time.sleep(0.04 * (waste == "loader"))
            return torch.ones(4)

    class Model(torch.nn.Linear):
        def forward(self, x):
            time.sleep(0.01)
            until = time.thread_time() + 0.3 * (not torch.is_grad_enabled())
            while time.thread_time() < until:
                pass
            return super().forward(x)

    @torch.compile(backend="eager", dynamic=False)
    def scaled(loss, name):
        return loss * len(name)

    model = net = Model(4, 1)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for step, batch in enumerate(torch.utils.data.DataLoader(Rows())):
        loss = model(batch).sum()
        if waste == "recompiles":
            loss = scaled(loss, "a" * (step // 10 + 1))
        time.sleep(0.04 * (waste == "rank" and os.environ["RANK"] == "1"))
        loss.backward()
        optimizer.step()
        if step == 40 and waste != "recompiles":
            with torch.no_grad():
                net(batch)
"""
ON_A_CARD = """
    import sys
    import torch

    wasteful = sys.argv[1] == "wasteful"
    model = torch.nn.Linear(64, 64).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(torch.ones(800, 64), 8, pin_memory=not wasteful)
    for batch in loader:
        batch = batch.to("cuda", non_blocking=not wasteful)
        with torch.autocast("cuda", torch.bfloat16, enabled=not wasteful):
            loss = model(batch).sum()
        loss.backward()
        optimizer.step()
        if wasteful:
            print(loss.item())
"""


def run(project, script, *words):
    project.write("train.py", script)
    command = [sys.executable, "-m", "pytest_hwbench.cli", "run", "--hw-json=results.json", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = read_record(project.path / "results.json", Results)
    assert one_run_report(results.cases[0]) in done.stdout
    return results


def test_the_parts_add_up_and_a_starved_loader_is_named_with_its_cost(project):
    results = run(project, JOB, "train.py", "loader")
    [case] = results.cases
    found = Breakdown.of(case.measurement)
    assert sum(found.parts.values()) == pytest.approx(case.metrics["job_seconds"].value)
    assert found.parts["input wait"] > found.parts["forward"] > 0
    assert found.parts["evaluation"] > 0
    assert found.lines[0][0].function == "Rows.__getitem__"
    [text] = advice(case)
    assert 2 < float(re.search(r"wait for the loader.* up to ([\d.]+) s", text)[1]) < 6
    assert len(one_run_report(case).splitlines()) <= 20
    assert "input wait" in page([results])


@pytest.mark.exhaustive
@pytest.mark.usefixtures("two_cores")
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("train.py none", []),
        ("train.py recompiles", ["torch.compile recompiled"]),
        ("--world-size=2 train.py rank", ["the other ranks wait for rank 1"]),
    ],
)
def test_other_wastes_on_a_cpu(project, words, expected):
    found = advice(run(project, JOB, *words.split()).cases[0])
    assert [text[: len(start)] for text, start in zip(found, expected, strict=True)] == expected


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
@pytest.mark.parametrize(
    "kind", ["wasteful", pytest.param("healthy", marks=pytest.mark.exhaustive)]
)
def test_a_count_shows_syncs_pageable_copies_and_fp32(project, kind):
    [case] = run(project, ON_A_CARD, "--device=a100", "--hw-count", "train.py", kind).cases
    wasteful = [
        "each step waits for the card at train.py:16",
        "each step copies to the card and waits for that at train.py:10",
        "its matrix products run in fp32, not on tensor cores",
    ]
    assert [text.partition(": ")[0] for text in advice(case)] == wasteful * (kind == "wasteful")
