"""A setting that pytest would ignore must not leave a run with nothing to compare."""

import pytest


@pytest.mark.parametrize(
    ("file", "section", "name", "meant"),
    [
        ("pytest.ini", "pytest", "COMPARE_REF", "compare_ref"),
        ("pytest.ini", "pytest", "--compare-ref", "compare_ref"),
        ("tox.ini", "pytest", "Hw-Threshold", "hw_threshold"),
        ("pyproject.toml", "tool.pytest.ini_options", "COMPARE-BASELINE", "compare_baseline"),
        ("pyproject.toml", "tool.pytest.ini_options", "CompareRef", "compare_ref"),
    ],
)
def test_another_spelling_of_a_setting_is_refused_by_name(pytester, file, section, name, meant):
    (pytester.path / file).write_text(f'[{section}]\n{name} = "main"\n')
    result = pytester.runpytest()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert f"unknown setting {name}; did you mean {meant}?" in result.stderr.str()
