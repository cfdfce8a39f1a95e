"""`--hw-count` as people run it."""

import json
import re
import subprocess
import sys

import pytest
import torch

from pytest_hwbench.cli import main

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
MARKER = 'device="a100", precision="bf16", batch_size=4'
SCRIPT = """
    import torch

    weight = torch.randn(16, 16, device="cuda", requires_grad=True)
    for step in range(100):
        loss = (torch.ones(4, 16, device="cuda") @ weight).sum()
        loss.backward()
        weight.data -= weight.grad
        weight.grad = None
"""


def hwbench(project, *words):
    command = [sys.executable, "-m", "pytest_hwbench.cli", *words]
    return subprocess.run(command, cwd=project.path, capture_output=True, text=True)


def test_a_stored_count_gates_and_can_be_accepted_and_planned_with(project, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    project.benchmark(marker=MARKER)
    saved = project.run("--hw-count", "--save-baseline", "-m", "a100")
    assert saved.ret == 0
    [case] = project.cases
    assert (case["samples_per_second"], case["simulated"]) == (None, True)
    assert case["metrics"]["host_syncs"]["value"] == 0
    prediction = case["prediction"]
    assert prediction["card"] == "NVIDIA A100-SXM4-40GB"
    assert prediction["low"] < prediction["step_seconds"] < prediction["high"]
    assert "step_seconds" not in next(project.path.glob("baselines/*/*.json")).read_text()

    project.benchmark(marker=MARKER, each_step="value.item()")
    reports = ["--hw-markdown=report.md", "--hw-html=report.html", "--hw-price=v100=3,h100=12"]
    result = project.run("--hw-count", "--compare-baseline", "--hw-limit=host_syncs<=1", *reports)
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        [
            "*regressed:*",
            "*where:*test_tiny.py:* in tiny.loss: aten::_local_scalar_dense*",
            "*| value.item()",
            "*predicted: the change should take a step from * to *",
            "*if intended: pytest * --save-baseline --hw-count*",
            "Tesla V100-SXM2-16GB *$*",
            "NVIDIA H100 80GB HBM3 *$*",
        ]
    )
    for name in ("report.md", "report.html"):
        assert "host syncs 0 -" in (project.path / name).read_text()

    assert main(["compare", "baselines", "results.json"]) == 1
    assert main(["accept", "results.json", "--reason", "it logs the loss"]) == 0
    assert "host_syncs: 0 -> 1" in capsys.readouterr().out
    assert main(["compare", "baselines", "results.json"]) == 0
    capsys.readouterr()

    plan = ["plan", "--counts=results.json", "--samples=4e12", "--tflops=0.001", "--json"]
    assert main(plan) == 0
    flops = project.cases[0]["metrics"]["flops"]["value"]
    assert json.loads(capsys.readouterr().out)["days"] == pytest.approx(flops * 1e3 / 86400)
    assert main([*plan, "--zero=2"]) == 4
    assert "leave out --zero" in capsys.readouterr().err


def test_a_script_is_counted_against_a_ref_and_its_line_comes_with_the_diff(project):
    project.write("train.py", SCRIPT)
    project.commit()
    project.write("train.py", SCRIPT + "        print(loss.item())\n")
    done = hwbench(project, "run", "--device=v100", "--hw-count", "--compare-ref=main", "train.py")
    assert done.returncode == 1, done.stdout
    assert "host syncs 0 -> 1" in done.stdout
    assert "train.py:10" in done.stdout
    assert "| +    print(loss.item())" in done.stdout


@pytest.mark.exhaustive
def test_bisecting_a_script_by_its_counts(project):
    for text in (SCRIPT, SCRIPT + "        loss.cpu()\n", SCRIPT + "        loss.cpu()  # again\n"):
        project.write("train.py", text)
        project.commit()
    run = ["hwbench", "run", "--device=a100", "--hw-count", "train.py"]
    done = hwbench(project, "bisect", "HEAD~2", "HEAD", "-k", "script", "--", *run)
    first = project.git("rev-parse", "HEAD~1").strip()
    assert f"{first} is the first slow commit" in done.stdout, done.stdout + done.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "more",
    [
        "compile=True",
        "world_size=4, layout=Layout(zero=3)",
        'world_size=16, nodes=2, layout=Layout(zero=2, engine="deepspeed")',
    ],
)
def test_compiled_and_sharded_cases(project, more):
    project.benchmark(marker=f"{MARKER}, {more}")
    project.run("--hw-count").assert_outcomes(passed=1)
    [case] = project.cases
    operators = " ".join(site["operator"] for site in case["count"]["counts"]["sites"])
    assert ("triton_" if "compile" in more else "c10d") in operators
    assert case["metrics"]["flops"]["value"] > 0


