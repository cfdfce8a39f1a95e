"""The three kinds of machine that private files must work on."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_hwbench.worker.private import landlock

FORBID = (
    "echo 0 > /proc/sys/user/max_user_namespaces; "
    'exec setpriv --bounding-set=-all --inh-caps=-all "$@"'
)
PREFIXES = {
    "root": [] if os.geteuid() == 0 else ["unshare", "-Ur"],
    "user": ["unshare", "-U", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else [],
    "no namespaces": ["unshare", "-Ur", "sh", "-c", FORBID, "sh"],
}


class Machine:
    """Runs commands as one kind of machine would, in a project with a home of its own."""

    def __init__(self, kind, prefix, project, home):
        self.kind, self.prefix, self.project, self.home = kind, prefix, project, home
        self.has_overlays = kind != "no namespaces"

    def run(self, *command, **variables):
        environ = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "HF_HOME"))}
        environ |= {"HOME": str(self.home), "PWD": str(self.project.path), **variables}
        return subprocess.run(
            [*self.prefix, *map(str, command)],
            cwd=self.project.path,
            env=environ,
            capture_output=True,
            text=True,
        )

    def launch(self, commands, *options, **variables):
        """Run shell commands with a launch's files, each in a launch of its own."""
        commands = [commands] if isinstance(commands, str) else commands
        driver = Path(__file__).with_name("launch_shell.py")
        done = self.run(sys.executable, driver, *options, "--", *commands, **variables)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    def python(self, code):
        return shlex.join([sys.executable, "-c", code])


@pytest.fixture(params=PREFIXES)
def machine(request, project, tmp_path):
    kind = request.param
    allows_namespaces = subprocess.run(["unshare", "-Urm", "true"]).returncode == 0
    if kind != "no namespaces" and not allows_namespaces:
        pytest.skip("needs user namespaces")
    if kind == "no namespaces" and not landlock.version():
        pytest.skip("needs Landlock")
    (tmp_path / "home").mkdir()
    return Machine(kind, PREFIXES[kind] if allows_namespaces else [], project, tmp_path / "home")


@pytest.fixture
def snapshot():
    def take(*folders):
        """Every name, mode and content, but for the caches that stay real."""
        found = {}
        for path in (path for folder in folders for path in folder.rglob("*")):
            if ".cache" in path.parts and ("pytest-hwbench" in path.parts or path.is_dir()):
                continue
            status = path.lstat()
            content = path.read_bytes() if path.is_file() and not path.is_symlink() else None
            found[path] = (status.st_mode, content and (content, status.st_mtime_ns))
        return found

    return take
