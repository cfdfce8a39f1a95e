"""A run's files never show an earlier run, and never replace anything else."""

import json
import subprocess
import sys

import pytest

from pytest_hwbench.cli import main
from pytest_hwbench.records.results import Results
from pytest_hwbench.reports.markdown import markdown

FLAGS = ["--hw-json=results.json", "--hw-markdown", "report.md"]
GREEN = Results(
    format=1, created_at="2026-01-01T00:00:00Z", cases=[{"id": "old", "outcome": "passed"}]
)


@pytest.fixture(autouse=True)
def _last_run(project):
    project.write("results.json", GREEN.model_dump_json())
    project.write("report.md", markdown(GREEN))


def assert_failed_for(project, cause):
    results = json.loads((project.path / "results.json").read_text())
    assert results["cases"] == []
    assert cause in results["errors"][0]
    report = (project.path / "report.md").read_text()
    assert "the run failed" in report
    assert cause in report


@pytest.mark.parametrize(
    ("arguments", "files", "cause"),
    [
        (["--compare-ref=main"], {}, "not a git repository"),
        (["--hw-threshold=5"], {}, "expected a percentage"),
        (["--hw-threshold"], {}, "expected one argument"),
        (["--compare-basline"], {}, "did you mean --compare-baseline?"),
        (["--quux"], {}, "unrecognized arguments: --quux"),
        (["--compare-baseline", "nowhere.py"], {}, "not found: nowhere.py"),
        (["--compare-baseline"], {"test_a.py": "import absent"}, "No module named 'absent'"),
        ([], {"conftest.py": "import absent"}, "No module named 'absent'"),
        ([], {"conftest.py": "def pytest_configure(): 1 / 0"}, "before it ran its tests"),
        ([], {"conftest.py": "def pytest_runtestloop(): 1 / 0"}, "ended with status 3"),
    ],
)
def test_an_early_failure_replaces_the_last_runs_reports(project, arguments, files, cause):
    for name, text in files.items():
        project.write(name, text)
    assert project.pytester.runpytest(*FLAGS, *arguments).ret != 0
    assert_failed_for(project, cause)


def test_so_it_does_for_reports_in_the_ini_file_and_the_environment(project, monkeypatch):
    project.pytester.makeini("[pytest]\nhw_json = results.json\naddopts = --hw-html=report.html")
    project.write("report.html", "<!doctype html><title>hwbench: 1 passed</title>")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--hw-markdown=report.md")
    project.pytester.runpytest_subprocess("--hw-scale=huge")
    assert_failed_for(project, "unknown scale")
    assert "unknown scale" in (project.path / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["trian.py"], "trian.py is not a file"),
        (["--world-size=0", "train.py"], "expected a whole number"),
        ([], "name the command"),
        (["--tb=x", "train.py"], "unrecognized arguments: --tb=x"),
    ],
)
def test_so_it_does_for_hwbench_run(project, arguments, cause):
    project.pytester.makeini("[pytest]\nhw_markdown = report.md")
    try:
        status = main(["run", "--hw-json=results.json", *arguments])
    except SystemExit as stop:
        status = stop.code
    assert status == 4
    assert_failed_for(project, cause)


def test_a_run_that_can_write_nothing_leaves_no_old_report(project):
    project.write("conftest.py", "import os; os.kill(os.getpid(), 9)")
    assert subprocess.run([sys.executable, "-m", "pytest", *FLAGS], capture_output=True).returncode
    assert not {"results.json", "report.md"} & {path.name for path in project.path.iterdir()}


@pytest.mark.parametrize("arguments", [["--collect-only"], ["--help"], ["--co", "--quux"]])
def test_what_is_not_a_run_leaves_the_reports_alone(project, arguments):
    project.pytester.runpytest(*FLAGS, *arguments)
    assert (project.path / "report.md").read_text() == markdown(GREEN)


@pytest.mark.parametrize("flag", ["--hw-json", "--hw-markdown", "--hw-html"])
@pytest.mark.parametrize(
    ("others", "message"), [([], "was not overwritten"), (["--hw-scale=huge"], "unknown scale")]
)
def test_an_input_is_never_replaced(project, flag, others, message):
    test = project.write("test_a.py", "def test_a(): pass")
    result = project.pytester.runpytest(f"{flag}=test_a.py", *others)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()
    assert test.read_text() == "def test_a(): pass"


@pytest.mark.parametrize("flag", ["--hw-markdown", "--junitxml"])
def test_two_outputs_can_not_share_a_file(project, flag):
    (project.path / "link").symlink_to("out")
    result = project.pytester.runpytest("--hw-json=out", f"{flag}=link")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert f"--hw-json and {flag} both name" in result.stderr.str()
