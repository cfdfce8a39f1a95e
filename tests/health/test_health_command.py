"""`hwbench health` and the hardware's benchmarks, with real workers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pytest_hwbench.cli import main

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def health(project, *words):
    command = [sys.executable, "-m", "pytest_hwbench.cli", "health", "--past=past", *words]
    done = subprocess.run(
        [*command, "--hw-json=health.json", "--hw-html=health.html"],
        cwd=project.path,
        capture_output=True,
        text=True,
    )
    assert done.returncode in (0, 1), done.stderr
    return done, json.loads((project.path / "health.json").read_text())


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_each_bad_simulated_card_is_found(project):
    cards = "2xt4,t4:slowdown=1.25,t4:corrupts,t4:lost_after=0"
    done, report = health(project, f"--hw-simulate={cards}", "--seconds=1", "--threshold=15%")
    verdicts = {each["name"]: each["verdict"] for each in report["devices"]}
    assert verdicts == {
        "cuda:0": "healthy",
        "cuda:1": "healthy",
        "cuda:2": "slow",
        "cuda:3": "wrong",
        "GPU 4": "wrong",
    }
    assert (done.returncode, report["simulated"], len(report["links"])) == (1, True, 6)
    assert "differs from that of 3 like devices" in done.stdout
    assert "Links inside" in (project.path / "health.html").read_text()
    assert not (project.path / "past").exists()
    assert project.processes() == []


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
@pytest.mark.exhaustive
def test_under_load_each_fault_that_the_driver_knows_is_blamed_on_its_own_card(project):
    cards = "3xa100,a100:nvlink_down,a100:ecc_errors=2,a100:pcie_lanes=4"
    _, report = health(project, f"--hw-simulate={cards}", "--seconds=2")
    blamed = [
        x["name"] for kind in ("devices", "hosts", "links") for x in report[kind] if x["evidence"]
    ]
    assert blamed == ["cuda:3", "cuda:4", "cuda:5"]


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
@pytest.mark.exhaustive
def test_the_load_keeps_a_card_busy(project):
    _, report = health(project, "--hw-simulate=a100", "--seconds=8")
    assert report["devices"][0]["busy_share"] > 0.6  # It is 0.98 on a quiet host.


def test_hosts_that_are_down_or_hang_are_reported_and_the_others_are_checked(project):
    launcher = project.write(
        "launcher",
        """
        host=$1; shift
        case $host in down) echo no route >&2; exit 255;; stuck) exec sleep 600;; esac
        exec "$@"
        """,
    )
    how = "--hw-hosts=up,down,stuck", f"--hw-launcher=sh {launcher} {{host}}", "--timeout=15"
    done, report = health(project, *how, "--seconds=1", "--device=cpu")
    verdicts = {each["name"]: each["verdict"] for each in report["hosts"]}
    assert verdicts == {"up": "healthy", "down": "down", "stuck": "hung"}
    assert {each["host"] for each in report["devices"]} == {"up"}
    assert done.returncode == 1
    assert "no route" in done.stdout
    assert project.processes() == []


def test_bad_input(tmp_path, capsys):
    (notes := tmp_path / "notes.json").write_text('{"mine": 1}')
    assert main(["health", f"--hw-json={notes}"]) == 4
    assert main(["health", "--hw-simulate=8xa100", "--hw-hosts=a"]) == 4
    assert main(["health", "--hw-simulate=8xa1000"]) == 4
    assert notes.read_text() == '{"mine": 1}'
    assert "did you mean 'a100'" in capsys.readouterr().err


@pytest.mark.usefixtures("two_cores")
@pytest.mark.exhaustive
def test_the_suites_health_cases(project):
    selection = "-m", "health and cpu", "-k", "not short and not long"
    result = project.quick(BENCHMARKS / "test_health.py", *selection)
    assert result.ret == 0
    cases = {case["id"].partition("::")[2]: case for case in project.cases}
    assert cases["test_right_answers[cpu-fp32-ws2]"]["metrics"]["wrong_answers"]["value"] == 0
    assert cases["test_sustained_load[cpu-fp32-ws1]"]["metrics"]["hot_speed"]["value"] > 0
    for kind, factor in {"all_reduce": 1, "all_gather": 0.5, "all_to_all": 0.5}.items():
        [case] = [each for name, each in cases.items() if kind in name]
        calls_per_second = case["samples_per_second"] / 2
        bandwidth = case["metrics"]["bytes_per_second"]["value"]
        assert bandwidth == pytest.approx(2**18 * factor * calls_per_second)
