"""Scripts that know nothing of this project."""

import subprocess
import sys

import pytest

LOOP = """
import sys, time
import torch
from torch.utils.data import DataLoader, TensorDataset

from datasets import ROWS  # The script's own module, though a library has that name.

mode = sys.argv[1]
x = torch.randn(ROWS, 8)
data = TensorDataset(x, x.sum(1, keepdim=True))
body, head = torch.nn.Linear(8, 4), torch.nn.Linear(4, 1)
optimizers = [torch.optim.SGD(body.parameters(), lr=0.01), torch.optim.Adam(head.parameters())]
scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=mode in ("scaled", "skipping"))
loader = DataLoader(data, batch_size=6)
batches = list(loader) if mode in ("listed", "bare") else loader
if mode == "bare":
    body, head = body.forward, head.forward
for epoch in range({"never": 0, "short": 1}.get(mode, 10**6)):
    for index, (inputs, targets) in enumerate(batches):
        time.sleep(PAUSE)
        errors = (head(body(inputs)) - targets) ** 2
        if mode == "vector":
            errors.backward(torch.full_like(errors, 0.1))
        else:
            loss = errors.mean() / 2
            overflows = mode == "skipping" and index % 6 == 1
            scaler.scale(loss * (1e38 if overflows else 1)).backward()
            loss.detach().zero_()
        if index % 2:
            for optimizer in optimizers:
                scaler.step(optimizer)
                optimizer.zero_grad()
            scaler.update()
            if mode == "scaled":
                validation = list(DataLoader(data, batch_size=48))
if mode == "short":
    sys.exit(0)
"""

TRAINER = """
import tempfile
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

ids = torch.randint(50, (64, 16))
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, n_positions=16))
arguments = TrainingArguments(
    tempfile.mkdtemp(), per_device_train_batch_size=4, gradient_accumulation_steps=2,
    max_steps=10**6, learning_rate=1e-2, save_strategy="no", use_cpu=True,
)
Trainer(model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in ids]).train()
"""


@pytest.mark.usefixtures("two_cores")
def test_steps_samples_and_losses_are_seen_or_their_absence_is_said(project):
    project.write("job/train.py", LOOP.replace("PAUSE", "0.005"))
    project.write("job/datasets.py", "ROWS = 96")
    project.write(
        "test_it.py",
        """
        import pytest

        MODES = ["plain", "scaled", "listed", "vector", "skipping", "bare", "never", "short"]

        @pytest.mark.parametrize("mode", MODES)
        @pytest.mark.hwbench(batch_size=100)
        def test_it(hwbench, mode):
            hwbench.script("job/train.py", mode)

        @pytest.mark.hwbench(world_size=2)
        def test_alone(hwbench):
            hwbench.script("job/train.py", "plain")

        def test_missing(hwbench):
            hwbench.script("trian.py")
        """,
    )
    result = project.quick()
    result.assert_outcomes(passed=6, failed=4)
    plain, scaled, listed, vector, skipping, bare = (x["measurement"] for x in project.cases[:6])
    assert plain["work"] == {
        "parameters": 41,
        "trainable_parameters": 41,
        "input_shapes": {"0": [6, 8], "1": [6, 1]},
        "samples_per_step": 12,
        "declared_flops": None,
        "declared_bytes": None,
    }
    assert (plain["launches"][0]["samples"], plain["epoch_samples"]) == (5 * 12, 96)
    losses = [each["launches"][0]["losses"][:5] for each in (plain, scaled, listed, vector)]
    assert losses[0] == pytest.approx(losses[1])
    assert (len(losses[0]), losses[3]) == (5, [])
    assert min(losses[0]) > 0
    assert scaled["launches"][0]["samples"] == 5 * 12
    [launch] = skipping["launches"]
    assert launch["skipped_seconds"]
    assert launch["samples"] == 12 * len(launch["step_seconds"])
    assert (listed["samples_from_model"], listed["work"]["samples_per_step"]) == (True, 12)
    assert (bare["samples_declared"], bare["work"]["samples_per_step"]) == (True, 100)
    result.stdout.fnmatch_lines(["*bare*only declared (100)", "*vector*loss can't be gated"])
    wanted = ["never stepped", "too early, after 8 optimizer steps", "did not form", "no trian.py"]
    assert [x in c["error"] for x, c in zip(wanted, project.cases[6:], strict=True)] == [True] * 4
    assert project.processes() == []


