"""`hwbench report` and `hwbench history`, on files."""

import codecs
import csv
import json
import re
from pathlib import Path

import pytest
from report_data import case, crashed, five_cases, run, save

from pytest_hwbench.reports.scaling import scaling_series


@pytest.fixture
def nights(tmp_path):
    """Twenty nights on two machines. The V100 gets 10% slower on the thirteenth, with torch."""
    for night in range(20):
        rate, torch = (90, "2.15.0") if night >= 12 else (100, "2.14.1")
        for device, made in {
            "v100": case(rate=rate, device="v100", night=night, torch=torch),
            "cpu": case(night=night),
        }.items():
            # The names are not in the order of time.
            save(tmp_path / f"nights/{night * 7 % 20}/{device}.json", run(made, night=night))
    return tmp_path / "nights"


def reported(command, *paths):
    assert command("report", *paths, "--csv=out.csv", "--markdown=out.md")[0] == 0
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_report_prints_or_writes_every_format(command):
    path = save(Path("results.json"), run(*five_cases()))
    status, out, _ = command("report", path)
    assert status == 0
    assert "regressed" in out
    assert "SIGSEGV" in out
    names = ("markdown", "html", "csv", "bencher", "github-benchmark")
    assert command("report", path, *(f"--{name}=out/{name}" for name in names)) == (0, "", "")
    for name in names:
        assert "test_gpt2[v100-fp16-ws2]" in Path("out", name).read_text()


def test_both_commands_read_format_1(command):
    folder = Path(__file__).parents[1] / "records/format-1"
    assert reported(command, folder / "results.json")[0]["verdict"] == "inconclusive"
    status, out, err = command("history", folder)
    assert (status, err) == (0, "")
    assert "regressed last night" in out
    assert "not a results file, so left out" in out


def test_shards_merge_and_a_missing_one_is_an_error(command):
    paths = [
        save(Path(f"{index}.json"), run(made, shard={"index": index, "count": 3}))
        for index, made in enumerate([case(name="test_a"), case(name="test_b"), crashed()], 1)
    ]
    assert len(reported(command, *paths)) == 3
    assert "is missing" not in Path("out.md").read_text()
    reported(command, *paths[:2])
    assert "shard 3/3 is missing" in Path("out.md").read_text()


def test_of_many_nights_the_newest_result_of_each_key_is_reported(command, nights):
    old = run(case(night=-1), crashed("test_a"), night=-1, errors=["long since mended"])
    rows = reported(command, save(nights / "old.json", old), *nights.glob("*/*.json"))
    assert sorted((row["device"], row["commit"]) for row in rows) == [
        ("cpu", "c000019"),
        ("v100", "c000019"),
    ]
    assert "long since mended" not in Path("out.md").read_text()


def test_one_machines_pass_does_not_hide_anothers_crash(command):
    broken = save(Path("a.json"), run(crashed("test_a")))
    fine = save(Path("b.json"), run(case(), night=0.1))
    assert sorted(row["outcome"] for row in reported(command, broken, fine)) == ["failed", "passed"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report", "absent.json"], "can't read absent.json"),
        (["report", "list.json"], "list.json is not a results file"),
        (["report", "results.json", "--csv", "results.json"], "would overwrite"),
        (["report", "results.json", "--history", "absent"], "absent is not a folder"),
        (["report", "results.json", "--csv", "x", "--history", "."], "--history needs --html"),
        (["history", "results.json"], "results.json is not a folder"),
        (["history", "empty"], "empty holds no readable results"),
        (["history", ".", "--last", "2"], "a trend needs 6 nights"),
        (["history", ".", "--json", "results.json"], "would be overwritten"),
    ],
)
def test_bad_input_is_refused_with_its_cause(command, arguments, message):
    save(Path("results.json"), run(case()))
    Path("list.json").write_text("[]")
    Path("empty").mkdir()
    status, _, err = command(*arguments)
    assert status == 4
    assert message in err


