"""Files that the release at commit 48d6605 wrote.

`baselines/` and `slower-results.json` are real runs of `mlp_benchmark.py`, the second with three
times the pause. `baseline.json` and `results.json` hold made-up figures.
"""

import json
import shutil
from pathlib import Path

import pytest

from pytest_hwbench.cli import main
from pytest_hwbench.hardware.machine import Machine
from pytest_hwbench.records.baselines import Baseline, BaselineStore
from pytest_hwbench.records.files import read_record
from pytest_hwbench.records.results import Results

FOLDER = Path(__file__).with_name("format-1")
[BASELINE] = FOLDER.glob("baselines/*/*.json")
SLOWER = FOLDER / "slower-results.json"


def within(part, whole):
    if isinstance(part, dict):
        return all(within(value, whole[key]) for key, value in part.items())
    if isinstance(part, list):
        return all(within(*pair) for pair in zip(part, whole, strict=True))
    return part == whole


@pytest.mark.parametrize("path", sorted(FOLDER.rglob("*.json")), ids=lambda path: path.stem[:14])
def test_they_open_whole(path):
    record = read_record(path, Results if "results" in path.name else Baseline)
    assert within(json.loads(path.read_text()), record.model_dump(mode="json"))


def test_their_figures_become_named_metrics():
    [case] = read_record(SLOWER, Results).cases
    speed, memory = case.metrics["samples_per_second"], case.metrics["peak_memory_bytes"]
    assert (speed.value, speed.verdict, speed.change) == (
        case.samples_per_second,
        "regressed",
        case.change,
    )
    assert (memory.value, memory.better, memory.threshold) == (case.peak_memory_bytes, "lower", 0.1)


def test_they_are_judged_again_reported_and_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FOLDER / "baselines", "baselines")
    assert main(["compare", "baselines", str(SLOWER), "--json=again.json"]) == 1
    again, before = (json.loads(x.read_text()) for x in (Path("again.json"), SLOWER))
    assert (again["format"], again["cases"][0]["verdict"]) == (3, "regressed")
    assert within(before["cases"][0]["measurement"], again["cases"][0]["measurement"])
    assert again["cases"][0]["change"]["estimate"] == pytest.approx(
        before["cases"][0]["change"]["estimate"]
    )
    assert main(["report", str(SLOWER), "--markdown=a.md", "--csv=a.csv"]) == 0
    assert main(["accept", str(SLOWER), "--reason=a longer pause"]) == 0
    assert main(["compare", "baselines", str(SLOWER)]) == 0


def test_an_old_baseline_gates_a_new_run_of_its_benchmark(project, monkeypatch):
    project.write("test_mlp.py", (FOLDER / "mlp_benchmark.py").read_text())
    old = read_record(BASELINE, Baseline).measurement.key
    hardware = old.hardware.model_copy(update={"cpu": Machine().cpu_model})
    here = BaselineStore(project.path / "baselines").path(
        old.model_copy(update={"hardware": hardware})
    )
    project.write(here, BASELINE.read_text().replace(old.hardware.cpu, hardware.cpu))
    monkeypatch.setenv("PAUSE", "0.1")
    project.run("--compare-baseline", "--hw-launches=3").assert_outcomes(failed=1)
    assert project.cases[0]["change"]["estimate"] < -0.7
