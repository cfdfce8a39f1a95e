"""The workflows' shell steps, run by bash with real git. tox and gh only record their arguments."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from pytest_hwbench.plugin.configuration import read_options

WORKFLOWS = Path(__file__).parents[2] / ".github/workflows"
FLEET = {
    "v100": {"count": 8, "price": 24},
    "a100": {"count": 4, "hosts": ["a", "b"]},
    "trn1": {"count": 32, "price": 21.5},
}
RECORDER = """#!/bin/bash
(IFS=$'\\t'; echo "$*") >> "$RUNNER_TEMP/calls"
for word; do if [[ $word == --hw-markdown=* ]]; then echo report > "${word#*=}"; fi; done
exit "${STATUS:-0}"
"""


@pytest.fixture
def temp(tmp_path):
    (folder := tmp_path / "runner temp/tox/bin").mkdir(parents=True)
    for name in ("tox", "gh"):
        (folder / name).write_text(RECORDER)
        (folder / name).chmod(0o755)
    return folder.parents[1]


@pytest.fixture
def step(temp):
    def run(workflow, name, cwd=temp, **environ):
        jobs = yaml.safe_load((WORKFLOWS / workflow).read_text())["jobs"].values()
        [script] = [s["run"] for job in jobs for s in job.get("steps", []) if s.get("name") == name]
        defaults = {
            "PATH": f"{temp}/tox/bin:{os.environ['PATH']}",
            "RUNNER_TEMP": str(temp),
            "GITHUB_STEP_SUMMARY": str(temp / "summary"),
            "GITHUB_SHA": "main",
            "GITHUB_RUN_ID": "1",
            "GITHUB_RUN_ATTEMPT": "1",
        }
        return subprocess.run(["bash", "-ec", script], cwd=cwd, env=defaults | environ).returncode

    return run


@pytest.fixture
def origin(project):
    """A repository, and a way to clone it as actions/checkout does."""
    project.write("baselines/v100/a.json", "old")
    project.write("baselines/a100/a.json", "old")
    project.commit()

    def clone(name):
        project.git("clone", "--depth=1", project.path.as_uri(), name)
        return project.path / name

    return clone


def calls(temp):
    return [line.split("\t") for line in (temp / "calls").read_text().splitlines()]


def machines(step, temp, device):
    output = temp / "output"
    given = {"HWBENCH_FLEET": json.dumps(FLEET), "DEVICE": device, "GITHUB_OUTPUT": str(output)}
    assert step("measure.yml", "Choose the machines", WORKFLOWS.parents[1], **given) == 0
    return json.loads(output.read_text().removeprefix("machines="))


def download(temp, files):
    for name, text in files.items():
        (path := temp / "results" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@pytest.mark.parametrize(
    ("device", "purpose", "environ", "expected"),
    [
        ("v100", "pull-request", {}, {"baseline_ref": "main", "approve_edits": False}),
        ("a100", "pull-request", {"EDITS_APPROVED": "true"}, {"approve_edits": True}),
        ("a100", "nightly", {}, {"hosts": ("a", "b"), "price": None, "require": ((4, "a100"),)}),
        ("trn1", "nightly", {"SHARD": "2/3"}, {"profile": "nightly", "require": ((32, "trn1"),)}),
        ("v100", "baselines", {}, {"save_baseline": True, "price": {"": 3.0}}),
    ],
)
def test_the_plugin_accepts_each_run(step, temp, pytester, device, purpose, environ, expected):
    environ = {"SHARD": "1/1", "HEADLINE": "true", "STATUS": "1"} | environ
    [machine] = machines(step, temp, device)
    environ |= {name: machine[name.lower()] for name in ("COUNT", "PRICE", "HOSTS")}
    assert step("measure.yml", "Run the benchmarks", DEVICE=device, PURPOSE=purpose, **environ) == 1
    assert (temp / "summary").read_text() == "report\n"
    assert {tuple(call[:4]) for call in calls(temp)} == {("run", "-e", device, "--")}
    configs = [pytester.parseconfig(*call[4:]) for call in calls(temp)]
    *before, options = map(read_options, configs)
    assert [each.precompile for each in before] == [True] * (device == "trn1")
    assert {name: getattr(options, name) for name in expected} == expected
    assert options.compare_baseline != options.save_baseline
    assert options.json == temp / f"results/{device}-{environ['SHARD'][0]}/results.json"
    assert configs[-1].option.markexpr == f"{device} and headline"
    job = yaml.safe_load((WORKFLOWS / "measure.yml").read_text())["jobs"]["measure"]
    *steps, upload = job["steps"]
    assert all(
        0 < each.time_limit < 60 * steps[-1]["timeout-minutes"] for each in [*before, options]
    )
    assert sum(each.get("timeout-minutes", 0) for each in steps) < job["timeout-minutes"]
    assert upload["if"] == "${{ always() }}"


def test_every_machine_of_the_fleet_gets_a_job(step, temp):
    assert [machine["device"] for machine in machines(step, temp, "all")] == list(FLEET)


@pytest.mark.parametrize(
    ("fleet", "message"),
    [
        ("", "it is not set"),
        ("{'v100': 8}", "line 1 column 2"),
        ("[]", "a key for each device"),
        ('{"v100": {"cuont": 8}}', "no keys but count, price, hosts"),
        ('{"v100": {"count": "8"}}', "v100 needs a count"),
        ('{"v100": {"count": 8, "price": "$3"}}', "must be a number"),
        ('{"v100": {"count": 8, "hosts": "a"}}', "a list of names"),
        ('{"a100": {"count": 8}}', "no device 'v100', only a100"),
    ],
)
def test_a_wrong_fleet_is_explained(step, temp, capfd, fleet, message):
    given = {"HWBENCH_FLEET": fleet, "DEVICE": "v100", "GITHUB_OUTPUT": str(temp / "output")}
    assert step("measure.yml", "Choose the machines", WORKFLOWS.parents[1], **given) == 1
    assert message in capfd.readouterr().err


def test_the_night_fails_with_its_history(step, temp):
    (temp / "venv/bin").mkdir(parents=True)
    (temp / "venv/bin/hwbench").write_text('#!/bin/sh\necho "$@"\nexit 1')
    (temp / "venv/bin/hwbench").chmod(0o755)
    name = "Check for lasting slowdowns, and cases unmeasured for a week"
    assert step("nightly.yml", name) == 1
    assert "    history nights --check\n" in (temp / "summary").read_text()
    assert step("nightly.yml", name, RETIRED="test_old[*]\r\n\r\nAMD $(EPYC)") == 1
    assert "--check --retired=test_old[*] --retired=AMD $(EPYC)\n" in (temp / "summary").read_text()


def test_nights_add_up_on_the_results_branch(project, origin, step, temp):
    for night in ("1", "2"):
        download(temp, {"v100-1/results.json": night, "v100-1/report.html": ""})
        name = "Add them to the results branch"
        assert step("nightly.yml", name, origin(night), GITHUB_RUN_ID=night) == 0
    files = project.git("ls-tree", "-r", "--name-only", "results").split()
    assert [file[11:] for file in files] == ["1/v100-1.json", "2/v100-1.json"]
    assert [project.git("show", f"results:{file}") for file in files] == ["1", "2"]


def test_refreshed_baselines_become_a_pull_request(project, origin, step, temp):
    reason = 'a "new" $(driver), `580`'
    arguments = ("baselines.yml", "Push the baselines and propose them", origin("clone"))
    assert step(*arguments, REASON=reason, MEASURED="failure") == 1
    download(temp, {"v100-1/baselines/v100/a.json": "new", "v100-1/baselines/v100/b.py": ""})
    assert step(*arguments, REASON=reason, MEASURED="failure") == 0
    [call] = calls(temp)
    branch = call[call.index("--head") + 1]
    assert project.git("diff", "--name-only", "main", branch) == "baselines/v100/a.json\n"
    body = Path(call[-1]).read_text()
    assert reason in body
    assert "Part of that run failed" in body


def test_only_one_job_uses_the_fleet_and_it_can_write_nothing():
    workflows = {path.name: yaml.safe_load(path.read_text()) for path in WORKFLOWS.glob("*.yml")}
    assert all(workflow["permissions"] == {} for workflow in workflows.values())
    [(name, job)] = [
        (name, job)
        for name, workflow in workflows.items()
        for job in workflow["jobs"].values()
        if not str(job.get("runs-on", "ubuntu")).startswith("ubuntu")
    ]
    assert (name, job["permissions"]) == ("measure.yml", {"contents": "read"})
    assert "secrets." not in str(workflows)
