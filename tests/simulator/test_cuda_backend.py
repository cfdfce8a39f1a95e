"""The real CUDA back end, on simulated cards. tests/gpu needs real ones."""

import gzip
import json
import os
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("cuda_build")

MILLISECOND = 1_400_000
"""In the cycles that torch.cuda._sleep takes."""


def simulated(project):
    """Each case's record, by the part of its id in brackets."""
    return {
        case["id"].partition("[")[2][:-1]: case["simulation"]["candidate"] for case in project.cases
    }


def test_the_headline_workloads_run_without_a_host_sync(project):
    project.write(
        "test_headline.py",
        """
        import dataclasses, math
        import pytest
        from pytest_hwbench import workloads

        def strict(case, name):
            import torch
            from pytest_hwbench.workloads import bert, cifar, gpt2, vit

            training = getattr(workloads, name)(case)
            steps = []

            def loss(model, batch):
                torch.cuda.set_sync_debug_mode("error" if steps else "default")
                steps.append(None)
                value = training.loss(model, batch)
                torch.cuda.set_sync_debug_mode("default")
                return value

            return dataclasses.replace(training, loss=loss)

        @pytest.mark.parametrize("name", ["gpt2_clm", "bert_ner", "vit_food101", "cifar_resnet50"])
        @pytest.mark.hwbench(device="v100", precision="fp16", batch_size=8)
        @pytest.mark.hwbench(device="a100", precision="bf16", batch_size=8)
        def test_runs(hwbench, name):
            result = hwbench(strict, name=name)
            assert result.simulated and math.isnan(result.samples_per_second)
            assert result.peak_memory_bytes > 2**20
        """,
    )
    result = project.run("--hw-simulate=v100,a100", "--hw-scale=small")
    result.assert_outcomes(passed=8)
    assert "samples/s" not in result.stdout.str()
    for case in project.cases:
        assert case["simulated"]
        assert [case[name] for name in ("samples_per_second", "measurement", "verdict")] == [
            None
        ] * 3


def test_the_clock_and_the_profiler_see_the_work_that_was_queued(project):
    project.benchmark(
        marker='device="v100", precision="fp16"',
        each_step=f"torch.cuda._sleep({40 * MILLISECOND}); value.item()",
    )
    project.run("--hw-simulate=v100", "--hw-traces=traces", diagnose=True).assert_outcomes(passed=1)
    [found] = simulated(project).values()
    launch, profile = found["launches"][0], found["profile"]
    assert min(launch["step_seconds"]) >= 0.04
    assert (launch["telemetry"]["clock_mhz"], launch["telemetry"]["other_processes"]) == (1400, 0)
    assert profile["phases"]["forward"] >= 0.04
    assert profile["host_syncs"] == 2  # The scaler has one too, for an optimizer that is not fused.
    # Batches have 32 rows, and the first layer's input needs no gradient.
    assert profile["counts"]["totals"]["flops"] == 2 * 32 * (2 * 8 * 8 + 3 * 8)
    assert profile["counts"]["totals"]["host_syncs"] == 2
    assert ("backward", "aten::mm") in {(x["phase"], x["name"]) for x in profile["operators"]}
    assert b"spin_kernel" in gzip.decompress(Path(project.cases[0]["traces"][0]).read_bytes())


def test_an_operations_calls_are_timed_on_the_card(project):
    project.write(
        "test_it.py",
        f"""
        import pytest
        from pytest_hwbench import Operation

        def spin(case):
            import torch

            def run(x):
                assert (x.device.type, x.dtype) == ("cuda", torch.float16)
                torch.cuda._sleep({30 * MILLISECOND})

            return Operation(run=run, inputs=(torch.ones(2**20),))

        @pytest.mark.hwbench(device="v100", precision="fp16", limits="peak_memory_bytes<=1e6")
        def test_it(hwbench):
            hwbench(spin)
        """,
    )
    result = project.run("--hw-simulate=v100")
    result.stdout.fnmatch_lines(
        ["*peak_memory_bytes is 2,097,152 B, and the limit is *", "*1 failed*"]
    )
    [found] = simulated(project).values()
    assert min(found["launches"][0]["step_seconds"]) >= 0.03


def test_what_bounds_a_case_is_recorded(project):
    project.benchmark(
        marker='device="a100", precision=["fp16", "bf16"]',
        each_step=f"""
            if case.precision == "fp16":
                torch.cuda._sleep({200 * MILLISECOND})
            else:
                time.sleep(0.05)
            """,
    )
    project.run("--hw-simulate=a100", "--hw-steps=1").assert_outcomes(passed=2)
    by_card, by_host = (x["launches"][0]["host_share"] for x in simulated(project).values())
    assert by_card < 0.3 < 0.7 < by_host


