"""Limits and named thresholds, from the marker, the ini file and the command line."""

import pytest

from pytest_hwbench.plugin.configuration import read_options

BENCHMARK = """
import pytest
from pytest_hwbench import Operation, record


def gemm(case):
    import torch

    record("matrix_bytes", 1024, unit="B", better="lower")
    return Operation(run=torch.matmul, inputs=(torch.ones(16, 16),) * 2, flops=8192)


@pytest.mark.hwbench(limits=["flops_per_second>=1"], threshold={"matrix_bytes": "1%"})
def test_passes(hwbench):
    assert hwbench(gemm).metrics["matrix_bytes"] == 1024


@pytest.mark.hwbench(limits="flops_per_second>=1e20")
def test_too_slow(hwbench):
    hwbench(gemm)
"""


def test_a_broken_limit_is_an_ordinary_failure(project):
    project.write("test_it.py", BENCHMARK)
    result = project.quick("--hw-threshold=matrix_bytes=3%", "--hw-limit=matrix_bytes<=1024")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        ["*too_slow*: flops_per_second is *limit is flops_per_second>=1e+20"]
    )
    assert [case["metrics"]["matrix_bytes"]["threshold"] for case in project.cases] == [0.01, 0.03]


def test_a_misspelt_limit_fails_the_run(project):
    project.write("test_it.py", BENCHMARK)
    result = project.quick("-k", "passes", "--hw-limit=matrix_byts<=1")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["*unknown metric 'matrix_byts'; did you mean 'matrix_bytes'?*"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", "[pytest]\nhw_limit = a>=1\nhw_threshold =\n  7%\n  a=1%\n  b=2%"),
        (
            "pyproject.toml",
            "[tool.pytest.ini_options]\nhw_limit = ['a>=1']\nhw_threshold = ['7%', 'a=1%', 'b=2%']",
        ),
    ],
)
def test_the_command_line_adds_to_the_ini_files_rules(pytester, name, text):
    (pytester.path / name).write_text(text)
    options = read_options(pytester.parseconfig("--hw-threshold=b=9%", "--hw-limit=b<=2"))
    assert dict(options.thresholds) == {None: 0.07, "a": 0.01, "b": 0.09}
    assert list(map(str, options.limits)) == ["a>=1", "b<=2"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("table", ["tool.pytest", "tool.pytest.ini_options"])
@pytest.mark.parametrize("value", ["'7%'", "['7%']"])
def test_a_threshold_is_one_value_or_a_list_in_either_table(pytester, table, value):
    pytester.makepyprojecttoml(f"[{table}]\nhw_threshold = {value}")
    assert read_options(pytester.parseconfig()).thresholds == ((None, 0.07),)
