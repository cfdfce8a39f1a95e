"""The contract with pytest-benchmark's internals."""

import json

import pytest


def test_results_reach_the_table_and_the_json(project):
    project.benchmark(after="def test_plain(): pass")
    result = project.quick("--benchmark-only", "--benchmark-json=benchmark.json")
    result.assert_outcomes(passed=1, skipped=1)
    result.stdout.fnmatch_lines(["*benchmark*small scale, synthetic data*", "Name (time in*"])
    [benchmark] = json.loads((project.path / "benchmark.json").read_text())["benchmarks"]
    [case] = project.cases
    assert benchmark["fullname"] == case["id"]
    assert benchmark["stats"]["data"] == case["measurement"]["launches"][0]["step_seconds"]
    assert benchmark["extra_info"]["samples_per_second"] == case["samples_per_second"]
    assert benchmark["stats"]["ops"] * 4 == pytest.approx(case["samples_per_second"])


def test_the_wide_table_is_shown_only_when_asked_for(project, monkeypatch):
    project.benchmark()
    monkeypatch.setenv("COLUMNS", "80")
    result = project.quick()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("Name (time in*")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--benchmark-columns=median")
    project.quick().stdout.fnmatch_lines(["Name (time in*Median"])


def test_benchmark_skip_skips_cases(project):
    project.benchmark(after="def test_plain(): pass")
    project.run("--benchmark-skip").assert_outcomes(passed=1, skipped=1)
