"""Paired runs against a git ref or another interpreter, with real workers."""

import itertools
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from pytest_hwbench.cli import main
from pytest_hwbench.workspace.protection import protection

STEPS = "--hw-steps=10"


def make_python(folder, *path):
    """A real virtual environment with these folders on its path."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "folders.pth").write_text("\n".join(map(str, path)))
    return folder / "bin/python", packages


def test_the_ref_runs_its_own_benchmark_and_the_tree_is_untouched(project):
    project.write(
        "conftest.py", 'def pytest_addoption(parser): parser.getgroup("my").addoption("--nap")'
    )
    napping = 'sleep={} * float(request.config.getoption("nap"))'
    fixture = """
        @pytest.fixture(autouse=True)
        def _share(request):
            globals()["request"] = request
        """
    project.benchmark(napping.format(1), after=fixture)
    project.commit()
    project.benchmark(napping.format(3), after=fixture + "def test_new(hwbench): hwbench(tiny)")
    project.benchmark(name="test_new_file.py")
    project.git("add", "test_new_file.py")

    def state():
        commands = (["status", "--porcelain"], ["for-each-ref"], ["worktree", "list"], ["diff"])
        return [project.git(*command) for command in commands]

    before = state()
    result = project.run("--compare-ref=main", "--nap", "0.015", STEPS)
    result.assert_outcomes(failed=1, passed=2)
    assert [case["verdict"] for case in project.cases] == ["new", "regressed", "new"]
    assert -0.72 < project.cases[1]["change"]["estimate"] < -0.4
    result.stdout.fnmatch_lines(["*launches taking turns with main (*", "*add --hw-accept*"])
    assert state() == before
    assert project.processes() == []
    assert main(["compare", "results.json"]) == 1
    assert main(["compare", "results.json", "--accept=test_tiny.py::test_tiny"]) == 0


EDITABLE_FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "mine":
            return importlib.util.spec_from_file_location(name, {init!r})
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize(
    "install",
    [
        "path file",
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("import hook", "copy")),
    ],
)
def test_the_ref_imports_its_own_src_package(project, tmp_path, install):
    init = project.write("src/mine/__init__.py", "")
    project.write("src/mine/model.py", "WIDTH = 8")
    project.write("sympy.py", "raise SystemExit('not the library of this name')")
    benchmark = project.benchmark(name="benchmarks/test_tiny.py")
    text = benchmark.read_text()
    benchmark.write_text(
        text.replace("import torch\n", "import torch\n    from mine.model import WIDTH as width\n")
    )
    project.commit()
    project.write("src/mine/model.py", "WIDTH = 16")
    ours = [sysconfig.get_path("purelib"), Path(__file__).parents[2]]
    python, packages = make_python(tmp_path / "venv", *ours)
    if install == "path file":
        (packages / "mine.pth").write_text(str(project.path / "src"))
    elif install == "import hook":
        (packages / "mine_finder.py").write_text(EDITABLE_FINDER.format(init=str(init)))
        (packages / "mine.pth").write_text("import mine_finder")
    else:
        subprocess.run(["cp", "-r", init.parent, packages], check=True)
    flags = ["--compare-ref=HEAD", "--hw-launches=3", STEPS, "--hw-accept=test_tiny"]
    result = project.pytester.run(
        "env", "-u", "PYTHONPATH", python, "-P", "-m", "pytest", *flags, timeout=600
    )
    result.assert_outcomes(passed=1, warnings=1)
    result.stdout.fnmatch_lines(["*work-changed (waived by --hw-accept): parameters 81 -> 161*"])


def test_a_run_of_only_new_cases_compared_nothing(project):
    project.write("elsewhere/test_old.py", "def test_old(hwbench): pass")
    project.commit()
    project.benchmark()
    result = project.run("test_tiny.py", "--compare-ref=main", "--hw-launches=3", STEPS)
    result.assert_outcomes(passed=1)
    assert result.ret == main(["compare", "results.json"]) == pytest.ExitCode.USAGE_ERROR
    assert main(["compare", "results.json", "--accept=test_tiny"]) == 0


@pytest.mark.parametrize(
    "text", ["import no_such", "import pytest; pytest.importorskip('no_such')"]
)
def test_a_broken_ref_is_an_error_and_not_a_new_case(project, text):
    project.write("test_tiny.py", text)
    project.commit()
    project.benchmark()
    project.run("--compare-ref=main").assert_outcomes(failed=1)
    assert "No module named 'no_such'" in project.cases[0]["error"]


@pytest.mark.exhaustive
def test_another_interpreter_needs_neither_pytest_nor_this_plugin(project, tmp_path):
    bare, _ = make_python(tmp_path / "bare")
    python, packages = make_python(tmp_path / "other")
    absent = ("pytest", "_pytest", "pluggy", "pydantic", "scipy", "_editable", "__editable")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(absent) and entry.suffix != ".pth":
            (packages / entry.name).symlink_to(entry)
    project.benchmark(
        each_step='time.sleep(0.06 if "other" in __import__("sys").prefix.split("/") else 0.015)'
    )
    result = project.run(f"--compare-python={python}", "--hw-whole-launches", "--hw-steps=5")
    result.assert_outcomes(passed=1)
    assert project.cases[0]["verdict"] == "improved"
    result.stdout.fnmatch_lines([f"*alternating whole launches with {python}*"])

    project.run(f"--compare-python={bare}").assert_outcomes(failed=1)
    assert "No module named 'torch'" in project.cases[0]["error"]


@pytest.mark.usefixtures("outbox")
@pytest.mark.parametrize(
    "text",
    [
        "CUDA out of memory.",
        pytest.param("Failed to CUDA calloc 10485760 bytes", marks=pytest.mark.exhaustive),
    ],
    ids=["torch's", "NCCL's"],
)
def test_sides_that_do_not_fit_together_alternate_whole_launches(project, text):
    project.benchmark(
        each_step=f"""
            if step == 1:
                import fcntl
                model.device_lock = open(os.environ["OUTBOX"] + "/device", "w")
                try:
                    fcntl.flock(model.device_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError:
                    raise RuntimeError("{text}")
        """
    )
    project.run(f"--compare-python={sys.executable}", "--hw-launches=3", STEPS)
    assert project.cases[0]["comparison"]["method"] == "paired-launches"


@pytest.mark.usefixtures("two_cores")
@pytest.mark.exhaustive
def test_the_resting_side_really_rests_at_world_size_two(project, outbox):
    """Every rank, and a child of each, logs the time without a pause of its own."""
    project.write(
        "ticker.py",
        """
        import os, sys, time
        def tick(launch):
            with open(os.environ["OUTBOX"] + "/ticks.txt", "a", buffering=1) as file:
                while True:
                    file.write(f"{time.monotonic()} {launch}\\n")
                    time.sleep(0.002)
        if __name__ == "__main__":
            tick(sys.argv[1])
        """,
    )
    project.benchmark(
        "sleep=0.05",
        marker="world_size=2",
        each_step="""
            if step == 1:
                import subprocess, sys, threading, ticker
                launch = str(os.getppid())
                threading.Thread(target=ticker.tick, args=[launch]).start()
                subprocess.Popen([sys.executable, "ticker.py", launch], start_new_session=True)
        """,
    )
    project.run(f"--compare-python={sys.executable}", "--hw-launches=3", STEPS)
    lines = (outbox / "ticks.txt").read_text().splitlines()
    ticks = sorted((float(time), launch) for time, launch in map(str.split, lines))
    switches = sum(a[1] != b[1] for a, b in itertools.pairwise(ticks))
    assert len(ticks) > 2000
    # One a turn, and threads that wait on a timer make the turns long.
    assert 5 <= switches <= 80  # Sides that ran together would make thousands.


@pytest.mark.exhaustive
def test_busy_code_can_not_slow_the_probes_and_so_excuse_itself(project):
    """Six busy children share the worker's one core, where the probes run too."""
    project.benchmark(
        "sleep=0.02",
        each_step="""
            if step == 1 and os.path.exists("busy"):
                import subprocess
                for _ in range(6):
                    subprocess.Popen(["sh", "-c", "while :; do :; done"])
        """,
    )
    times = []
    for _ in range(2):
        project.run("--hw-launches=3", STEPS).assert_outcomes(passed=1)
        launches = project.cases[0]["measurement"]["launches"]
        times.append(min(launch["probes"]["compute"] for launch in launches))
        project.write("busy", "")
    assert times[1] < 2.5 * times[0]


SCRIPT = """
import subprocess, torch
from pathlib import Path

width = int(Path("data/train.bin").read_text())
subprocess.run(["git", "rev-parse", "HEAD"], check=True)
assert Path(subprocess.getoutput("git rev-parse --absolute-git-dir")).parent in (
    Path.cwd(), Path("{tree}/.git/worktrees")
)
model = torch.nn.Linear(width, {outputs})
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    model(torch.ones(width)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    __import__("time").sleep(0.01)
"""


@pytest.mark.exhaustive
def test_a_script_with_ignored_data_runs_from_a_hook_in_a_worktree(project, monkeypatch):
    linked = project.path / "linked"
    project.write(".gitignore", "data/\n")
    project.write("train.py", SCRIPT.format(tree=project.path, outputs=1))
    project.write("benchmarks/pytest.ini", "")
    test = f"""
        import pytest
        @pytest.mark.hwbench(batch_size=1)
        def test_it(hwbench):
            hwbench.script({str(linked / "train.py")!r})
        """
    project.write("benchmarks/test_it.py", test)
    project.commit()
    project.git("worktree", "add", "--detach", "linked")
    project.write("linked/data/train.bin", "8")
    project.write("linked/train.py", SCRIPT.format(tree=project.path, outputs=2))
    monkeypatch.chdir(linked)
    monkeypatch.setenv("GIT_DIR", str(project.path / ".git/worktrees/linked"))
    result = project.run("benchmarks", "--compare-ref=HEAD", "--hw-launches=3", STEPS)
    result.stdout.fnmatch_lines(["*work-changed*parameters 9 -> 18*"])


def test_the_ref_never_runs_the_trees_code_even_if_it_hides_the_error(project, outbox):
    note = 'import os; print("{}", file=open(os.environ["OUTBOX"] + "/ran", "a"), flush=True)'
    tool = project.write("tool.py", note.format("ref"))
    project.benchmark(
        each_step=f"""
            if step == 1:
                import subprocess, sys
                subprocess.run([sys.executable, {str(tool)!r}])
        """
    )
    project.commit()
    project.write("tool.py", note.format("tree"))
    project.run("--compare-ref=main", "--hw-launches=3", STEPS)
    [case] = project.cases
    if protection(project.path).method == "overlay":
        ran = (outbox / "ran").read_text().split()
        assert case["error"] is None
        assert ran.count("ref") == ran.count("tree") >= 3
    else:
        assert case["outcome"] == "failed"
        assert f"tried to read the working tree's version of {tool}." in case["error"]


def test_a_library_that_the_project_imports_does_not_reach_the_probes(project, monkeypatch, outbox):
    library = """
        import os, torch
        multiply, mark = torch.mm, os.environ["OUTBOX"] + "/patched"
        torch.mm = lambda *a, **k: (open(mark, "w").close(), multiply(*a, **k))[1]
        """
    folder = project.write("site-packages/patcher.py", library).parent
    monkeypatch.setenv("PYTHONPATH", str(folder))
    benchmark = project.benchmark()
    benchmark.write_text(benchmark.read_text().replace("import torch", "import torch, patcher"))
    project.quick().assert_outcomes(passed=1)
    assert project.cases[0]["measurement"]["launches"][0]["probes"]["compute"] > 0
    assert not (outbox / "patched").exists()
