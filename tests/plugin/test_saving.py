"""Saving where it is hard: full and read-only disks, a kill, a rival, awkward names."""

import json
import subprocess
import sys
import time

import pytest

from pytest_hwbench.records.baselines import BaselineStore

SAVER = """
import os, sys
from pathlib import Path
from pytest_hwbench.records.baselines import BaselineStore, read_measurements

[measurement] = read_measurements(Path(sys.argv[1]))
if sys.argv[3] == "kill":
    os.fsync = lambda descriptor: os.killpg(0, 9)
for _ in range(25):
    BaselineStore(Path(sys.argv[2])).save(measurement)
"""
SAVE = ["--save-baseline", "--hw-launches=3", "--hw-steps=5"]


@pytest.fixture
def on_small_disk(project):
    """Run a shell script with a real, tiny file system at `disk`."""
    (project.path / "disk").mkdir()

    def run(script):
        mounted = f"mount -t tmpfs -o size=256k none disk && {{ {script}; }}"
        command = ["sh", "-c", 'unshare -rm sh -c "$0" "$1"', mounted, sys.executable]
        return subprocess.run(command, capture_output=True, text=True)

    if run("true").returncode:
        pytest.skip("needs user namespaces")
    return run


def test_a_disk_that_fills_costs_neither_the_old_baseline_nor_the_results(
    project, on_small_disk, leftovers
):
    # The size is bounded, since a write that stayed private would fill the machine's own disk.
    fill = "test -e fill && head -c 1M /dev/zero >disk/x"
    project.benchmark(each_step=f"if step == 1: os.system({fill!r})")
    options = [*SAVE, "--hw-writable=disk", "--baseline-dir=disk/b", "--hw-json=results.json"]
    save = f'"$0" -m pytest {" ".join(options)}'
    done = on_small_disk(
        f"{save} && cp -r disk/b old && touch fill && ! {save} && diff -r old disk/b"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "was not saved" in done.stdout
    assert "No space left on device; `hwbench accept` can make it" in done.stdout
    assert len(project.cases[0]["measurement"]["launches"]) == 3
    assert leftovers() == []


@pytest.mark.parametrize("option", ["--save-baseline --baseline-dir=disk/b", "--hw-html=disk/a"])
def test_a_read_only_folder_is_refused_before_measuring(project, on_small_disk, option):
    project.benchmark()
    done = on_small_disk(f'mount -o remount,bind,ro disk && "$0" -m pytest {option}')
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert f"can't write in {project.path}/disk: Read-only file system" in done.stderr
    assert "test_tiny" not in done.stdout


@pytest.fixture
def saver(tmp_path, measured):
    def start(seconds, fate="live"):
        source = BaselineStore(tmp_path / str(seconds)).save(measured([seconds] * 3))
        command = [sys.executable, "-c", SAVER, source, tmp_path / "shared", fate]
        return subprocess.Popen(command, start_new_session=True)

    return start


def test_a_kill_while_saving_leaves_the_old_baseline_and_no_draft(tmp_path, measured, saver):
    store, old = BaselineStore(tmp_path / "shared"), measured([0.1] * 3)
    path = store.save(old)
    assert saver(0.2, "kill").wait() == -9
    deadline = time.monotonic() + 30
    while list(path.parent.iterdir()) != [path]:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert store.load(old.key) == old


def test_two_runs_saving_at_once_never_show_a_mixed_file(tmp_path, measured, saver):
    store, versions = BaselineStore(tmp_path / "shared"), [measured([x] * 3) for x in (0.1, 0.2)]
    path = store.save(versions[0])
    savers = [saver(0.1), saver(0.2)]
    while any(each.poll() is None for each in savers):
        assert store.load(versions[0].key) in versions
    assert [each.returncode for each in savers] == [0, 0]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.exhaustive
def test_spaces_accents_slashes_and_letter_case(project, monkeypatch, tmp_path):
    (tmp_path / "tëmp dir").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tëmp dir"))
    names = ["org/Model", "org/model", "../../é"]
    project.benchmark(
        name="mon projet/bänke/test_tiny.py",
        after=f"""
            @pytest.fixture(autouse=True, params={names})
            def _name(): pass
        """,
    )
    folder = "mon projet/bäse lines"
    project.run("mon projet", *SAVE, "--baseline-dir", folder).assert_outcomes(passed=3)
    files = list((project.path / folder).glob("*/*.json"))
    assert len({file.name.lower() for file in files}) == 3
    project.run("mon projet", "--compare-baseline", *SAVE[1:], "--baseline-dir", folder)
    stored = [json.loads(file.read_text())["measurement"] for file in files]
    for case in project.cases:
        assert case["comparison"]["reference"] in stored
        assert case["comparison"]["reference"]["key"]["id"] == case["id"]
    project.commit()
    project.run("mon projet", "--compare-ref=main", *SAVE[1:], "--hw-no-diagnosis", "-k", "xe9")
    assert project.cases[0]["change"]
