import json
import shlex
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from pytest_hwbench import Layout
from pytest_hwbench.cli import main
from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.files import write_record
from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.records.results import CaseResult, Results


@pytest.fixture
def plan(capsys):
    def run(line):
        assert main(["plan", *shlex.split(line), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def refusal(capsys):
    def run(line):
        try:
            status = main(["plan", *shlex.split(line)])
        except SystemExit as stop:
            status = stop.code
        assert status == 4
        return capsys.readouterr().err

    return run


# Narayanan et al. 2021, table 2: the ZeRO-3 rows.
@pytest.mark.parametrize(
    ("shape", "batch", "gpus", "micro", "tflops", "days"),
    [
        ("gpt3-175b", 1536, 384, 4, 144, 90),
        ("gpt3-175b", 1536, 768, 2, 88, 74),
        ("--layers 96 --hidden 12288 --heads 96", 1536, 1536, 1, 44, 74),
        ("gpt-530b", 2560, 640, 4, 138, 169),
        ("gpt-530b", 2240, 1120, 2, 98, 137),
        ("--layers 105 --hidden 20480 --heads 128", 2240, 2240, 1, 48, 140),
    ],
)
def test_published_days(plan, shape, batch, gpus, micro, tflops, days):
    found = plan(
        f"{shape} --tokens 300e9 --global-batch {batch} --gpus {gpus} --micro-batch {micro} "
        f"--tflops {tflops} --zero 3 --recompute full --device a100-80gb"
    )
    assert found["days"] == pytest.approx(days, rel=0.01)
    assert found["mfu"] == pytest.approx(tflops / 312 * 3 / 4)
    assert found["fits"] is True


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("gpt2-tiny", 16_287_488),
        ("gpt2-mini", 51_475_968),
        ("gpt2", 124_439_808),
        ("gpt2-xl", 1_557_611_200),
        ("GPT3-175B", pytest.approx(174.6e9, rel=1e-3)),
        ("gpt-530b", pytest.approx(529.5e9, rel=1e-3)),
        ("GPT6_7B", pytest.approx(6.66e9, rel=1e-3)),
    ],
)
def test_parameters(plan, name, parameters):
    assert plan(name)["parameters"] == parameters


def test_zero_papers_memory(plan):
    rows = plan("--parameters 7.5B --gpus 64 --device v100-32gb")["alternatives"]
    assert [round(row["memory_bytes"]["states"] / 1e9, 1) for row in rows] == [120, 31.4, 16.6, 1.9]
    assert [row["fits"] for row in rows] == [False, None, None, None]


@pytest.mark.parametrize("length", ["--steps 100K", "--samples 153.6e6", "--tokens 157286400000"])
def test_a_deadline_gives_the_rate_that_meets_it(plan, length):
    job = f"gpt2-xl {length} --global-batch 1536 --gpus 64 --zero 1 --price 31.22/8"
    found = plan(f"{job} --days 14")
    assert round(found["samples_per_second"]) == 127
    assert round(found["samples_per_second_per_device"], 2) == 1.98
    assert found["cost"] == pytest.approx(8 * 31.22 * 24 * 14)
    assert plan(f"{job} --tflops {found['tflops_per_device']}")["days"] == pytest.approx(14)


def test_recomputation_adds_attention_or_a_forward_pass(plan):
    none, selective, full = (
        plan(f"gpt2 --global-batch 1 --recompute {kind}")["flops_per_step"]
        for kind in ("none", "selective", "full")
    )
    assert round(none / 1e9) == 875
    assert selective - none == 12 * 4 * 1024**2 * 768
    assert full * 3 == none * 4


# With these dimensions, 5as/h is 80.
@pytest.mark.parametrize(
    ("flags", "units"),
    [
        ("", 34 + 80),
        ("--fused-attention", 34),
        ("--recompute selective", 34),
        ("--recompute full", 2),
        ("--tensor-parallel 8", 10 + 24 / 8 + 80 / 8),
        ("--tensor-parallel 8 --sequence-parallel", (34 + 80) / 8),
        ("--ulysses 8", (34 + 80) / 8),
        ("--pipeline-parallel 8", 34 + 80),
        ("--pipeline-parallel 8 --global-batch 4", (34 + 80) * 2 / 8),
    ],
)
def test_activations_of_a_layer(plan, flags, units):
    few, many = (
        plan(f"gpt3-175b --gpus 8 --micro-batch 2 --layers {layers} {flags}")["memory_bytes"]
        for layers in (8, 16)
    )
    assert (many["activations"] - few["activations"]) / 8 == units * 2048 * 2 * 12288


def test_model_parallelism_and_zero_divide_the_states_in_turn(plan):
    found = plan("gpt3-175b --gpus 256 --tensor-parallel 8 --pipeline-parallel 8 --zero 1")
    assert found["memory_bytes"]["states"] == pytest.approx(found["parameters"] / 64 * (4 + 12 / 4))


