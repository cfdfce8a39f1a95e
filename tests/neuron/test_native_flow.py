"""Trainium's native flow takes real steps, on a stand-in for torch-neuronx."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HEADLINE = """
    import pytest
    from pytest_hwbench import workloads

    def build(case):
        import pytest_hwbench.workloads.bert, pytest_hwbench.workloads.cifar
        import pytest_hwbench.workloads.gpt2, pytest_hwbench.workloads.vit
        dropout = {{}} if "cifar" in case.variant else {{"dropout": 0.0}}
        return getattr(workloads, case.variant)(case, **dropout)

    sizes = {{"gpt2_clm": 1, "bert_ner": 1, "vit_food101": 2, "cifar_resnet50": 8}}
    pytestmark = [
        pytest.mark.hwbench(variant=name, device=["cpu", "trn2"], world_size={}, batch_size=size)
        for name, size in sizes.items()
    ]

    def test_it(hwbench):
        hwbench(build)
"""
SCRIPT = """import time
import torch

model = torch.nn.Linear(4, 1).to("neuron")
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for batch in torch.utils.data.DataLoader(torch.ones(300, 4), batch_size=5):
    time.sleep({})
    model(batch.to("neuron")).square().mean().backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def _native_flow(trainium, project, monkeypatch):
    trainium(1, "trainium2")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("stand_in")), prepend=os.pathsep)


def first_launches(project):
    return [case["measurement"]["launches"][0] for case in project.cases]


@pytest.mark.exhaustive
@pytest.mark.parametrize("world_size", [1, 4])
def test_the_headline_workloads_have_a_cpus_losses(project, world_size):
    project.write("test_it.py", HEADLINE.format(world_size))
    options = "--hw-launches=1", "--hw-steps=3", "--hw-scale=small", "--hw-oversubscribe"
    project.run(*options).assert_outcomes(passed=8)
    launches = first_launches(project)
    for on_cpu, native in zip(launches[::2], launches[1::2], strict=True):
        assert native["losses"][:5] == pytest.approx(on_cpu["losses"][:5], rel=1e-3)
        assert (native["compilations"], native["varying_fallbacks"]) == (0, [])
        assert native["peak_memory_bytes"] > 0


def test_only_what_varies_from_step_to_step_keeps_a_job_from_its_baseline(project, monkeypatch):
    monkeypatch.setenv("TORCH_NEURONX_ENABLE_STREAMS", "1")
    project.benchmark(
        marker='device="trn2", variant=VARIANT',
        each_step="""
            ones = torch.ones(1, 1, step if case.variant == "recompiles" else 4, device="neuron")
            ones.erf()
            if case.variant == "always" or (case.variant == "sometimes" and step % 15 == 0):
                torch.nn.functional.max_pool1d(ones, 2, return_indices=True)
        """,
    )
    file = project.path / "test_tiny.py"
    marker = '@pytest.mark.hwbench(device="trn2", variant=VARIANT)\n'
    variants = [marker.replace("VARIANT", repr(x)) for x in ("always", "sometimes", "recompiles")]
    file.write_text(file.read_text().replace(marker, "".join(variants)))
    project.run("--save-baseline", "--hw-launches=3", "--hw-steps=20").assert_outcomes(1, failed=2)

    cases = {case["id"].partition("[")[2].partition("-")[0]: case for case in project.cases}
    assert "a compilation among the timed steps" in cases["recompiles"]["error"]
    assert "a fall-back to the CPU in only some steps" in cases["sometimes"]["error"]
    measurement = cases["always"]["measurement"]
    assert measurement["environment"]["variables"]["TORCH_NEURONX_ENABLE_STREAMS"] == "1"
    launch = measurement["launches"][0]
    assert launch["fallbacks"] == ["aten::max_pool2d_with_indices"]
    # The host only queues that work, and is done with a step in a few milliseconds.
    assert sum(launch["step_seconds"]) >= 20 * 0.05


@pytest.mark.exhaustive
def test_fsdp_has_a_cpus_losses_and_its_ranks_stay_on_their_cores(project):
    project.benchmark(
        marker='device=["cpu", "trn2"], world_size=4, layout=[Layout(zero=3)]',
        each_step="""
            if case.device == "trn2":
                assert os.environ["NEURON_RT_VISIBLE_CORES"] == str(case.rank)
                assert len(os.sched_getaffinity(0)) == 1
        """,
    )
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])  # The fixture `project` undoes this.
    project.quick("--hw-oversubscribe").assert_outcomes(passed=2)
    on_cpu, native = first_launches(project)
    assert native["losses"][:5] == pytest.approx(on_cpu["losses"][:5], rel=1e-4)


@pytest.mark.exhaustive
def test_a_script_is_compared_with_a_ref_and_its_line_is_named(project):
    project.write("train.py", SCRIPT.format(0.002))
    project.commit()
    project.write("train.py", SCRIPT.format(0.08))
    options = "--device=trn2", "--compare-ref=main", "--hw-json=results.json"
    command = [sys.executable, "-m", "pytest_hwbench.cli", "run", *options, "train.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    [case] = project.cases
    assert (case["id"], case["verdict"]) == ("train.py::test_script[trn2-fp32-ws1]", "regressed")
    assert case["comparison"]["method"] == "paired-launches"
    assert "where:   train.py:7" in done.stdout
