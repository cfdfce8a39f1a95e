"""A newcomer's first minutes, from the built wheel."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from hatchling.builders.wheel import WheelBuilder

from pytest_hwbench.cli import main

ROOT = Path(__file__).parents[2]


def test_the_wheel_writes_a_starter_that_runs(project, tmp_path, monkeypatch):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        names = archive.namelist()
    assert "pytest_hwbench/py.typed" in names
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)
    assert all(name.startswith("pytest_hwbench") for name in names)

    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    subprocess.run([sys.executable, "-m", "pytest_hwbench.cli", "init"], check=True)
    project.write(
        "conftest.py",
        "import pytest_hwbench\nassert '/site/pytest_hwbench' in pytest_hwbench.__file__",
    )
    project.quick("benchmarks", "--hw-html=report.html").assert_outcomes(passed=1)
    assert "test_mlp" in (project.path / "report.html").read_text()


def test_init_names_the_devices_and_overwrites_nothing(project, capsys):
    mine = project.write("benchmarks/test_training.py", "# mine")
    assert main(["init", "--device=v100", "--device=cpu", "--workloads"]) == 0
    assert mine.read_text() == "# mine"
    assert "kept benchmarks/test_training.py" in capsys.readouterr().out
    workflow = yaml.safe_load((project.path / ".github/workflows/hwbench.yml").read_text())
    assert workflow["jobs"]["measure"]["strategy"]["matrix"] == {"device": ["v100", "cpu"]}
    assert "pytest-hwbench[workloads]" in (project.path / "benchmarks/requirements.txt").read_text()
    listed = project.run("--collect-only", "-q", "-m", "v100").outlines
    assert sum("[v100-fp32-ws1]" in line for line in listed) == 4


@pytest.mark.parametrize(
    ("url", "vcs", "pinned"),
    [
        ("file:///src/hwbench", True, "git+file://localhost/src/hwbench@abc123"),
        ("https://example.org/hwbench.git", True, "git+https://example.org/hwbench.git@abc123"),
        ("file:///dist/hwbench.whl", False, "file:///dist/hwbench.whl"),
    ],
)
def test_the_requirements_name_where_this_release_came_from(project, url, vcs, pinned):
    origin = {"url": url} | ({"vcs_info": {"vcs": "git", "commit_id": "abc123"}} if vcs else {})
    project.write("pytest_hwbench-9.dist-info/METADATA", "Name: pytest-hwbench\nVersion: 9")
    project.write("pytest_hwbench-9.dist-info/direct_url.json", json.dumps(origin))
    subprocess.run([sys.executable, "-m", "pytest_hwbench.cli", "init"], check=True)
    requirements = (project.path / "benchmarks/requirements.txt").read_text()
    assert requirements.splitlines()[-1] == f"pytest-hwbench[torch] @ {pinned}"


def test_the_starter_workflow_gates_a_pull_request(project, tmp_path):
    main(["init"])
    project.write("pytest.ini", "[pytest]\nhw_launches = 6\nhw_steps = 5\nhw_no_diagnosis = true")
    project.commit()
    benchmark = project.path / "benchmarks/test_training.py"
    slowed = "batch: __import__('time').sleep(0.2) or nn."
    benchmark.write_text(benchmark.read_text().replace("batch: nn.", slowed))
    workflow = yaml.safe_load((project.path / ".github/workflows/hwbench.yml").read_text())
    [script] = [x["run"] for x in workflow["jobs"]["measure"]["steps"] if "env" in x]
    (tmp_path / "venv").symlink_to(sys.prefix)
    summary = tmp_path / "summary.md"
    given = {"RUNNER_TEMP": tmp_path, "GITHUB_STEP_SUMMARY": summary, "BASE": "main"}
    done = subprocess.run(["bash", "-ec", script], env={**os.environ, **given, "DEVICE": "cpu"})
    assert done.returncode == 1
    assert "regressed" in summary.read_text()