def test_text(capsys):
    line = "gpt2-xl --steps 100K --global-batch 1536 --gpus 64 --zero 1 --device v100 --days 14"
    assert main(["plan", *line.split()]) == 0
    pytest.LineMatcher(capsys.readouterr().out.splitlines()).fnmatch_lines(
        [
            "needs:  127 samples/s, 1.98 per device*",
            "ZeRO 0 *does not fit *does not fit *does not fit",
            "ZeRO 1 *tight *fits *fits",
        ]
    )


def test_what_is_missing_or_impossible_is_said(plan):
    found = plan("gpt2 --tokens 1B")
    assert (found["days"], found["fits"]) == (None, None)
    assert found["notes"] == ["for days, give --tflops, --results or --days"]
    assert "out of reach" in plan("gpt3-175b --tokens 300B --days 1 --device a100")["notes"][0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "give --layers, --hidden, --heads"),
        ("gpt2-xxl", "did you mean 'gpt2-xl'"),
        ("gpt2 --device a1000", "did you mean 'a100'"),
        ("gpt2 --heads 7", "hidden 768 is not divisible by heads 7"),
        ("gpt2-xl --gpus 8 --tensor-parallel 8", "heads 25 is not divisible"),
        ("gpt2 --gpus 8 --pipeline-parallel 8", "(12 = 1 x 8 + 4)"),
        ("gpt2 --gpus 6 --tensor-parallel 2 --pipeline-parallel 2", "(6 = 1 x 4 + 2)"),
        ("gpt2 --gpus 64 --global-batch 100", "(100 = 1 x 64 + 36)"),
        ("gpt2 --steps 10", "--steps needs --global-batch"),
        ("gpt2 --days 10", "--days needs --tokens"),
        ("gpt2 --tokens nan", "expected an amount"),
        ("gpt2 --tflops 0", "expected a number"),
        ("gpt2 --parameters 1B", "stands in for"),
        ("--parameters 1B --recompute selective", "needs a model's shape"),
        ("gpt2 -k test_a", "--results, which is not given"),
        ("gpt2 --results absent.json", "can't read absent.json"),
    ],
)
def test_refusals(refusal, line, message):
    assert message in refusal(line)


def test_a_measured_speed(plan, refusal, measured, tmp_path):
    def case(name, checkpointing=False, **totals):
        """Two seconds on two devices."""
        plain = measured([0.1] * 3, id=f"test_a.py::{name}", parameters=10**9)
        layout = Layout(checkpointing=checkpointing)
        changes = {
            "launches": [launch.model_copy(update=totals) for launch in plain.launches],
            "settings": plain.settings.model_copy(update={"world_size": 2, "layout": layout}),
            "price_per_hour": 6,
        }
        return CaseResult.of(plain.model_copy(update=changes), Policy())

    cases = [
        case("flops", flops=120e12),
        case("recomputed", True, flops=120e12),
        case("tokens", tokens=2000),
        case("neither"),
    ]
    path = tmp_path / "results.json"
    write_record(path, Results(format=1, created_at=datetime.now(UTC), cases=cases))
    job = f"gpt2 --tokens 1B --gpus 8 --results {path}"
    speeds = [plan(f"{job} -k {k}")["tflops_per_device"] for k in ("flops", "recomp", "tokens")]
    assert speeds == pytest.approx([30, 40, 3])
    assert "neither FLOPs nor tokens" in refusal(f"{job} -k neither")
    assert "4 cases match" in refusal(job)
    assert "no case matches 'other'" in refusal(f"{job} -k other")

    hardware = cases[0].measurement.key.hardware.model_copy(update={"cpu": "Xeon"})
    key = cases[0].measurement.key.model_copy(update={"hardware": hardware})
    elsewhere = CaseResult.of(cases[1].measurement.model_copy(update={"key": key}), Policy())
    write_record(path, Results(format=1, created_at=datetime.now(UTC), cases=[cases[0], elsewhere]))
    assert plan(f"{job} -k Xeon")["tflops_per_device"] == pytest.approx(40)

    baseline = BaselineStore(tmp_path).save(cases[0].measurement)
    found = plan(f"gpt2 --tokens 1B --gpus 8 --results {baseline}")
    given = plan("gpt2 --tokens 1B --gpus 8 --tflops 30 --price 3")
    assert (found["days"], found["cost"]) == pytest.approx((given["days"], given["cost"]))
    assert "small scale, synthetic data" in found["notes"][0]


def test_planning_imports_nothing_heavy():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'scipy'])); "
        "from pytest_hwbench.cli import main; sys.exit(main(['plan', 'gpt2', '--device=t4']))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
