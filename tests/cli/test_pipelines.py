"""The steps that `hwbench init` writes, run on a pull request."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml
from hatchling.builders.wheel import WheelBuilder

from pytest_hwbench.cli import main

# It stands in for venv and pip, and keeps the file that it was asked to install.
INSTALLER = f"""#!/bin/bash
case $1 in
-m) install -D "$0" "$3/bin/pip"; install "$0.python" "$3/bin/python"; echo made >>"$3/made";;
install) cp "${{@: -1}}" "${{0%/bin/pip}}";;
*) exec {sys.executable} "$@";;
esac
"""
# The real venv and pip. Each environment borrows torch and the other libraries from this one.
BORROWER = f"""#!/bin/bash
{sys.executable} "$@" || exit
[[ $2 == venv ]] && cd "$3"/lib/*/site-packages || exit 0
echo {sysconfig.get_path("purelib")} >lent.pth
rm -rf setuptools*  # It is older than torch allows.
"""
ROOT = Path(__file__).parents[2]
PYTHON = f'#!/bin/sh\nexec {sys.executable} "$@"\n'
RECORDER = '#!/bin/sh\necho "$@" >hwbench-results/report.md\n'


@pytest.fixture
def pull_request(project, tmp_path, monkeypatch):
    """Run a job on a pull request that adds all uncommitted changes. Give its status and report."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3").write_text(INSTALLER)
    (tmp_path / "bin/python3").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(job, python=PYTHON, **environ):
        (tmp_path / "bin/python3.python").write_text(python)
        if project.git("branch", "--show-current").strip():
            project.git("switch", "--create", "change")
            project.commit()
            project.git("switch", "main")
            project.git("commit", "--allow-empty", "--message=someone else's")
            project.git("switch", "--detach")
            project.git("merge", "--no-ff", "--no-edit", "change")
        if job.startswith("hwbench-"):
            jobs = yaml.safe_load((project.path / "benchmarks/hwbench.gitlab-ci.yml").read_text())
            script = "\n".join([*jobs[".hwbench"]["before_script"], *jobs[job]["script"]])
            environ["CI_MERGE_REQUEST_DIFF_BASE_SHA"] = project.git("rev-parse", "main").strip()
        else:
            workflow = yaml.safe_load((project.path / ".github/workflows/hwbench.yml").read_text())
            steps = workflow["jobs"][job]["steps"]
            [script] = [step["run"] for step in steps if "ci.sh" in step.get("run", "")]
            environ["BASE"] = "HEAD^1"
        done = subprocess.run(["bash", "-ec", script], env=os.environ | environ | {"DEVICE": "cpu"})
        assert not project.git("status", "--porcelain")
        return done.returncode, (project.path / "hwbench-results/report.md").read_text()

    return run


def edit_starter(project, old, new):
    benchmark = project.path / "benchmarks/test_training.py"
    benchmark.write_text(benchmark.read_text().replace(old, new))


@pytest.mark.exhaustive
def test_a_pull_request_is_timed_against_its_first_parent(project, pull_request):
    main(["init"])
    project.write("pytest.ini", "[pytest]\nhw_launches = 6\nhw_steps = 5\nhw_no_diagnosis = true")
    project.commit()
    edit_starter(project, "batch: nn.", "batch: __import__('time').sleep(0.2) or nn.")
    status, report = pull_request("measure")
    assert (status, "regressed" in report) == (1, True)
    assert project.git("rev-parse", "main")[:7] in report


@pytest.mark.exhaustive
@pytest.mark.parametrize(("ci", "job"), [("github", "count"), ("gitlab", "hwbench-count")])
def test_a_pull_request_is_counted(project, pull_request, ci, job):
    main(["init", "--count-only", f"--ci={ci}"])
    project.commit()
    edit_starter(project, 'model(batch["x"])', 'model(batch["x"] + 0)')
    status, report = pull_request(job)
    assert (status, "aten::add" in report) == (1, True)
    assert 'failures="1"' in (project.path / "hwbench-results/junit.xml").read_text()


@pytest.mark.exhaustive
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_pipeline_installs_the_release_that_wrote_it(
    project, pull_request, tmp_path, monkeypatch, source
):
    (tmp_path / "bin/python3").write_text(BORROWER)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "false")  # pip reads this one the wrong way round.
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    subprocess.run(["python3", "-m", "venv", tmp_path / "mine"], check=True)
    release = wheel if source == "wheel" else f"git+file://localhost{ROOT}"
    subprocess.run([tmp_path / "mine/bin/pip", "install", "--force", "--no-deps", release])
    subprocess.run([tmp_path / "mine/bin/hwbench", "init", "--count-only"], check=True)
    project.commit()
    edit_starter(project, 'model(batch["x"])', 'model(batch["x"] + 0)')
    status, report = pull_request("count")
    assert (status, "aten::add" in report) == (1, True)
    [origin] = tmp_path.glob("cache/*-ci/*/lib/*/site-packages/pytest_hwbench-*/direct_url.json")
    assert {"wheel": "archive_info", "git": "vcs_info"}[source] in origin.read_text()


def test_the_pull_request_that_adds_the_starter_is_green(project, pull_request, capfd):
    project.write("pytest.ini", "[pytest]\nhw_launches = 3\nhw_steps = 5")
    project.write("tests/test_other.py", "import not_installed  # One day, with hwbench.")
    project.commit()
    main(["init"])
    status, report = pull_request("measure")
    assert (status, "new" in report) == (0, True)
    assert "has no benchmark yet, so every case is new" in capfd.readouterr().out


def test_environments_are_kept_and_a_base_with_other_requirements_has_its_own(
    project, pull_request, tmp_path
):
    main(["init"])
    project.write("benchmarks/requirements.txt", "torch==2.9.1")
    project.commit()
    project.write("benchmarks/requirements.txt", "torch==2.14.1")
    pull_request("measure", RECORDER)
    _, words = pull_request("measure", RECORDER, LABELS="bug,hwbench-accept")
    kept = {(x / "requirements.txt").read_text(): x for x in tmp_path.glob("cache/*-ci/*")}
    assert [(x / "made").read_text() for x in kept.values()] == ["made\n", "made\n"]
    assert f"--hw-accept=all --compare-python={kept['torch==2.9.1']}/bin/python" in words


@pytest.mark.parametrize(("changed", "runs"), [("docs/guide.md", False), ("docs/train.py", True)])
def test_only_a_change_to_documentation_passes_unrun(project, pull_request, changed, runs):
    main(["init", "--ci=gitlab"])
    project.commit()
    project.write(changed, "")
    status, report = pull_request("hwbench-measure", RECORDER)
    assert (status, "-m pytest" in report, "only documentation" in report) == (0, runs, not runs)


def test_gitlabs_pipeline_follows_its_published_schema(tmp_path):
    main(["init", str(tmp_path), "--ci=gitlab", "--device=a100", "--device=v100"])
    files = [tmp_path / ".gitlab-ci.yml", tmp_path / "benchmarks/hwbench.gitlab-ci.yml"]
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema=vendor.gitlab-ci"]
    assert subprocess.run([*check, *files]).returncode == 0
