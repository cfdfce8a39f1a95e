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
    assert all(name.startswith(("pytest_hwbench", "hwbench.pth")) for name in names)

    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    subprocess.run([sys.executable, "-m", "pytest_hwbench.cli", "init"], check=True)
    project.write(
        "conftest.py",
        "import pytest_hwbench\nassert '/site/pytest_hwbench' in pytest_hwbench.__file__",
    )
    project.write("mine/__init__.py", "")
    project.write("src/also_mine/__init__.py", "")
    benchmark = project.path / "benchmarks/test_training.py"
    benchmark.write_text(benchmark.read_text() + "import mine, also_mine\n")
    # Not through pytester, which puts the working folder on the path.
    quick = ["--hw-launches=1", "--hw-steps=5", "--hw-html=report.html"]
    subprocess.run([sys.executable, "-P", "-m", "pytest", "benchmarks", *quick], check=True)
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


@pytest.fixture
def pull_request(project, tmp_path):
    """Run a step of the starter workflow on a pull request that adds all uncommitted changes."""

    def run(name, **environ):
        project.git("switch", "--create", "change")
        project.commit()
        project.git("switch", "main")
        project.git("commit", "--allow-empty", "--message=someone else's")
        project.git("switch", "--detach")
        project.git("merge", "--no-ff", "--no-edit", "change")
        workflow = yaml.safe_load((project.path / ".github/workflows/hwbench.yml").read_text())
        steps = [step for job in workflow["jobs"].values() for step in job["steps"]]
        [script] = [step["run"] for step in steps if step.get("name") == name]
        given = {"RUNNER_TEMP": tmp_path, "GITHUB_STEP_SUMMARY": tmp_path / "summary.md"}
        given |= {"GITHUB_EVENT_NAME": "pull_request", "DEVICE": "cpu", **environ}
        return subprocess.run(["bash", "-ec", script], env=os.environ | given).returncode

    return run


@pytest.mark.exhaustive
def test_the_starter_workflow_gates_a_pull_request_against_its_first_parent(
    project, tmp_path, pull_request
):
    main(["init"])
    project.write("pytest.ini", "[pytest]\nhw_launches = 6\nhw_steps = 5\nhw_no_diagnosis = true")
    project.commit()
    benchmark = project.path / "benchmarks/test_training.py"
    slowed = "batch: __import__('time').sleep(0.2) or nn."
    benchmark.write_text(benchmark.read_text().replace("batch: nn.", slowed))
    (tmp_path / "venv").symlink_to(sys.prefix)
    assert pull_request("Run the benchmarks") == 1
    summary = (tmp_path / "summary.md").read_text()
    assert "regressed" in summary
    assert project.git("rev-parse", "main")[:7] in summary


@pytest.mark.exhaustive
@pytest.mark.parametrize("accepted", ["false", "true"])
def test_the_starter_workflow_counts_a_pull_request(project, tmp_path, pull_request, accepted):
    main(["init", "--count-only"])
    project.commit()
    benchmark = project.path / "benchmarks/test_training.py"
    benchmark.write_text(
        benchmark.read_text().replace('model(batch["x"])', 'model(batch["x"] + 0)')
    )
    (tmp_path / "venv").symlink_to(sys.prefix)
    assert pull_request("Count the work", ACCEPTED=accepted) == (accepted == "false")
    assert "aten::add" in (tmp_path / "summary.md").read_text()


def test_the_pull_request_that_adds_the_starter_is_green(project, tmp_path, pull_request, capfd):
    project.write("pytest.ini", "[pytest]\nhw_launches = 3\nhw_steps = 5")
    project.write("tests/test_other.py", "import not_installed  # One day, with hwbench.")
    project.commit()
    main(["init"])
    (tmp_path / "venv").symlink_to(sys.prefix)
    assert pull_request("Run the benchmarks") == 0
    assert "has no benchmark yet, so every case is new" in capfd.readouterr().out
    assert "new" in (tmp_path / "summary.md").read_text()


INSTALLER = """#!/bin/bash
if [[ $1 == -m ]]; then install -D "$0" "$3/bin/pip"; else cp "${@: -1}" "${0%/bin/pip}"; fi
"""


@pytest.mark.parametrize(
    ("changed", "installed"),
    [
        ("README.md", {"venv": "torch==2.9.1"}),
        ("benchmarks/requirements.txt", {"venv": "torch==2.14.1", "base-venv": "torch==2.9.1"}),
    ],
)
def test_a_base_with_other_requirements_gets_its_own_environment(
    project, tmp_path, pull_request, changed, installed
):
    """With a stand-in for venv and pip, which keeps the file that it was asked to install."""
    main(["init"])
    project.write("benchmarks/requirements.txt", "torch==2.9.1")
    project.commit()
    project.write(changed, "torch==2.14.1")
    (tmp_path / "python3").write_text(INSTALLER)
    (tmp_path / "python3").chmod(0o755)
    assert pull_request("Install", PATH=f"{tmp_path}:{os.environ['PATH']}") == 0
    assert {x.parent.name: x.read_text() for x in tmp_path.glob("*/requirements.txt")} == installed


def test_a_device_that_cannot_be_counted_gets_no_counting_job(tmp_path):
    assert main(["init", str(tmp_path), "--device=trn1", "--count-only"]) == 4
    assert main(["init", str(tmp_path), "--script=absent.py"]) == 4
    assert not list(tmp_path.iterdir())
    assert main(["init", str(tmp_path), "--device=trn1"]) == 0
    workflow = yaml.safe_load((tmp_path / ".github/workflows/hwbench.yml").read_text())
    assert list(workflow["jobs"]) == ["measure"]
