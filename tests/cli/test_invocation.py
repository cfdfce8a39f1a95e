"""From the words after `hwbench run` to a case."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_hwbench import HwbenchError
from pytest_hwbench.cli import main
from pytest_hwbench.cli.invocation import Invocation


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["train.py", "other.py", "train.sh", "bare/go.py"]
    for name in [*names, "pkg/__init__.py", "pkg/__main__.py", "pkg/train.py"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("raise SystemExit('it was imported')")


def of(text):
    return Invocation.of(shlex.split(text))


@pytest.mark.parametrize(
    ("text", "name", "parameters"),
    [
        ("--variant a train.py", "train.py", "a-cpu-fp32-ws1"),
        ("--compare-ref train.py python -u train.py", "train.py", "cpu-fp32-ws1"),
        ("--world-size 2 -m pkg.train", "pkg/train.py", "cpu-fp32-ws2"),
        ("python3 -m pkg", "pkg/__main__.py", "cpu-fp32-ws1"),
        ("-m bare.go", "bare/go.py", "cpu-fp32-ws1"),
        ("python -m torch.distributed.run train.py", "train.py", "cpu-fp32-ws1"),
        ("--hw-hosts a,b torchrun --nnodes 2 -m pkg.train", "pkg/train.py", "cpu-fp32-ws2-nodes2"),
        ("accelerate launch --mixed_precision bf16 train.py", "train.py", "cpu-bf16-ws1"),
        ("-- env A=1 bash train.sh", "train.sh", "cpu-fp32-ws1"),
    ],
)
def test_a_case_is_named_after_its_script(text, name, parameters):
    invocation = of(f"{text} -m x --config other.py --hw-json a")
    assert invocation.id == f"{name}::test_script[{parameters}]"
    assert invocation.command.arguments == ["-m", "x", "--config", "other.py", "--hw-json", "a"]
    assert invocation.options.json is None


def test_a_command_with_no_script_is_named_after_its_program():
    assert of("/opt/bin/trl sft --config a.yaml").id == "trl::test_script[cpu-fp32-ws1]"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", "[pytest]\nhw_threshold = 9%\naddopts = {addopts}"),
        ("setup.cfg", "\ufeff[tool:pytest]\r\nhw_threshold = 9%\r\naddopts = {addopts}"),
        ("pyproject.toml", '[tool.pytest.ini_options]\nhw_threshold = "9%"\naddopts = "{addopts}"'),
    ],
)
def test_the_ini_file_is_read_from_a_folder_below_it(name, text, tmp_path, monkeypatch):
    addopts = "--doctest-modules -m slow -p no:warnings --hw-budget 7 --strict-markers"
    Path(name).write_text(text.format(addopts=addopts))
    monkeypatch.chdir("pkg")
    invocation = of(f"--compare-python {sys.executable} train.py")
    options = invocation.options
    assert invocation.id.startswith("pkg/train.py::")
    assert (options.root, options.thresholds, options.budget) == (tmp_path, ((None, 0.09),), 7)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("--hw-count", "name the command"),
        ("-m pkg.trian", "there is no module pkg.trian"),
        ("trian.py", "trian.py is not a file"),
        ("--threshold 5% train.py", "did you mean --hw-threshold"),
        ("--compare-ref main --hw-launches 1 train.py", "--hw-launches of 2 or more"),
    ],
)
def test_wrong_words_get_their_cause(text, cause):
    with pytest.raises(HwbenchError, match=cause):
        of(text)


def test_a_refused_run_says_so_in_its_results():
    assert main(["run", "--hw-json", "results.json", "trian.py"]) == 4
    errors = json.loads(Path("results.json").read_text())["errors"]
    assert errors == ["hwbench run: trian.py is not a file"]


def test_it_imports_neither_pytest_nor_torch():
    code = "import sys, pytest_hwbench.cli.run; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert not {"pytest", "torch"} & set(loaded.split())
