"""Two nodes through the real programs. `tox -e cluster` runs these."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_hwbench.worker.processes import Tree

MARKER = "world_size=2, nodes=2, batch_size=4"
ENDLESS = """
    if step == 3:
        open(f"{os.environ['OUTBOX']}/rank{case.rank}", "w").write(str(os.getpid()))
        time.sleep(600)
"""
BOTH = pytest.mark.parametrize("way", ["ssh", "slurm"])


def start(project, nodes, module, *words):
    command = [*nodes.prefix, sys.executable, "-m", module, *words, *nodes.options]
    return subprocess.Popen(
        command,
        cwd=project.path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def train(project, nodes):
    flags = "--hw-launches=1", "--hw-steps=5", "--hw-no-diagnosis", "--hw-json=results.json"
    return start(project, nodes, "pytest", *flags)


def ancestors(pid):
    while pid > 1:
        yield pid
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def stuck_in_a_step(project, nodes, until, outbox):
    """A run whose ranks are both in a step, and every process that works for it on the nodes."""
    project.benchmark(marker=MARKER, each_step=ENDLESS)
    run, marks = train(project, nodes), [outbox / f"rank{n}" for n in range(2)]
    until(lambda: all(x.exists() and x.read_text() for x in marks), "the third step")
    agents = [list(ancestors(int(mark.read_text())))[3] for mark in marks]
    return run, agents, {pid for agent in agents for pid in [agent, *Tree(agent).descendants()]}


@BOTH
@pytest.mark.exhaustive
def test_two_nodes_train(project, request, way):
    project.benchmark(marker=MARKER)
    run = train(project, request.getfixturevalue(way))
    output = run.communicate(timeout=300)[0]
    assert run.returncode == 0, output
    measurement = project.cases[0]["measurement"]
    assert measurement["environment"]["host"] == "127.0.0.1,127.0.0.2"
    assert measurement["launches"][0]["samples"] == 5 * 4 * 2
    assert project.processes() == []


@BOTH
@pytest.mark.exhaustive
def test_two_nodes_are_examined(project, request, way):
    flags = "--seconds=1", "--device=cpu", "--past=past", "--hw-json=health.json", "--threshold=90%"
    run = start(project, request.getfixturevalue(way), "pytest_hwbench.cli", "health", *flags)
    output = run.communicate(timeout=400)[0]
    assert run.returncode in (0, 1), output
    report = json.loads((project.path / "health.json").read_text())
    assert {each["host"] for each in report["devices"]} == {"127.0.0.1", "127.0.0.2"}
    assert {each["verdict"] for each in report["hosts"]} <= {"healthy", "slow"}, output
    [link] = report["links"]
    assert (link["verdict"], list(link["checks"])) == ("healthy", ["all_reduce"])


def test_a_lost_connection_fails_the_case_and_leaves_nothing(project, ssh, until, outbox):
    run, agents, processes = stuck_in_a_step(project, ssh, until, outbox)
    # The server's process for the second node's connection.
    names = {pid: Path(f"/proc/{pid}/comm").read_text() for pid in ancestors(agents[1])}
    os.kill(next(pid for pid in names if names[pid].startswith("sshd")), signal.SIGKILL)
    output = run.communicate(timeout=120)[0]
    assert run.returncode == 1, output
    assert project.cases[0]["error"].startswith("node 127.0.0.2: it was lost")
    until(lambda: not any(map(is_running, processes)), "the end of the nodes' processes", 60)


def test_scancel_leaves_nothing(project, slurm, until, outbox):
    run, _, processes = stuck_in_a_step(project, slurm, until, outbox)
    subprocess.run(["scancel", "--name=gate"], check=True)
    output = run.communicate(timeout=120)[0]
    assert run.returncode != 0, output
    until(lambda: not any(map(is_running, processes)), "the end of the nodes' processes", 60)
    until(lambda: not project.processes(), "the end of pytest", 60)


@pytest.mark.parametrize("slurm", [{"Prolog": "{}/prolog.sh"}], indirect=True)
def test_the_manuals_prolog_drains_only_a_broken_node(project, slurm, tmp_path, until):
    manual = (Path(__file__).parents[2] / "docs/health.md").read_text()
    prolog = manual.partition("```sh\n")[2].partition("```")[0]
    prolog = prolog.replace("/opt/hwbench/bin", str(Path(sys.executable).parent))
    prolog = prolog.replace("/var/log", str(tmp_path))

    def runs_on(cards):
        (tmp_path / "prolog.sh").write_text(
            prolog.replace("--quick", f"--quick --simulate {cards}")
        )
        command = ["srun", "--nodelist=127.0.0.1", "true"]
        return subprocess.run(command, capture_output=True, timeout=60).returncode == 0

    def states():
        return subprocess.check_output(["sinfo", "-hN", "-o%t"], text=True).split()

    assert runs_on("2xa100")
    runs_on("a100,a100:ecc_errors=2")
    until(lambda: states() == ["drain", "idle"], "the draining of the node", 30)
    assert "2 uncorrected ECC errors" in (tmp_path / "hwbench-health.log").read_text()


UNDER_SRUN = """
    import os, pathlib
    import torch

    pathlib.Path("checkpoint").write_text("overwritten")
    address = "tcp://127.0.0.1:29519"
    rank = int(os.environ["SLURM_PROCID"])
    torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for batch in torch.utils.data.DataLoader(torch.ones(300, 4), batch_size=5):
        model(batch).square().mean().backward()
        optimizer.step()
"""


def gate(nodes, *words):
    command = [sys.executable, "-m", "pytest_hwbench.cli", "run", "--hw-json=results.json", *words]
    return subprocess.run([*nodes.prefix, *command], capture_output=True, text=True, timeout=400)


@pytest.mark.usefixtures("two_cores")
def test_sruns_tasks_are_ranks_with_private_files_and_the_sides_alternate(project, slurm):
    project.write("train.py", UNDER_SRUN)
    checkpoint = project.write("checkpoint", "real")
    project.commit()
    options = "--compare-ref=main", "--hw-launches=2", "--hw-threshold=90%", "--hw-no-diagnosis"
    done = gate(slurm, *options, "srun", "-N1", "-n2", sys.executable, "train.py")
    [case] = project.cases
    assert case["id"] == "train.py::test_script[cpu-fp32-ws2]", done.stdout
    assert case["comparison"]["method"] == "paired-launches"
    assert case["measurement"]["work"]["samples_per_step"] == 10

    done = gate(slurm, "srun", "-N1", "-n1", "sh", "-c", "rm checkpoint")
    assert "hwbench stopped `srun sh`" in done.stdout
    assert checkpoint.read_text() == "real"
    assert project.processes() == []


@pytest.mark.exhaustive
def test_torchrun_is_started_once_on_each_host(project, ssh):
    project.write("train.py", (Path(__file__).parents[1] / "commands/scripts/plain.py").read_text())
    done = gate(ssh, *ssh.options, "torchrun", "--nnodes=2", "--nproc-per-node=1", "train.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert project.cases[0]["measurement"]["work"]["samples_per_step"] == 10
