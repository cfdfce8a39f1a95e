import json
import os
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_hwbench import HwbenchError
from pytest_hwbench.records import files
from pytest_hwbench.records.baselines import BaselineStore


@pytest.fixture
def store(tmp_path):
    return BaselineStore(tmp_path / "bäse lines")


@pytest.fixture
def measurement(measured):
    return measured([0.1, 0.2, 0.4])


def test_a_baseline_comes_back_whole(store, measurement):
    assert store.load(measurement.key) is None
    path = store.save(measurement)
    assert store.load(measurement.key) == measurement
    assert store.keys_of(measurement.key.id) == [measurement.key]
    assert json.loads(path.read_text())["summary"] == "40.00 samples/s, 1,000 MiB, 3 launches"


def test_a_bom_and_crlf_change_nothing(store, measurement):
    path = store.save(measurement)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert store.load(measurement.key) == measurement


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "damaged at line"),
        (lambda text: "", "damaged at line 1"),
        (lambda text: "[]", "the top level"),
        (lambda text: "[" * 100_000, "not JSON"),
        (lambda text: text.replace('  "summary', '<<<<<<< HEAD\n  "summary'), "merge-conflict"),
        (lambda text: text.replace("[0.2,", "[NaN,"), "measurement.launches.1.step_seconds.0"),
        (lambda text: text.replace("[0.2,", "[-0.2,"), "measurement.launches.1.step_seconds.0"),
        (lambda text: text.replace('"work"', '"wrok"'), "measurement.work: Field required"),
        (lambda text: text.replace('"format": 3', '"format": 4'), "upgrade pytest-hwbench"),
        (lambda text: text.replace('"small"', '"full"'), "measurement.key"),
    ],
)
def test_a_damaged_baseline_is_named_and_left_alone(store, measurement, damage, message):
    path = store.save(measurement)
    damaged = damage(path.read_text())
    path.write_text(damaged)
    for action in (lambda: store.load(measurement.key), lambda: store.save(measurement)):
        with pytest.raises(HwbenchError, match=f"{re.escape(str(path))}.*{message}"):
            action()
    assert path.read_text() == damaged


def test_an_oversized_file_is_refused_unread(store, measurement):
    os.truncate(store.save(measurement), files.MAX_FILE_BYTES + 1)
    with pytest.raises(HwbenchError, match="larger than the limit"):
        store.load(measurement.key)


def test_a_failed_write_keeps_the_old_baseline(store, measurement, measured, monkeypatch):
    path = store.save(measurement)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(HwbenchError, match="No space left"):
        store.save(measured([0.5] * 3))
    assert store.load(measurement.key) == measurement
    assert list(path.parent.iterdir()) == [path]


@given(st.text(min_size=1, max_size=300))
def test_distinct_keys_never_share_a_file(measured, name):
    store = BaselineStore(Path("baselines"))
    keys = {
        measured([0.1], **how).key
        for how in [
            {"id": name},
            {"id": name.swapcase()},
            {"id": f"../{name}"},
            {"id": name, "scale": "full"},
            {"id": name, "cpu": "epyc 7763"},
        ]
    }
    paths = [store.path(key) for key in keys]
    assert len({str(path).lower() for path in paths}) == len(keys)
    assert all(path.parent.parent == store.folder and len(path.name) < 150 for path in paths)


def test_rates_are_total_work_over_total_time(measured):
    measurement = measured([[0.1, 0.1, 0.6]])
    launch = measurement.launches[0].model_copy(update={"tokens": 240, "flops": 4e12})
    measurement = measurement.model_copy(update={"launches": [launch], "peak_flops": 20e12})
    assert measurement.samples_per_second == pytest.approx(30)
    assert measurement.tokens_per_second == pytest.approx(300)
    assert measurement.mfu == pytest.approx(0.25)
