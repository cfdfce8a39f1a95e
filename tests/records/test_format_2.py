"""Files that the release at commit 2cb7289 wrote, in real runs of `train.py`.

The results are of a run against the baseline, with three times the pause.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from test_format_1 import within

from pytest_hwbench.cli import main
from pytest_hwbench.hardware.machine import Machine
from pytest_hwbench.records.baselines import Baseline, BaselineStore
from pytest_hwbench.records.files import read_record
from pytest_hwbench.records.results import Results

FOLDER = Path(__file__).with_name("format-2")
BASELINE, SLOWER = FOLDER / "baseline.json", FOLDER / "slower-results.json"


@pytest.mark.parametrize(("path", "kind"), [(BASELINE, Baseline), (SLOWER, Results)])
def test_they_open_whole(path, kind):
    assert within(json.loads(path.read_text()), read_record(path, kind).model_dump(mode="json"))


def test_they_are_judged_again_reported_and_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["compare", str(SLOWER), "--json=again.json"]) == 1
    [again], [before] = (read_record(path, Results).cases for path in (Path("again.json"), SLOWER))
    assert again.change.estimate == pytest.approx(before.change.estimate)
    assert again.metrics["job_seconds"].value == pytest.approx(10.604, abs=0.001)
    assert again.comparison.judgement.culprits[0].source.line == 11
    assert main(["report", str(SLOWER), "--markdown=a.md", "--html=a.html"]) == 0
    assert main(["accept", str(SLOWER), "--reason=a longer pause", "--baseline-dir=new"]) == 0
    assert main(["compare", "new", str(SLOWER)]) == 0


@pytest.mark.parametrize(("pause", "status"), [("0.05", 0), ("0.15", 1)])
def test_an_old_baseline_gates_throughput_and_shows_the_rest(project, monkeypatch, pause, status):
    shutil.copy(FOLDER / "train.py", project.path)
    old = read_record(BASELINE, Baseline).measurement.key
    hardware = old.hardware.model_copy(update={"cpu": Machine().cpu_model})
    key = old.model_copy(update={"hardware": hardware})
    here = BaselineStore(project.path / "baselines").path(key)
    content = json.loads(BASELINE.read_text().replace(old.hardware.cpu, hardware.cpu))
    for launch in content["measurement"]["launches"]:
        launch["probes"] = {}  # They are another machine's, and a sleep does not follow them.
    project.write(here, json.dumps(content))
    monkeypatch.setenv("PAUSE", pause)
    options = "--compare-baseline --hw-launches=2 --hw-threshold=40% --hw-no-diagnosis"
    command = f"-m pytest_hwbench.cli run {options} --hw-max-slowdown=50% --hw-json=results.json"
    done = subprocess.run(
        [sys.executable, *command.split(), "train.py"], capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    metrics = project.cases[0]["metrics"]
    assert metrics["samples_per_second"]["verdict"]
    assert (metrics["job_seconds"]["verdict"], metrics["job_seconds"]["reference"] > 0) == (
        None,
        True,
    )
    assert "again: hwbench run --save-baseline" in " ".join(done.stdout.split())
