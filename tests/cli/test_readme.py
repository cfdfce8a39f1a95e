"""Every command in the README, but for those that install the package and run these tests."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from test_packages import write_wheel

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```console\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
COMMANDS = [shlex.join(shlex.split(x, comments=True)) for x in "".join(BLOCKS).splitlines()]
[SCRIPT] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
SCRIPT = SCRIPT.replace("import torch", "import torch, transformers")
TRACED = """
import torch
from torch.profiler import profile, schedule

save = lambda done: done.export_chrome_trace("trace.json.gz")
with profile(schedule=schedule(wait=0, warmup=1, active=3, repeat=1), on_trace_ready=save) as run:
    for _ in range(4):
        torch.ones(256, 256) @ torch.ones(256, 256)
        run.step()
"""
SLOW_IMPORT = "import time; time.sleep(3)"
SLOW_LINE = "    medians = [p.grad.abs().median().item() for p in model.parameters()]\n"
# In the README's order: each command's status, and what it must say.
IN_A_PROJECT = {
    "hwbench run --compare-ref main train.py": (1, "where:   train.py:13"),
    "hwbench run --device a100 --hw-count --compare-ref main train.py": (1, "train.py:13"),
    "hwbench run train.py": (0, "train.py:13"),
    "hwbench run --compare-package transformers==4.57.1 train.py": (0, "transformers==4.57.1"),
    "hwbench explain trace.json.gz": (0, "aten::matmul"),
    "hwbench init --script -- ./train.sh": (0, "wrote .github/workflows/hwbench.yml"),
    "hwbench bisect v1.4 main -k test_script": (0, "Log the gradients"),
    "hwbench health": (0, "healthy"),
}
SUITE = [
    "make bench",
    ".venv/bin/pytest benchmarks -m 'v100 and headline' --save-baseline",
    ".venv/bin/pytest benchmarks -m 'v100 and headline' --compare-baseline",
]
# `.ci/run` runs the first, and test_pipelines.py the second, with a wheel and with a git URL.
ELSEWHERE = ["make test", "pip install PATH/TO/THIS/CLONE"]


def shell(command, **how):
    done = subprocess.run(command, shell=True, capture_output=True, text=True, **how)
    return done.returncode, done.stdout + done.stderr


def test_no_command_is_left_out():
    assert sorted(COMMANDS) == sorted([*IN_A_PROJECT, *SUITE, *ELSEWHERE])


@pytest.mark.exhaustive
@pytest.mark.usefixtures("two_cores")
def test_the_commands_for_a_project(project, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    write_wheel(tmp_path, "transformers", "4.57.1", [], {"transformers/__init__.py": SLOW_IMPORT})
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    project.write("train.sh", "#!/bin/sh\npython train.py\n").chmod(0o755)
    project.write("train.py", SCRIPT)
    subprocess.run([sys.executable, "-c", TRACED], check=True)
    project.commit()
    project.write(
        "train.py", SCRIPT.replace("    optimizer.step", SLOW_LINE + "    optimizer.step")
    )
    for command, (status, words) in IN_A_PROJECT.items():
        if "bisect" in command:
            project.git("add", "benchmarks")
            project.git("commit", "--message=Gate the script")
            project.git("tag", "v1.4")
            project.git("commit", "train.py", "--message=Log the gradients")
        found, output = shell(command)
        assert (found, words in output) == (status, True), f"{command}\n{output}"


@pytest.mark.exhaustive
@pytest.mark.skipif(not (ROOT / ".venv/installed").exists(), reason="needs make's environment")
def test_the_commands_for_the_suite(monkeypatch, tmp_path):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setenv("HWBENCH_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTEST_ADDOPTS", f"-k 'gpt2 and ws1' --baseline-dir={tmp_path}")
    status, output = shell(SUITE[0], cwd=ROOT)
    assert (status, "samples/s" in output) == (0, True), output
    for command in SUITE[1:]:
        status, output = shell(command, cwd=ROOT)
        assert (status != 0, "v100" in output) == (True, True), output
        status, output = shell(command.replace("v100", "cpu"), cwd=ROOT)
        assert (status, "1 passed" in output) == (0, True), output
