"""The settings, switches and arguments that a failure shows, and comparing two commands."""

import subprocess
import sys

import pytest

from pytest_hwbench.diagnosis.edits import edits
from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.reports.explanation import explain
from pytest_hwbench.verdict import judge

SCRIPT = """
    import sys, time
    import torch, yaml

    settings = yaml.safe_load(open("job.yaml"))
    torch.autograd.set_detect_anomaly(settings["debug"])
    table = torch.ones(settings["table"])
    model, rows = torch.nn.Linear(4, 1), int(sys.argv[-1])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for step in range(60):
        time.sleep(settings["log"]["pause"])
        model(torch.ones(rows, 4)).mean().backward()
        optimizer.step()
"""
SETTINGS = "debug: {}\ntable: {}\nlog:\n  pause: {}\n  api_key: {}\n"


def run(*words):
    command = [sys.executable, "-m", "pytest_hwbench.cli", "run", "--hw-json=results.json", *words]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_failure_shows_a_yaml_value_a_switch_and_the_line_that_took_memory(project):
    project.write("train.py", SCRIPT)
    project.write("unread.yaml", "a: 1")
    project.write("job.yaml", SETTINGS.format(False, 1, 0.01, "old-hunter2"))
    project.commit()
    project.write("unread.yaml", "a: 2")
    project.write("job.yaml", SETTINGS.format(True, 2**26, 0.05, "new-hunter2"))
    done = run("--compare-ref=main", "train.py", "2")
    [case] = project.cases
    changed = {each["name"]: (each["before"], each["after"]) for each in case["changed"]}
    assert changed == {
        "torch.autograd.set_detect_anomaly": ("False", "True"),
        "job.yaml: log.pause": ("0.01", "0.05"),
        "job.yaml: debug": ("False", "True"),
        "job.yaml: table": ("1", "67108864"),
        "job.yaml": (None, None),
    }
    assert done.stdout.index("job.yaml: log.pause 0.01 -> 0.05") < done.stdout.index("where:")
    assert [cause["line"] for cause in case["causes"]] == [11, 7]
    assert "train.py:7: the memory that it takes during set-up is" in done.stdout
    assert "hunter2" not in done.stdout + (project.path / "results.json").read_text()


def test_two_commands_are_compared_by_their_samples_per_second(project):
    project.write("train.py", SCRIPT)
    project.write("job.yaml", SETTINGS.format(False, 1, 0.02, ""))
    done = run("--compare-command=train.py --rows 2", "train.py", "--rows", "8")
    [case] = project.cases
    assert (done.returncode, case["verdict"]) == (0, "improved"), done.stdout
    assert 1 < case["change"]["low"] < case["change"]["high"] < 7
    assert "the work differs: samples per step 2 -> 8" in done.stdout
    assert "changed: --rows 2 -> 8" in done.stdout
    assert "is the same command" in run("--compare-command=train.py 2", "train.py", "2").stdout


def test_commands_with_samples_of_other_lengths_are_compared_by_their_tokens(measured):
    policy = Policy(expects_other_work=True)
    short = measured([0.1] * 5, each_launch={"tokens": 1000})
    long = measured([0.2] * 5, each_launch={"tokens": 4000}, memory_mib=4000, losses=[9.0] * 4)
    case = judge.conclude(long, judge.compare(short, long, policy, "paired-steps", "a"), policy)
    assert (case.verdict, case.change.estimate) == ("improved", pytest.approx(1))
    assert case.metrics["samples_per_second"].change.estimate == pytest.approx(-0.5)
    assert "500 -> 1,000 tokens/s" in explain(case, "")


@pytest.mark.parametrize(
    ("name", "text", "setting"),
    [
        ("a.yaml", "data:\n  loader:\n    workers: {} # cores\n  seed: 1\n", "data.loader.workers"),
        ("a.json", '{{\n "data": {{\n  "workers": {},\n  "seed": 1\n }}\n}}\n', "data.workers"),
        ("a.toml", "seed = 1\n[data]\nworkers = {}\n", "data.workers"),
        ("a.py", "import os\nWORKERS = {}\n", "WORKERS"),
    ],
)
def test_a_setting_is_found_in_any_format_however_the_file_was_saved(tmp_path, name, text, setting):
    old, new = tmp_path / "old", tmp_path / "new"
    for tree in (old, new):
        tree.mkdir()
    (old / name).write_text(text.format(4))
    (new / name).write_text(text.format(4), encoding="utf-8-sig", newline="\r\n")
    assert list(edits(name, old, new)) == []
    (new / name).write_text(text.format(0), encoding="utf-8-sig", newline="\r\n")
    assert list(map(str, edits(name, old, new))) == [f"{name}: {setting} 4 -> 0", name]


def test_of_several_upgrades_the_likeliest_gets_a_command_of_its_own(measured):
    def side(seconds, **stack):
        made = measured([seconds] * 5)
        known = {"stack": made.environment.stack | stack, "distributions": {"PIL": "pillow"}}
        return made.model_copy(update={"environment": made.environment.model_copy(update=known)})

    old, new = side(0.1, PIL="10.0", transformers="4.1"), side(0.2, PIL="11.0", transformers="4.2")
    case = judge.conclude(new, judge.compare_stored(old, new, Policy(), []), Policy())
    assert [each.name for each in case.changed] == ["transformers", "PIL"]
    assert "--compare-package=transformers==4.1" in explain(case, "")
