"""Two nodes of two ranks: in network namespaces where they can be made, or else on loopback."""

import os
import shutil
import subprocess

import pytest

from pytest_hwbench.hardware.leases import lease
from pytest_hwbench.hardware.machine import Machine
from pytest_hwbench.processes.nodes import launcher_command


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    """The hosts, and the options that reach them."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    enter = f"env HWBENCH_LOCK_DIR={tmp_path}/locks-{{host}}"
    # A namespace is named by its address, which exists nowhere else.
    hosts = [f"10.{os.getpid() >> 8 & 255}.{os.getpid() & 255}.{n}" for n in (1, 2)]

    def ip(command, check=True):
        return subprocess.run(["ip", *command.split()], check=check, capture_output=True).returncode

    if not shutil.which("ip") or ip(f"netns add {hosts[0]}", check=False):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield (
            ["127.0.0.1", "127.0.0.2"],
            ["--hw-hosts=127.0.0.1,127.0.0.2", f"--hw-launcher={enter}"],
        )
        return
    try:
        ip(f"netns add {hosts[1]}")
        ip(f"link add link0 netns {hosts[0]} type veth peer name link0 netns {hosts[1]}")
        for host in hosts:
            ip(f"-n {host} address add {host}/24 dev link0")
            ip(f"-n {host} link set link0 up")
            ip(f"-n {host} link set lo up")
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "link0")
        yield (
            hosts,
            [f"--hw-hosts={','.join(hosts)}", f"--hw-launcher=ip netns exec {{host}} {enter}"],
        )
    finally:
        for host in hosts:
            ip(f"netns delete {host}", check=False)


def test_two_nodes_train_and_the_loss_of_one_is_named(project, nodes, outbox):
    hosts, options = nodes
    project.benchmark(
        marker='world_size=4, nodes=2, batch_size=4, variant="doomed"',
        each_step="""
            if case.rank == 3:
                time.sleep(0.03)
            if case.variant == "doomed" and case.rank == 3 and step == 3:
                from pytest_hwbench.worker.processes import Tree, send
                agent = os.getpid()
                for _ in ("keeper", "server", "agent"):
                    agent = int(open(f"/proc/{agent}/stat").read().rpartition(")")[2].split()[1])
                open(os.environ["OUTBOX"] + "/killed", "w").write(str(time.time()))
                send([agent, *Tree(agent).descendants() - {os.getpid()}, os.getpid()], 9)
        """,
        after="""
            @pytest.fixture(autouse=True)
            def _note_the_end(request):
                yield
                open(request.node.originalname, "w").write(str(time.time()))

            @pytest.mark.hwbench(world_size=4, nodes=2, batch_size=4)
            def test_next(hwbench):
                hwbench(tiny)

            @pytest.mark.hwbench(world_size=3, nodes=3)
            def test_too_many(hwbench):
                hwbench(tiny)
        """,
    )
    result = project.quick(*options, "--hw-oversubscribe", diagnose=True)
    result.assert_outcomes(failed=1, passed=1, deselected=1)
    lost, trained = project.cases
    assert lost["error"].startswith(f"node {hosts[1]}: it was lost")
    killed = float((outbox / "killed").read_text())
    failed = float((project.path / "test_tiny").read_text())
    assert failed - killed < 30
    [launch] = trained["measurement"]["launches"]
    assert launch["samples"] == 5 * 4 * 4
    assert launch["losses"][-1] < launch["losses"][0]
    assert (trained["slowest_rank"], trained["slowest_host"]) == (3, hosts[1])
    result.stdout.fnmatch_lines([f"*slowest: rank 3 on {hosts[1]}"])
    assert project.processes() == []


def test_an_unreachable_node_is_an_error_that_quotes_the_launcher(project):
    project.benchmark(marker="world_size=2, nodes=2")
    launcher = "sh -c 'echo no route to $0 >&2' {host}"
    result = project.run("--hw-hosts=a,b", f"--hw-launcher={launcher}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.re_match_lines([r"hwbench: ERROR: node [ab]: it was lost", "no route to [ab]"])


def test_a_command_is_quoted_only_for_a_shell():
    command = ["/my env/python", "-m", "agent"]
    assert launcher_command("srun -w {host}", "a", command) == ["srun", "-w", "a", *command]
    assert launcher_command("ssh {host} {command}", "a", command) == [
        "ssh",
        "a",
        "'/my env/python' -m agent",
    ]


@pytest.mark.usefixtures("two_cores")
@pytest.mark.exhaustive
def test_one_node_listens_only_on_loopback(project):
    check = """
        mine = {os.readlink(x.path) for pid in (os.getpid(), os.getppid())
                for x in list(os.scandir(f"/proc/{pid}/fd")) if os.path.exists(x.path)}
        rows = [x.split() for name in ("tcp", "tcp6") if os.path.exists(f"/proc/net/{name}")
                for x in open(f"/proc/net/{name}")]
        listening = [x[1] for x in rows if x[3] == "0A" and f"socket:[{x[9]}]" in mine]
        assert listening and all(x.startswith("0100007F:") for x in listening), listening
    """
    project.benchmark(
        marker="world_size=2",
        each_step=check,
        after="""
            @pytest.mark.hwbench(world_size=2)
            def test_script(hwbench):
                hwbench.script("train.py")
        """,
    )
    project.write(
        "train.py",
        """
        import os, torch
        torch.distributed.init_process_group("gloo")
        """
        + check
        + """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        while True:
            model(torch.ones(2)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
    )
    project.quick().assert_outcomes(passed=2)


def test_the_total_budget_ends_a_wait_for_a_nodes_devices(project):
    project.benchmark(marker="world_size=2, nodes=2")
    pool = Machine().pool("cpu", 1)
    with lease(pool, len(pool.ids), lambda: None):
        project.quick("--hw-hosts=a,b", "--hw-launcher=env NODE={host}", "--hw-total-budget=6")
    assert project.cases[0]["outcome"] == "not-run"