def test_two_ranks_wait_for_the_slower_card_each_on_its_own_cores(project, two_cores, outbox):
    project.benchmark(
        marker='device="v100", precision="fp16", world_size=2, layout=[Layout(), Layout(zero=3)]',
        each_step=f"""
            torch.cuda._sleep({20 * MILLISECOND})
            cores = list(os.sched_getaffinity(0))
            open(os.environ["OUTBOX"] + f"/cores-{{case.rank}}", "w").write(str(cores))
            """,
    )
    project.run("--hw-simulate=v100,v100:slowdown=3:throttled").assert_outcomes(passed=2)
    for found in simulated(project).values():
        launch = found["launches"][0]
        assert min(launch["step_seconds"]) >= 0.06
        assert launch["telemetry"]["throttle_reasons"] == ["thermal"]
        assert "all_reduce" in launch["probes"]
    first, second = (set(json.loads((outbox / f"cores-{rank}").read_text())) for rank in (0, 1))
    assert first.isdisjoint(second)
    assert first | second <= os.sched_getaffinity(0)


@pytest.mark.parametrize(
    ("card", "apart"),
    [("v100", False), pytest.param("v100:exclusive", True, marks=pytest.mark.exhaustive)],
)
def test_a_paired_run_takes_turns_if_it_can_and_judges_nothing(project, card, apart):
    def write(milliseconds):
        step = f"torch.cuda._sleep({milliseconds * MILLISECOND})"
        project.benchmark(marker='device="v100"', each_step=step)

    write(10)
    project.commit()
    write(100)
    result = project.run(f"--hw-simulate={card}", "--compare-ref=main")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["hwbench: ERROR: *never compared or saved*"])
    [case] = project.cases
    old, new = (case["simulation"][side]["launches"][0] for side in ("reference", "candidate"))
    assert min(old["step_seconds"]) < 0.1 <= min(new["step_seconds"])
    assert (case["outcome"], case["verdict"], new["probed_apart"]) == ("passed", None, apart)


def test_memory_that_is_only_reserved_and_the_context_leave_no_room_for_another_side(project):
    # Two sides may take 12.8 of its 16 GiB. Each reserves 6, and its context takes half of one.
    reserve = "torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(6 << 30))"
    project.benchmark(marker='device="v100"', each_step=f"step > 1 or {reserve}")
    project.run("--hw-simulate=v100", f"--compare-python={sys.executable}")
    assert project.cases[0]["simulation"]["candidate"]["launches"][0]["probed_apart"]


def test_a_card_that_is_too_small_or_falls_off_the_bus_fails_its_case_alone(project):
    project.benchmark(
        "ballast=0",
        marker='device=["t4", "v100", "a100"]',
        each_step='torch.empty(20 << 30, dtype=torch.uint8, device="cuda")',
    )
    result = project.run("--hw-simulate=t4:lost_after=3,v100,a100", "--save-baseline")
    result.assert_outcomes(failed=2, passed=1)
    lost, small, _ = project.cases
    assert "unspecified launch failure" in lost["error"]
    assert "ran out of room on its device" in small["error"]
    assert all(case["simulated"] for case in project.cases)
    assert not (project.path / "baselines").exists()


def test_a_case_runs_at_its_precision_or_says_that_it_does_not(project, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    project.benchmark(
        marker='device="a100", precision=["fp32", "tf32"]',
        each_step="""
            square = torch.empty(8192, 8192, device="cuda")
            square @ square
            if case.variant:
                torch.set_float32_matmul_precision("high")
            """,
        after="""
            test_tiny = pytest.mark.hwbench(variant="own", device="a100")(test_tiny)
            """,
    )
    project.run("--hw-simulate=a100").assert_outcomes(passed=3)
    found = simulated(project)
    fp32, tf32 = (found[f"a100-{x}-ws1"]["launches"][0]["step_seconds"] for x in ("fp32", "tf32"))
    assert min(tf32) < 2 * 8192**3 / 19.5e12 <= min(fp32)
    assert {name: each["notes"] for name, each in found.items() if each["notes"]} == {
        "own-a100-fp32-ws1": ["this case is labelled fp32, and its matrix products run in tf32"]
    }


def test_the_probes_are_ready_only_when_the_card_is_idle(python_on):
    [[idle]] = python_on(
        "v100:slowdown=100",
        "-c",
        """
        import json, types, torch
        from pytest_hwbench import Case
        from pytest_hwbench.devices.cuda.backend import CudaBackend
        from pytest_hwbench.worker.probes import serve_probes
        from pytest_hwbench.worker.protocol import Job

        def send(kind):
            print(json.dumps([torch.cuda.current_stream().query()]))

        job = Job(case=Case(device="v100"), factory=None)
        channel = types.SimpleNamespace(send=send, next_turn=dict)
        serve_probes(job.case, CudaBackend(job), channel)
        """,
    )
    assert idle


def test_emulated_bf16_is_refused(python_on):
    [[message]] = python_on(
        "v100",
        "-c",
        """
        import json
        from pytest_hwbench import Case, HwbenchError
        from pytest_hwbench.devices.cuda.backend import CudaBackend
        from pytest_hwbench.worker.protocol import Job

        try:
            CudaBackend(Job(case=Case(device="cuda", precision="bf16"), factory=None))
        except HwbenchError as error:
            print(json.dumps([str(error)]))
        """,
    )
    assert message == "Tesla V100-SXM2-16GB can only emulate bf16"
