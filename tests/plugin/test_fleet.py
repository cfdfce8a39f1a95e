"""Epochs, evaluation, budgets and shards, with real workers."""

import json
import os
import re

import pytest

from pytest_hwbench.cli import main

LEARNER = """
import time
import pytest
from pytest_hwbench import Evaluation, Layout, Training


class Slow(list):
    def __iter__(self):
        for batch in super().__iter__():
            time.sleep(0.02)
            yield batch


def learner(case, evaluate=False):
    import torch

    def batches(count):
        x = torch.randn(count, case.batch_size, 4)
        return [{"x": each, "y": (each[:, 0] > 0).long()} for each in x]

    def score(model, batch):
        assert not model.training and not torch.is_grad_enabled()
        logits = model(batch["x"])
        return {
            "loss": torch.nn.functional.cross_entropy(logits, batch["y"]),
            "right": (logits.argmax(1) == batch["y"]).sum(),
            "all": torch.tensor(len(logits)),
        }

    training = Training(
        model=torch.nn.Linear(4, 2),
        batches=batches(10) if evaluate else Slow(batches(10)),
        loss=lambda model, batch: torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"]),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1.0),
    )
    if not evaluate:
        return training
    return Evaluation(
        training=training,
        batches=batches(5),
        score=score,
        metrics=lambda sums: {"accuracy": sums["right"] / sums["all"], "seen": sums["all"]},
    )


@pytest.mark.hwbench(world_size=[1, 2], batch_size=16)
@pytest.mark.hwbench(batch_size=16, layout=Layout(accumulation=2))
def test_train(hwbench):
    result = hwbench(learner)
    assert result.cost_per_epoch == pytest.approx(result.seconds_per_epoch * result.case.world_size)


@pytest.mark.hwbench(world_size=2, batch_size=16)
def test_evaluate(hwbench):
    metrics = hwbench(learner, evaluate=True).metrics
    assert metrics["seen"] == 2 * 5 * 16 and metrics["accuracy"] > 0.9
"""


@pytest.mark.usefixtures("two_cores")
def test_epochs_are_really_trained_priced_and_scaled(project):
    project.write("test_it.py", LEARNER)
    result = project.run(
        "-v", "--hw-epochs=3", "--hw-price=$7200/2", "--hw-markdown=r.md", "--hw-html=r.html"
    )
    result.assert_outcomes(passed=4)
    for case, steps, size in zip(project.cases, (30, 30, 15), (160, 320, 160), strict=False):
        measurement = case["measurement"]
        [launch] = measurement["launches"]
        assert len(launch["warmup_seconds"]) + len(launch["step_seconds"]) == steps
        assert measurement["epoch_samples"] == size
        assert case["seconds_per_epoch"] == pytest.approx(size / case["samples_per_second"])
        assert launch["input_seconds"] >= 0.02 * len(launch["step_seconds"])
    result.stdout.fnmatch_lines(
        [
            "case*cost/epoch*",
            "case*world size*speed-up*efficiency",
            "test_train[[]cpu-fp32[]]*1.00*100%",
            "*test_evaluate*quality: accuracy 0.9*",
            "*test_train*trained: 3 x 160 samples in * s, loss *",
        ]
    )
    assert "test_train" in (project.path / "r.html").read_text()
    assert re.search(r"test.?_train", (project.path / "r.md").read_text())


def test_a_spent_budget_leaves_cases_not_run_and_the_headline_goes_first(project):
    project.benchmark(
        after="""
        @pytest.mark.headline
        def test_headline(hwbench):
            hwbench(tiny)
            import time; time.monotonic = lambda now=time.monotonic: now() + 3600
        """
    )
    result = project.quick("--hw-total-budget=3600")
    assert result.ret == 0
    assert [(case["id"][14:22], case["outcome"]) for case in project.cases] == [
        ("test_hea", "passed"),
        ("test_tin", "not-run"),
    ]
    result.stdout.fnmatch_lines(
        ["not run: 1 case", "*test_tiny*--hw-total-budget of 3600 s was spent"]
    )


def test_a_model_that_cannot_fit_is_skipped_with_its_estimate(project):
    project.benchmark(marker="shape=Shape(layers=960, hidden=12288, heads=96)")
    result = project.quick()
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines(
        ["*can't fit: a rank needs at least ??,* GiB, and has * GiB on cpu*"]
    )


@pytest.mark.exhaustive
def test_more_ranks_than_cores_run_only_on_request_and_are_never_gated(project):
    project.benchmark(marker="world_size=[1, 2], batch_size=4")
    project.write(
        "conftest.py", f"import os\nos.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])"
    )
    project.run("--setup-plan").stdout.fnmatch_lines(["*deselected*1 cpu*--hw-oversubscribe*"])
    result = project.run("--save-baseline", "--hw-launches=3", "--hw-steps=5", "--hw-oversubscribe")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["*ws2*neither gated nor saved", "saved 1 baseline *"])


def test_shards_merge_and_a_missing_one_is_an_error(project, capsys):
    project.benchmark(
        marker='precision=["fp32", "bf16"], shape=Shape(layers=960, hidden=12288, heads=96)'
    )
    for index in (1, 2):
        project.pytester.runpytest(f"--hw-shard={index}/2", f"--hw-json={index}.json")
    assert main(["merge", "1.json", "-o", "results.json"]) == 4
    assert "shard 2/2 is missing" in capsys.readouterr().out
    assert main(["merge", "2.json", "1.json", "-o", "results.json"]) == 0
    assert [case["id"][-14:-1] for case in project.cases] == ["[cpu-bf16-ws1", "[cpu-fp32-ws1"]
    assert json.loads((project.path / "results.json").read_text())["shard"] is None


def test_a_compile_only_run_records_nothing_even_if_its_outputs_are_fake(
    project, monkeypatch, outbox
):
    monkeypatch.setenv("NEURON_EXTRACT_GRAPHS_ONLY", "1")
    project.benchmark(
        each_step="""
            value = value * float("nan")
            open(os.environ["OUTBOX"] + "/steps", "a").write(".")
        """
    )
    project.run().assert_outcomes(skipped=1)
    assert (outbox / "steps").read_text() == "....."
    assert [(case["outcome"], case["measurement"]) for case in project.cases] == [("not-run", None)]
    assert project.run("--save-baseline").ret == pytest.ExitCode.USAGE_ERROR