HYDRA = """
import time
import hydra
import torch

from .sizes import WIDTH


@hydra.main(version_base=None, config_path="conf", config_name="train")
def main(config):
    model = torch.nn.Linear(WIDTH, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=config.lr)
    for _ in range(config.steps):
        time.sleep(PAUSE)
        model(torch.ones(4, WIDTH)).sum().backward()
        optimizer.step()


if __name__ == "__main__":
    main()
"""


def test_hwbench_run_gates_a_package_against_a_ref_and_annotates_the_line(project, monkeypatch):
    project.write("pkg/__init__.py", "import sys\nassert '_pytest.main' not in sys.modules")
    project.write("pkg/sizes.py", "WIDTH = 8")
    project.write("pkg/conf/train.yaml", "lr: 0.001\nsteps: 1")
    project.write("pkg/train.py", HYDRA.replace("PAUSE", "0.004"))
    project.commit()
    project.write("pkg/train.py", HYDRA.replace("PAUSE", "0.03"))
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    options = "--compare-ref main --hw-json results.json --hw-steps=8 --hw-launches=2"
    command = f"-m pytest_hwbench.cli run {options} -m pkg.train steps=120"
    done = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True)
    assert done.returncode == 1, done.stdout
    [case] = project.cases
    assert (case["id"], case["outcome"]) == ("pkg/train.py::test_script[cpu-fp32-ws1]", "failed")
    assert case["change"]["estimate"] < -0.5
    assert case["measurement"]["launches"][0]["watch"]["has_exited"]
    pytest.LineMatcher(done.stdout.splitlines()).fnmatch_lines(
        [
            "  where:   pkg/train.py:14 in main: * -> * s",
            "*| -        time.sleep(0.004)",
            "*| +        time.sleep(0.03)",
            "::error file=pkg/train.py,line=14,title=pkg/train.py%3A%3Atest_script*",
        ]
    )
    assert "synthetic " not in done.stdout


@pytest.mark.usefixtures("two_cores")
def test_a_trainer_script_runs_at_two_world_sizes(project):
    project.write("train.py", TRAINER)
    project.write(
        "test_it.py",
        """
        import pytest

        @pytest.mark.hwbench(world_size=[1, 2])
        def test_it(hwbench):
            result = hwbench.script("train.py")
            assert 3 < result.losses[-1] < result.losses[0] < 4.1
        """,
    )
    project.run("--hw-launches=1", "--hw-steps=16").assert_outcomes(passed=2)
    launches = [case["measurement"]["launches"][0] for case in project.cases]
    assert [(x["samples"], x["tokens"]) for x in launches] == [(128, 2048), (256, 4096)]


NO_LOADER = """
import time
import torch

model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    time.sleep(0.001 * ROWS)
    model(torch.randn(ROWS, 8)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.exhaustive
def test_less_work_at_the_model_is_seen_in_a_script_and_in_a_factory(project):
    def write(rows):
        project.write("train.py", NO_LOADER.replace("ROWS", str(rows)))
        path = project.benchmark(
            "sleep=0.025",
            marker="batch_size=24",
            after='def test_script(hwbench): hwbench.script("train.py")',
        )
        path.write_text(
            path.read_text().replace('"x"]), batch["y"]', f'"x"][:{rows}]), y[:{rows}]')
        )

    write(24)
    project.commit()
    write(4)
    result = project.run("--compare-ref=main", "--hw-launches=3", "--hw-steps=3")
    result.assert_outcomes(failed=2)
    assert [case["comparison"]["judgement"]["findings"] for case in project.cases] == [
        ["the model's input [24, 8] -> [4, 8]"],
        ["samples per step 24 -> 4"],
    ]
