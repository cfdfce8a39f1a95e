"""A real sshd and a real Slurm, each started by the test on loopback, with two nodes."""

import getpass
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack

import pytest

from pytest_hwbench.worker.processes import Tree
from pytest_hwbench.worker.protocol import free_port

HOSTS = ["127.0.0.1", "127.0.0.2"]


def programs(*names):
    path = f"{os.environ['PATH']}:/usr/sbin"
    if missing := [name for name in names if not shutil.which(name, path=path)]:
        pytest.skip(f"needs {', '.join(missing)}")
    return [shutil.which(name, path=path) for name in names]


def wait_for(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"{what} did not happen in {seconds} s"
        time.sleep(0.1)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOSTS[0], port)) == 0


class Daemons(ExitStack):
    """The servers of one way to reach nodes."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.processes, self.launcher, self.prefix = folder, [], "", []

    def start(self, *command):
        log = self.enter_context((self.folder / f"{len(self.processes)}.log").open("w"))
        process = subprocess.Popen(
            command, cwd="/", stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        self.processes.append(process)
        self.callback(process.wait)
        self.callback(process.kill)
        self.callback(Tree(process.pid).end_descendants)

    @property
    def options(self):
        return [f"--hw-hosts={','.join(HOSTS)}", f"--hw-launcher={self.launcher}"]


@pytest.fixture
def ssh(tmp_path, monkeypatch):
    sshd, keygen, _ = programs("sshd", "ssh-keygen", "ssh")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # noqa: PTH103
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    port = free_port()
    for name in ("host", "user"):
        subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name], check=True)
    settings = [
        *(f"ListenAddress={host}:{port}" for host in HOSTS),
        *(f"HostKey={tmp_path}/host", f"AuthorizedKeysFile={tmp_path}/user.pub", "PidFile=none"),
        *("StrictModes=no", "PasswordAuthentication=no", "UsePAM=no"),
    ]
    known = tmp_path / "known_hosts"
    known.write_text(f"* {(tmp_path / 'host.pub').read_text()}")
    with Daemons(tmp_path) as daemons:
        daemons.start(sshd, "-D", "-e", "-f", "/dev/null", *(f"-o{each}" for each in settings))
        wait_for(lambda: listens(port), "sshd's start")
        daemons.launcher = (
            f"ssh -F none -p {port} -i {tmp_path}/user -o BatchMode=yes -o IdentitiesOnly=yes "
            f"-o UserKnownHostsFile={known} {{host}} "
            f"HWBENCH_LOCK_DIR={tmp_path}/{{host}} {{command}}"
        )
        yield daemons


@pytest.fixture
def slurm(tmp_path, monkeypatch, request):
    controller, node, munge, mungekey, *_ = programs(
        "slurmctld", "slurmd", "munged", "mungekey", "srun", "salloc", "scancel"
    )
    if os.geteuid():
        pytest.skip("slurmd needs root")
    port, user, secret = free_port(), getpass.getuser(), tmp_path / "munge.socket"
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{socket.gethostname().partition('.')[0]}({HOSTS[0]})",
        "SlurmctldPort": port,
        "SlurmUser": user,
        "AuthInfo": f"socket={secret}",
        "StateSaveLocation": tmp_path,
        "SlurmdSpoolDir": tmp_path / "spool-%n",
        "SlurmctldPidFile": tmp_path / "controller.pid",
        "SlurmdPidFile": tmp_path / "%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "MpiDefault": "none",
        "SlurmdParameters": "config_overrides",
        "KillWait": 10,
        **{name: x.format(tmp_path) for name, x in getattr(request, "param", {}).items()},
    }
    lines = [f"{name}={value}" for name, value in settings.items()]
    lines += [
        f"NodeName={host} NodeAddr={HOSTS[0]} NodeHostname=localhost Port={free_port()} CPUs=2"
        for host in HOSTS
    ]
    lines += ["PartitionName=all Nodes=ALL Default=YES"]
    (tmp_path / "slurm.conf").write_text("\n".join(lines) + "\n")
    (tmp_path / "prolog.sh").write_text("#!/bin/sh\n")
    (tmp_path / "prolog.sh").chmod(0o755)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    subprocess.run([mungekey, "--create", f"--keyfile={tmp_path}/munge.key"], check=True)

    def idle():
        states = subprocess.run(["sinfo", "-hN", "-o%t"], capture_output=True, text=True).stdout
        return states.split() == ["idle", "idle"]

    with Daemons(tmp_path) as daemons:
        files = [f"--{name}-file={tmp_path}/munge.{name}" for name in ("key", "pid", "seed")]
        daemons.start(munge, "--foreground", "--force", f"--socket={secret}", *files)
        wait_for(secret.exists, "munged's start")
        daemons.start(controller, "-D", "-c", "-i")
        wait_for(lambda: listens(port), "slurmctld's start")
        for host in HOSTS:
            daemons.start(node, "-D", "-N", host)
        wait_for(idle, "the nodes' start", 30)
        daemons.prefix = ["salloc", "--quiet", "--nodes=2", "--job-name=gate"]
        daemons.launcher = f"srun -N1 -n1 -w {{host}} env HWBENCH_LOCK_DIR={tmp_path}/{{host}}"
        yield daemons


@pytest.fixture
def until():
    return wait_for
