"""Each command that a failure prints is run, for every way of comparing."""

import html
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from test_packages import index  # noqa: F401 (a fixture)

from pytest_hwbench.workspace.releases import Environment

SCRIPT = """
    import sys, time, torch
    from rows import Table

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(60):
        Table().row()
        time.sleep({} + 0.04 * ("--slow" in sys.argv))
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
"""
TEST = "def test_script(hwbench):\n    hwbench.script('train.py')"
# By the way of comparing: the command that fails, and the kinds of command that it must offer.
WAYS = {
    "ref": ("hwbench run --compare-ref HEAD~2 train.py", {"bisect", "waive"}),
    "ref-in-pytest": ("pytest test_it.py --compare-ref HEAD~2", {"bisect", "waive"}),
    "uncommitted": ("hwbench run --compare-ref main train.py", {"diff", "waive"}),
    "baseline": ("hwbench run --compare-baseline train.py", {"bisect", "record"}),
    "package": ("hwbench run --compare-package row-reader==1.3 train.py", {"bisect", "waive"}),
    "python": ("hwbench run --compare-python {} train.py", {"bisect", "waive"}),
    "command": ("hwbench run --compare-command train.py train.py --slow", {"waive"}),
}
SIGNS = {
    "bisect": "hwbench bisect",
    "diff": "git diff",
    "waive": "--hw-accept",
    "record": "--save-baseline|hwbench accept",
    "reproduce": "",
}


def shell(line):
    done = subprocess.run(line, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return done.returncode, done.stdout.decode()


def printed(text, failing):
    """The commands after a label, in the terminal's text or the Markdown."""
    for line in re.findall(r"^  (?:to|if) [\w ]+: +(.+)", text, re.MULTILINE):
        yield with_flags(failing, line.removeprefix("add ")) if line.startswith("add ") else line


def with_flags(command, flags):
    words = shlex.split(command)
    return shlex.join([*words[:2], *shlex.split(flags), *words[2:]])


@pytest.mark.exhaustive
@pytest.mark.usefixtures("index")
@pytest.mark.parametrize("way", WAYS)
def test_every_printed_command_does_what_it_says(project, monkeypatch, tmp_path, way):
    is_upgrade = way in ("package", "python")
    ours = Environment.holding([f"row-reader=={'1.10' if is_upgrade else '1.3'}"])
    monkeypatch.setenv("PATH", str(Path(ours.python).parent), prepend=os.pathsep)
    project.write("test_it.py", TEST)
    project.write(".gitignore", "RESULTS.json\nbaselines\n")
    project.write("train.py", SCRIPT.format(0.01))
    project.commit()
    if way == "baseline":
        assert shell("hwbench run --save-baseline train.py")[0] == 0
    culprit = "1.10"
    if not is_upgrade and way != "command":
        project.write("train.py", SCRIPT.format(0.05))
    if way in ("ref", "ref-in-pytest", "baseline"):
        project.commit()
        culprit = project.git("rev-parse", "--short", "HEAD").strip()
        project.git("commit", "--allow-empty", "--message=later")

    failing, wanted = WAYS[way]
    failing = failing.format(Environment.holding(["row-reader==1.3"]).python)
    outputs = f"--hw-json=RESULTS.json --hw-markdown={tmp_path}/a.md --hw-html={tmp_path}/a.html"
    status, terminal = shell(with_flags(failing, outputs))
    assert status == 1, terminal
    on_page = re.findall(r"<dd><code>(.*?)</code>", (tmp_path / "a.html").read_text())
    commands = [*printed(terminal + (tmp_path / "a.md").read_text(), failing), *on_page]

    # A command that records a baseline changes what the others find, so those go last.
    kinds = {
        command: next(kind for kind, sign in SIGNS.items() if re.search(sign, command))
        for command in map(html.unescape, commands)
    }
    assert set(kinds.values()) == wanted | {"reproduce"}, kinds
    for command in sorted(kinds, key=lambda each: kinds[each] == "record"):
        if kinds[command] == "record":
            next(project.path.glob("baselines/*/*.json")).unlink()
        status, output = shell(command)
        assert status == (kinds[command] == "reproduce"), f"{command}\n{output}"
        expected = {"bisect": culprit, "diff": "+    time.sleep(0.05", "waive": "waived"}
        assert expected.get(kinds[command], "") in output, f"{command}\n{output}"
        if kinds[command] == "record":
            [baseline] = project.path.glob("baselines/*/*.json")
            assert (
                min(json.loads(baseline.read_text())["measurement"]["launches"][0]["step_seconds"])
                > 0.05
            )
