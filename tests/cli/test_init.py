"""A newcomer's first minutes, from the built wheel."""

import json
import os
import shlex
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


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("--script train.py", '"train.py"'),
        ("--script train.py -- --lr 0.1", '"train.py", "--lr", "0.1"'),
        (
            "--script -- sh -c 'python train.py \"@{é}\"'",
            '"sh", "-c", "python train.py \\"@{é}\\""',
        ),
        ("--script -- -m pkg.train lr=1", '"pkg/train.py", "lr=1", module="pkg.train"'),
    ],
)
def test_any_command_becomes_the_benchmark(project, words, call):
    for name in ("train.py", "pkg/train.py"):
        project.write(name, "")
    assert main(["init", *shlex.split(words)]) == 0
    assert f"hwbench.script({call})\n" in (project.path / "benchmarks/test_training.py").read_text()


def test_a_command_that_is_absent_or_holds_a_secret_is_refused(tmp_path, capsys):
    assert main(["init", str(tmp_path), "--script", "--", "./absent.sh"]) == 4
    assert main(["init", str(tmp_path), "--script", "--", "make", "HF_TOKEN=Zq7vK2mXw9Lp"]) == 4
    assert "holds a secret" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_device_that_cannot_be_counted_gets_no_counting_job(tmp_path):
    assert main(["init", str(tmp_path), "--device=trn1", "--count-only"]) == 4
    assert main(["init", str(tmp_path), "--script=absent.py"]) == 4
    assert not list(tmp_path.iterdir())
    assert main(["init", str(tmp_path), "--device=trn1"]) == 0
    workflow = yaml.safe_load((tmp_path / ".github/workflows/hwbench.yml").read_text())
    assert list(workflow["jobs"]) == ["measure"]
