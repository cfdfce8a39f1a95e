"""Commands that are run as they were typed, with the real launchers."""

import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

import pytest

HWBENCH = [sys.executable, "-m", "pytest_hwbench.cli", "run", "--hw-json=results.json"]
TWO = pytest.mark.usefixtures("two_cores")


@pytest.fixture
def run(project, monkeypatch):
    shutil.copytree(Path(__file__).with_name("scripts"), project.path, dirs_exist_ok=True)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")

    def run(text):
        done = subprocess.run([*HWBENCH, *shlex.split(text)], capture_output=True, text=True)
        [case] = project.cases
        assert done.returncode == (case["outcome"] == "failed"), done.stdout + done.stderr
        assert project.processes() == []
        return case

    return run


def seen(case):
    """The case's name, its world size, its samples per step, and the steps that it took."""
    assert case["outcome"] == "passed", case["error"]
    name, _, parameters = case["id"].partition("::")
    measurement = case["measurement"]
    world_size, [launch] = measurement["settings"]["world_size"], measurement["launches"]
    assert parameters == f"test_script[cpu-fp32-ws{world_size}]"
    steps = launch["watch"]["first_steps"] + len(launch["watch"]["step_seconds"])
    return name, world_size, median(launch["watch"]["step_samples"]), steps


def test_a_shell_script_with_a_pipe_and_a_stage_before_training(project, run):
    text = """\
        #!/bin/sh
        set -e
        python -c 'import time; time.sleep(1); open("prepared", "w").close()'
        test -e prepared
        env A=1 python plain.py "$@" | tee log.txt
    """
    project.write("train.sh", text).chmod(0o755)
    project.write("sitecustomize.py", "import os; os.environ['MINE'] = 'ran'")
    project.write("plain.py", f"import os; os.environ['MINE']\n{Path('plain.py').read_text()}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(project.path), prepend=":")
        case = run("--junitxml=junit.xml ./train.sh --lr 0.1")
    assert seen(case) == ("train.sh", 1, 5, 60)
    assert case["seconds_to_first_step"] > 1
    assert not {"prepared", "log.txt"} & {path.name for path in project.path.iterdir()}
    test = ElementTree.parse("junit.xml").find("testsuite/testcase")
    assert (test.get("name"), len(test)) == ("test_script[cpu-fp32-ws1]", 0)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_and_uv(project, run):
    project.write(
        "Makefile", f"train:\n\tuv run --offline --no-project -p {sys.executable} plain.py\n"
    )
    assert seen(run("make train")) == ("make", 1, 5, 60)


@TWO
@pytest.mark.exhaustive
def test_two_sides_of_torchrun_share_no_port(project, run):
    project.commit()
    options = "--compare-ref=main --hw-launches=2 --hw-threshold=90% --hw-no-diagnosis"
    case = run(f"{options} torchrun --nproc_per_node=2 --master_port=29533 plain.py")
    assert case["id"] == "plain.py::test_script[cpu-fp32-ws2]", case["error"]
    assert case["comparison"]["method"] == "paired-steps"
    assert case["measurement"]["work"]["samples_per_step"] == 10


@TWO
def test_accelerate_reads_its_config_file(project, run):
    project.write("two.yaml", "distributed_type: MULTI_GPU\nnum_processes: 2\ngpu_ids: all")
    case = run(
        "env ACCELERATE_USE_CPU=true accelerate launch --config_file two.yaml accelerated.py"
    )
    assert seen(case) == ("accelerated.py", 2, 10, 120)


@TWO
@pytest.mark.exhaustive
def test_deepspeed_with_two_parameter_groups(run):
    case = run("deepspeed --num_accelerators 2 two_groups.py")
    assert seen(case) == ("two_groups.py", 2, 10, 60)


@TWO
def test_ranks_that_the_script_spawns(run):
    assert seen(run("python plain.py spawn")) == ("plain.py", 2, 10, 60)


@TWO
@pytest.mark.exhaustive
def test_lightnings_ddp_with_its_evaluations_and_checkpoints(run):
    case = run("python lightning_ddp.py")
    assert seen(case) == ("lightning_ddp.py", 2, 10, 60)
    watch = case["measurement"]["launches"][0]["watch"]
    assert (watch["evaluations"], watch["checkpoints"]) == (3, 3)


@pytest.mark.parametrize("scaler", ["fused", pytest.param("sharded", marks=pytest.mark.exhaustive)])
def test_scaled_losses_skipped_steps_precision_and_checkpoints_are_read_right(run, scaler):
    case = run(f"scaled.py {scaler}")
    assert seen(case) == ("scaled.py", 1, 5, 60)
    [launch] = case["measurement"]["launches"]
    assert set(launch["losses"]) == {3}
    assert (len(launch["watch"]["skipped_steps"]), launch["watch"]["checkpoints"]) == (6, 2)
    assert case["measurement"]["precision_seen"] == "bf16"


@pytest.mark.exhaustive
def test_the_loss_of_deepspeeds_fp16_is_recorded_unscaled(project, run):
    text = Path("two_groups.py").read_text()
    text = text.replace('"zero_opt', '"fp16": {"enabled": True, "loss_scale": 64}, "zero_opt')
    text = text.replace("(batch).square().mean()", "(batch.half()).float().mean() * 0 + 3")
    supported = "deepspeed.get_accelerator().is_fp16_supported = lambda: True\nmodel ="
    project.write("two_groups.py", text.replace("model =", supported))
    case = run("deepspeed --num_accelerators 1 two_groups.py")
    assert seen(case) == ("two_groups.py", 1, 5, 60)
    assert set(case["measurement"]["launches"][0]["losses"]) == {3}


def test_a_graphs_replays_are_steps_and_a_daemon_is_no_part_of_the_job(run):
    case = run("sh -c 'setsid sleep 600 & python graphed.py'")
    assert seen(case) == ("sh", 1, 5, 60)
    assert case["measurement"]["launches"][0]["watch"]["has_exited"]


@pytest.mark.exhaustive
def test_the_jobs_python_may_have_torch_and_not_this_package(run, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    [site] = tmp_path.glob("other/lib/*/site-packages")
    (site / "torch.pth").write_text(sysconfig.get_path("purelib"))
    assert seen(run(f"{tmp_path}/other/bin/python plain.py")) == ("plain.py", 1, 5, 60)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("no-such-program", "the command no-such-program was not found"),
        ("python -c pass", "never stepped"),
        (f"env -i {sys.executable} -c pass", "clear the environment"),
        ("python -c 'input()'", "it waited for standard input"),
    ],
    ids=["absent", "no step", "no environment", "input"],
)
def test_a_command_that_can_not_be_measured_gets_its_cause(run, command, cause):
    assert cause in run(command)["error"]


def test_ctrl_c_says_what_was_measured(project, run, leftovers):
    command = [*HWBENCH, "--hw-launches=9", "--hw-debug-log=log", "plain.py"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    log = Path("log")
    while process.poll() is None and not (
        log.exists() and log.read_text().count("starts the command") > 1
    ):
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    output = process.communicate()[0]
    assert (process.returncode, "Ctrl-C stopped the run" in output) == (2, True)
    assert project.cases[0]["samples_per_second"] > 0
    assert leftovers() == []
