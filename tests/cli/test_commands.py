import io
import json
import subprocess
import sys
from datetime import UTC, datetime
from importlib import metadata

import pytest

from pytest_hwbench.cli import main
from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.files import write_record
from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.records.results import CaseResult, Results

CRASHED = CaseResult(id="test_b.py::test_b[cpu-fp32-ws1]", outcome="failed", error="it crashed")


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, *cases, threshold=0.05, errors=()):
        policy = Policy(threshold=threshold)
        cases = [c if isinstance(c, CaseResult) else CaseResult.of(c, policy) for c in cases]
        results = Results(format=1, created_at=datetime.now(UTC), cases=cases, errors=errors)
        write_record(tmp_path / name, results)

    return write


@pytest.mark.parametrize(
    ("seconds", "machine", "flags", "status", "verdict"),
    [
        (0.1, 1, [], 0, "unchanged"),
        (0.12, 1, [], 1, "regressed"),
        (0.12, 1, ["--hw-threshold", "30%"], 0, "unchanged"),
        (0.12, 1, ["--hw-accept", "test_a"], 1, "regressed"),
        (0.12, 1.2, [], 0, "machine-slower"),
        (0.12, 1.2, ["--hw-profile", "nightly"], 1, "machine-slower"),
    ],
)
def test_compare(save, measured, capsys, seconds, machine, flags, status, verdict):
    save("a.json", measured([0.1] * 5))
    save("b.json", measured([seconds] * 5, [machine] * 5))
    assert main(["compare", "a.json", "b.json", *flags]) == status
    assert verdict in capsys.readouterr().out


def test_compare_uses_the_runs_own_threshold_and_takes_one_baseline(save, measured, tmp_path):
    path = BaselineStore(tmp_path).save(measured([0.1] * 5))
    save("b.json", measured([0.12] * 5), threshold=0.3)
    assert main(["compare", str(path), "b.json"]) == 0


def test_compare_is_never_green_by_accident(save, measured):
    same = measured([0.1] * 5)
    save("a.json", same)
    save("crashed.json", same, CRASHED)
    save("empty.json")
    save("refused.json", same, errors=["no V100"])
    save("other.json", measured([0.1] * 5, scale="full"))
    names = ["crashed.json", "empty.json", "refused.json", "other.json", "absent.json"]
    assert [main(["compare", "a.json", name]) for name in names] == [1, 4, 4, 1, 4]
    assert main(["compare", "a.json", "other.json", "--allow-no-baseline"]) == 4
    assert main(["compare", "a.json"]) == 4


def test_compare_needs_no_torch(save, measured):
    save("a.json", measured([0.1] * 5))
    script = (
        "import sys; sys.modules['torch'] = None; from pytest_hwbench.cli import main; "
        "sys.exit(main(['compare', 'a.json', 'a.json']))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_accept_writes_only_the_named_cases_with_the_reason(save, measured, tmp_path):
    wanted = measured([0.1] * 5)
    save("b.json", wanted, measured([0.1] * 5, id="test_a.py::test_a_too[cpu-fp32-ws1]"), CRASHED)
    assert main(["accept", "b.json", "-k", "test_a", "--reason", 'a "wider" head']) == 0
    [path] = tmp_path.glob("baselines/*/*.json")
    assert json.loads(path.read_text())["reason"] == 'a "wider" head'
    assert BaselineStore(tmp_path / "baselines").load(wanted.key) == wanted


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--reason=why"], "it failed: it crashed"),
        (["--reason=why", "-k", "test_a"], "needs at least 3 launches"),
        (["--reason=why", "-k", "test_c"], "unknown case 'test_c'"),
        (["--reason= "], "--reason is empty"),
    ],
)
def test_accept_refuses_and_writes_nothing(save, measured, tmp_path, capsys, flags, message):
    save("b.json", measured([0.1] * 5, id="fine"), measured([0.1]), CRASHED)
    assert main(["accept", "b.json", *flags]) == 4
    assert message in capsys.readouterr().err
    assert not (tmp_path / "baselines").exists()


@pytest.mark.exhaustive
def test_calibrate_plants_real_work_and_counts_verdicts(project, capsys, monkeypatch):
    monkeypatch.setattr("pytest_hwbench.calibration.trials._PILOT_LAUNCHES", [3])
    project.benchmark("sleep=0.02", marker='precision=["fp32", "bf16"]')
    assert main(["calibrate", "test_tiny.py"]) == 4
    assert "name exactly one case" in capsys.readouterr().err
    flags = ["--mode=paired", "--trials=1", "--slowdown=90%", "--threshold=20%"]
    assert main(["calibrate", *flags, "--", "-m", "fp32", "--hw-steps=5", "--hw-no-diagnosis"]) == 0
    pytest.LineMatcher(capsys.readouterr().out.splitlines()).fnmatch_lines(
        ["pytest-hwbench *20% *0 of 1 *1 of 1", "asv *", "smallest slowdown caught*%"]
    )


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("reprot a.json", "'report'"),
        ("report a.json --htlm a.html", "--html"),
        ("init --device v10", "'v100'"),
    ],
)
def test_a_wrong_name_gets_the_nearest_right_one(capsys, line, meant):
    with pytest.raises(SystemExit, match="4"):
        main(line.split())
    assert f"did you mean {meant}?" in capsys.readouterr().err


def test_an_id_that_the_terminal_cannot_show_is_spelled_out(save, measured, monkeypatch):
    save("a.json", measured([0.1] * 5, id="test_zoë"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["report", "a.json"]) == 0
    assert rb"test_zo\xeb" in sys.stdout.buffer.getvalue()


def test_the_version_is_printed(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"hwbench {metadata.version('pytest-hwbench')}\n"