def test_history_names_the_commits_and_packages_around_a_step(command, nights):
    status, out, _ = command("history", nights)
    assert status == 0
    for words in (
        "2026-01-13: 10.0% slower from this night on",
        "commits: c000011..c000012",
        "torch 2.14.1 -> 2.15.0",
        "hwbench bisect c000011 c000012 -k 'test_models.py::test_a[v100-fp32-ws1]'",
        "small scale, synthetic data",
        "1 of 2 series still slower, in 40 results files",
    ):
        assert words in out
    assert "10.0% slower from" in command("report", nights / "0/cpu.json", "--history", nights)[1]


def test_history_fails_on_request(command, nights):
    assert command("history", nights, "--check")[0] == 1
    assert command("history", nights, "--check", "--last=8")[0] == 0
    assert command("history", nights, "--check", "--threshold=15%")[0] == 0


def test_history_as_json_is_the_same_after_an_editor_or_a_copy(command, nights):
    before = json.loads(command("history", nights, "--json")[1])
    slow, steady = before["series"]
    assert (slow["slowdown"], steady["slowdown"]) == (pytest.approx(-0.1), None)
    assert slow["shifts"][0]["after"]["commit"] == "c000012"
    path = nights / "3/v100.json"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n")
    (nights / "copy.json").write_bytes(path.read_bytes())
    command("history", nights, "--json", "trends.json")
    assert json.loads(Path("trends.json").read_text()) == before


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:900], "is damaged at line"),
        (lambda text: "", "is damaged at line 1"),
        (lambda text: f"<<<<<<< HEAD\n{text}", "merge-conflict marks"),
        (lambda text: text.replace('"format": 1', '"format": 99'), "upgrade pytest-hwbench"),
        (lambda text: text.replace('"compute": 0.005', '"compute": NaN'), "probes.compute"),
        (
            lambda text: re.sub(r'(?<="samples_per_second": )(?=\d)', "-", text),
            "samples_per",
        ),
        (lambda text: text.replace('"small"', '"tiny"'), "key.scale"),
    ],
)
def test_a_damaged_night_is_named_and_the_rest_are_used(command, nights, damage, cause):
    path = nights / "3/cpu.json"
    path.write_text(damage(path.read_text()))
    status, out, err = command("history", nights, "--check", "--last=8")
    assert status == 4
    assert str(path) in err
    assert cause in err
    assert "in 39 results files; 1 damaged file" in out


def test_the_terminal_shows_an_error_after_a_verdict_as_plain_text(command, tmp_path):
    failed = case(0.0).model_copy(update={"outcome": "failed", "error": "assert 1 < 0\x1b[2J"})
    _, output, _ = command("report", save(tmp_path / "a.json", run(failed)))
    assert "unchanged, error" in output
    assert "assert 1 < 0\\x1b[2J" in output


def test_scaling_shows_a_world_size_on_its_fewest_nodes():
    spread = case(rate=120, world_size=2)
    settings = spread.measurement.settings.model_copy(update={"nodes": 2})
    spread = spread.model_copy(
        update={"measurement": spread.measurement.model_copy(update={"settings": settings})}
    )
    [series] = scaling_series([case(), case(rate=190, world_size=2), spread])
    assert [point.speedup for point in series.points] == pytest.approx([1, 1.9])


def test_historys_bisect_command_measures_the_same_series(command, tmp_path):
    for night in range(12):
        made = case(rate=90 if night > 5 else 100, night=night, scale="full", data="hub")
        save(tmp_path / f"nights/{night}.json", run(made, night=night))
    assert "' -- --hw-scale=full --hw-data=hub\n" in command("history", "nights")[1]


def test_history_shows_last_nights_failure_and_gives_a_commands_own_words(command, tmp_path):
    words = ["hwbench", "run", "./train.sh", "--lr", "1"]
    for night in range(12):
        script = case(rate=90 if night > 5 else 100, night=night)
        script = script.model_copy(update={"command": words})
        other = case(-0.2 if night == 11 else 0, name="test_b", night=night)
        save(tmp_path / f"nights/{night}.json", run(script, other, night=night))
    out = command("history", "nights")[1]
    assert "' -- hwbench run ./train.sh --lr 1\n" in out
    assert "regressed last night" in out
