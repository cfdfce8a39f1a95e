"""The XLA back end, for real, on torch-xla's CPU device. `tox -e xla` runs this."""

from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("torch_xla"), reason="needs torch-xla: tox -e xla")

# All that stands in for Trainium: the runtime's name, its memory, and probes of a CPU's size.
FAKE_NEURONX = """
import os
import torch_xla.core.xla_model as xm
from torch_xla import runtime
from pytest_hwbench.worker import probes

assert os.environ["NEURON_RT_VISIBLE_CORES"] in ("0", "0-1")

def device_type():
    os.environ["PJRT_DEVICE"] = "CPU"
    return "NEURON"

runtime.device_type = device_type
xm.get_memory_info = lambda: {"peak_bytes_used": -1}
probes._GPU = probes._CPU
"""


@pytest.fixture(autouse=True)
def _compile_quickly(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")


def test_the_headline_workloads_match_eager_losses_and_are_labelled_as_a_cpus(project):
    project.write(
        "test_it.py",
        """
        from dataclasses import replace
        import pytest
        from pytest_hwbench import Layout, workloads

        def build(case):
            import pytest_hwbench.workloads.bert, pytest_hwbench.workloads.cifar
            import pytest_hwbench.workloads.gpt2, pytest_hwbench.workloads.vit
            dropout = {} if "cifar" in case.variant else {"dropout": 0.0}
            return getattr(workloads, case.variant)(case, **dropout)

        pytestmark = [
            *(
                pytest.mark.hwbench(variant=name, device=["cpu", "xla_cpu"], batch_size=size)
                for name, size in
                [("gpt2_clm", 1), ("bert_ner", 1), ("vit_food101", 2), ("cifar_resnet50", 8)]
            ),
        ]

        def test_it(hwbench):
            hwbench(build)
        """,
    )
    project.run("--hw-launches=1", "--hw-steps=3").assert_outcomes(passed=8)
    found = [case["measurement"] for case in project.cases]
    for eager, lazy in zip(found[::2], found[1::2], strict=True):
        [expected], [launch] = eager["launches"], lazy["launches"]
        assert launch["losses"][:6] == pytest.approx(expected["losses"][:6], rel=1e-4), lazy["key"]
        assert (launch["compilations"], launch["fallbacks"]) == (0, []), lazy["key"]
        assert lazy["key"]["hardware"] == eager["key"]["hardware"]
        assert (lazy["key"]["hardware"]["device"], lazy["peak_flops"]) == ("cpu", None)
        assert "torch_xla" in lazy["environment"]["stack"]


def test_a_recompile_never_becomes_a_baseline_and_a_steady_fall_back_does(project):
    project.benchmark(
        marker='device="xla_cpu", variant="shapes"',
        each_step="""
            if case.variant == "shapes":
                value = value + 0 * torch.ones(step, device=value.device).cumsum(0)[-1]
            else:
                value = value + 0 * torch.unique(batch["y"]).sum()
        """,
        after="""
            @pytest.mark.hwbench(device="xla_cpu")
            def test_unique(hwbench):
                hwbench(tiny)
        """,
    )
    project.run("--save-baseline", "--hw-launches=3", "--hw-steps=3").assert_outcomes(1, failed=1)
    shapes, unique = project.cases
    assert "a compilation among the timed steps" in shapes["error"]
    assert unique["measurement"]["launches"][0]["fallbacks"] == ["aten::_unique2"]
    assert len(list(project.path.glob("baselines/*/*.json"))) == 1


def test_the_trainium_path_with_zero_1_and_a_world_that_does_not_form(project, trainium):
    trainium()
    project.write("torch_neuronx.py", FAKE_NEURONX)
    project.benchmark(
        marker='device=["cpu", "trn1"], layout=[Layout(zero=1, accumulation=2)]',
        after="""
            @pytest.mark.hwbench(device="trn1", world_size=2)
            def test_two(hwbench):
                hwbench(tiny)

            @pytest.mark.hwbench(device="trn1", precision="bf16")
            def test_bf16(hwbench):
                losses = hwbench(tiny).losses
                assert losses[-1] < losses[0] / 2
        """,
    )
    project.quick().assert_outcomes(passed=3, failed=1)
    eager, trn1, two, _ = project.cases
    [expected], [launch] = eager["measurement"]["launches"], trn1["measurement"]["launches"]
    assert launch["losses"][:6] == pytest.approx(expected["losses"][:6], rel=1e-4)
    assert trn1["measurement"]["key"]["hardware"]["device"] == "Trainium"
    assert (launch["probed_apart"], launch["telemetry"]["ecc_errors"]) == (True, 0)
    assert trn1["measurement"]["environment"]["variables"]["NEURON_CC_FLAGS"] == "--auto-cast=none"
    assert "XLA_DISABLE_FUNCTIONALIZATION" in trn1["measurement"]["environment"]["stack"]
    assert launch["peak_memory_bytes"] is None
    assert "a world of 2 ranks did not form" in two["error"]
