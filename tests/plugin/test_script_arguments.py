"""A baseline gates a script only with the arguments that it was saved with."""

import shutil
import tempfile
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from pytest_hwbench import cli
from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.files import FORMAT, write_record
from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.records.results import CaseResult, Results
from pytest_hwbench.verdict.judge import judge
from pytest_hwbench.workspace import arguments
from pytest_hwbench.workspace.side import Interpreter

SCRIPT = """
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
"""

TEST = """
import os
import pytest

@pytest.mark.hwbench(batch_size=2)
def test_it(hwbench, tmp_path, request):
    settings = request.path.with_name("settings.yaml")
    hwbench.script("train.py", settings, f"--out={tmp_path}/out", *os.environ["MORE"].split())
"""


def test_a_count_from_another_clone_differs_only_by_its_real_arguments(project, monkeypatch):
    project.write("first/train.py", SCRIPT)
    project.write("first/test_it.py", TEST)
    project.write("first/pytest.ini", "[pytest]")
    monkeypatch.setenv("MORE", "--token Old7Hush9 --debug")
    project.run("first", "--hw-count", "--save-baseline").assert_outcomes(passed=1)
    shutil.copytree(project.path / "first", project.path / "second")
    shutil.rmtree(project.path / "second/__pycache__", ignore_errors=True)
    monkeypatch.setenv("MORE", "--token New7Hush9")
    result = project.run("second", "--hw-count", "--compare-baseline")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*work-changed*--debug*", "*variant=*", "*--save-baseline*"])
    [case] = project.cases
    same = ["{project}/settings.yaml", "--out={tmp}/test_it_cpu_fp32_ws1_/out", "--token", "SECRET"]
    assert case["count"]["script_arguments"] == same
    assert case["comparison"]["reference_count"]["script_arguments"] == [*same, "--debug"]


def test_local_folders_are_named_and_other_paths_are_kept(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    clone = tmp_path / "clone"
    (clone / ".git").mkdir(parents=True)
    here = replace(
        Interpreter.here(), cwd=str(clone / "benchmarks"), temporary=("/scratch/pytest-7",)
    )
    with tempfile.TemporaryDirectory() as fresh:
        expected = {
            f"--data={clone}/a,{clone}/b": "--data={project}/a,{project}/b",
            f"file://{clone}": "file://{project}",
            f"{clone}-old/a": "{home}/clone-old/a",
            "/scratch/pytest-7/data12/shard3": "{tmp}/data/shard3",
            f"{fresh}/out": "{tempfile}/out",
            "/datasets/small2": "/datasets/small2",
        }
    assert arguments.recorded_arguments(list(expected), here) == list(expected.values())


@pytest.mark.parametrize(
    ("before", "method", "verdict"),
    [
        (["--debug"], "stored", "work-changed"),
        ([], "stored", "regressed"),
        (None, "stored", "regressed"),
        (["--debug"], "paired-steps", "regressed"),
    ],
)
def test_only_a_baseline_that_has_arguments_is_held_to_them(measured, before, method, verdict):
    reference = measured([0.1] * 6, script_arguments=before)
    candidate = measured([0.3] * 6, script_arguments=[])
    assert judge(reference, candidate, method, Policy()).verdict == verdict


def test_compare_shows_both_and_the_next_commands(measured, tmp_path, capsys):
    BaselineStore(tmp_path / "old").save(measured([0.1] * 6, script_arguments=["--debug"]))
    case = CaseResult.of(measured([0.1] * 6, script_arguments=[]), Policy())
    case = case.model_copy(update={"command": ["hwbench", "run", "train.py"]})
    results = Results(format=FORMAT, created_at=datetime.now(UTC), cases=[case])
    write_record(tmp_path / "new.json", results)
    assert cli.main(["compare", str(tmp_path / "old"), str(tmp_path / "new.json")]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert "ran with `--debug`, and this one with no arguments" in printed
    assert "hwbench run --save-baseline --variant=NAME train.py" in printed
    assert "to replace the baseline: hwbench accept" in printed
