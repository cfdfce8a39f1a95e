"""No output of a real run holds a secret."""

import pytest

from pytest_hwbench import cli

SCRIPT = """
import os, sys
import torch

if "--crash" in sys.argv:
    print(sys.argv, os.environ["HF_TOKEN"], os.environ["LATE_PASSWORD"], flush=True)
    raise RuntimeError(f"refused {sys.argv[2]}")
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
"""

TESTS = """
import os
import pytest

AUTH, URL_PASSWORD, LATE, OWN = (f"{x}'Hush{9}" for x in ("Auth", "Url", "Late", "Own"))

@pytest.mark.hwbench(batch_size=2)
def test_crashes(hwbench, monkeypatch):
    monkeypatch.setenv("LATE_PASSWORD", LATE)
    print("logging in with", AUTH)
    hwbench.script("train.py", "--auth", AUTH, "--pad-token", "<pad>", "--crash")

@pytest.mark.hwbench(batch_size=2)
def test_fails_afterwards(hwbench):
    hwbench.script("train.py", f"--data=https://me:{URL_PASSWORD}@example.com", f"hub.token={OWN}")
    raise ValueError(f"{OWN} {URL_PASSWORD} {os.environ['HF_TOKEN']}")
"""


def test_no_output_holds_what_a_script_or_its_test_printed(project, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "Variable7Hush9")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    project.write("train.py", SCRIPT)
    project.write("test_it.py", TESTS)
    files = {"--hw-markdown": "r.md", "--hw-html": "r.html", "--junitxml": "r.xml"}
    files["--hw-debug-log"] = "debug.log"
    flags = [f"{flag}={name}" for flag, name in files.items()]
    result = project.quick("-n1", "--showlocals", "-o", "junit_logging=all", *flags)
    result.assert_outcomes(failed=2)
    texts = {name: (project.path / name).read_text() for name in [*files.values(), "results.json"]}
    texts["terminal"] = result.stdout.str() + result.stderr.str()
    for name, text in texts.items():
        assert "Hush9" not in text, name
        assert "refused SECRET" in text, name
    crashed, measured = project.cases
    assert "'--pad-token', '<pad>'" in crashed["error"]
    assert measured["measurement"]["script_arguments"] == [
        "--data=https://me:SECRET@example.com",
        "hub.token=SECRET",
    ]


@pytest.mark.parametrize(
    "wrong", ["--hub-token=Early7Hush9", "--hw-data=https://me:Early7Hush9@example.com"]
)
def test_an_early_failure_does_not_repeat_a_secret(pytester, wrong):
    result = pytester.runpytest_subprocess("--hw-json=results.json", wrong)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    for text in (result.stderr.str(), (pytester.path / "results.json").read_text()):
        assert "SECRET" in text
        assert "Hush9" not in text


def test_a_command_does_not_repeat_a_secret_that_it_refuses(capsys):
    with pytest.raises(SystemExit):
        cli.main(["calibrate", "--hub-token=Refused7Hush9"])
    assert "unrecognized arguments: --hub-token=SECRET" in capsys.readouterr().err