CUDA_GRAPHS = """
    import torch

    model = torch.nn.Linear(16, 16, bias=False).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loss = torch.compile(lambda x: model(x).square().mean(), mode="reduce-overhead")
    for step in range(100):
        optimizer.zero_grad()
        loss(torch.ones(4, 16, device="cuda")).backward()
        optimizer.step()
"""
LIGHTNING = """
    import lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(16, 16, bias=False)

        def training_step(self, batch):
            loss = self.layer(batch).square().mean()
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    trainer = lightning.Trainer(accelerator="gpu", devices=2, strategy="ddp", max_epochs=1)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(800, 16), 4))
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("script", "ranks"), [(CUDA_GRAPHS, 1), (LIGHTNING, 2)], ids=["graphs", "ddp"]
)
def test_cuda_graphs_and_lightnings_ddp(project, script, ranks):
    project.write("train.py", script)
    options = "--device=a100", f"--world-size={ranks}", "--hw-count", "--hw-json=results.json"
    done = hwbench(project, "run", *options, "train.py")
    assert done.returncode == 0, done.stdout
    # One product forward, and one for the weight's gradient.
    assert project.cases[0]["metrics"]["flops"]["value"] == 2 * (2 * 4 * 16 * 16)


TRITON = """
    import torch, triton, triton.language as tl

    @triton.jit
    def clear(pointer):
        tl.store(pointer + tl.arange(0, 4), 0)

    model = torch.nn.Linear(4, 1).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(100):
        kept, cleared = torch.arange(4).cuda(), torch.arange(4).cuda()
        clear[(1,)](cleared)
        if {}.sum() > 0:
            model(torch.ones(2, 4, device="cuda")).sum().backward()
        optimizer.step()
"""


@pytest.mark.exhaustive
def test_a_triton_kernel_makes_only_its_own_arguments_unknown(project):
    options = "--device=a100", "--hw-count", "--hw-json=results.json", "train.py"
    project.write("train.py", TRITON.format("kept"))
    assert hwbench(project, "run", *options).returncode == 0
    assert project.cases[0]["count"]["counts"]["not_counted"] == ["clear"]
    project.write("train.py", TRITON.format("cleared"))
    assert (
        "`if cleared.sum() > 0:`, branches on a value" in hwbench(project, "run", *options).stdout
    )


def test_a_refusal_inside_a_library_names_both_lines(project):
    project.write("train.py", SCRIPT + "        __import__('heapq').nlargest(2, [loss, -loss])")
    output = hwbench(project, "run", "--device=a100", "--hw-count", "train.py").stdout
    assert re.search(r"train.py:\d+.* by way of \S*heapq.py:\d+ in nlargest", output), output


def test_a_device_that_cannot_be_counted_is_named(project):
    project.benchmark(marker='device="trn1", precision="bf16"')
    result = project.run("--hw-count", "-m", "trn1")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["*--hw-count can't count trn1*"])


@pytest.mark.exhaustive
def test_a_real_launcher_starts_eight_ranks_on_simulated_cards(project):
    script = """
        import os
        import torch

        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.distributed.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for batch in torch.utils.data.DataLoader(torch.ones(3000, 4), batch_size=5):
            model(batch.cuda()).sum().backward()
            optimizer.step()
    """
    project.write("train.py", script)
    options = "--device=a100", "--hw-simulate=8xa100", "--hw-json=results.json"
    done = hwbench(project, "run", *options, "torchrun", "--nproc_per_node=gpu", "train.py")
    [case] = project.cases
    assert case["id"] == "train.py::test_script[a100-fp32-ws8]", done.stdout
    assert case["simulation"]["candidate"]["work"]["samples_per_step"] == 40


@pytest.mark.exhaustive
def test_a_profile_ties_the_cards_memory_from_set_up_to_its_line(project):
    script = """
        import torch

        model = torch.nn.Linear(4, 1).cuda()
        table = torch.ones(2**26, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(1000):
            model(torch.ones(2, 4, device="cuda")).sum().backward()
            optimizer.step()
    """
    project.write("train.py", script)
    options = (
        "--device=a100",
        "--hw-simulate=1xa100",
        "--hw-traces=traces",
        "--hw-json=results.json",
    )
    done = hwbench(project, "run", *options, "train.py")
    assert done.returncode == 0, done.stdout
    largest = project.cases[0]["simulation"]["candidate"]["profile"]["set_up"][0]
    assert (largest["frames"][0]["line"], largest["grown_bytes"]) == (5, 2**28)
