import signal
import subprocess
import sys
import time

import pytest

from pytest_hwbench.cli import main
from pytest_hwbench.cli.pairs import PytestPairs
from pytest_hwbench.cli.workspace import as_python_m, call_of
from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.verdict import judge
from pytest_hwbench.workspace import git
from pytest_hwbench.workspace.bisection import CommitRange
from pytest_hwbench.workspace.checkout import Checkout

# What setuptools installs for an editable project: a finder that leads to the user's tree.
EDITABLE = """
import sys
from importlib.machinery import PathFinder


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        return PathFinder.find_spec(name, [{source!r}]) if name == "mine" else None


sys.meta_path.append(Finder)
"""


def commit_each(project, name, texts):
    for index, text in enumerate(texts):
        project.write(name, f"{text}  # {index}\n")
        project.commit()
    return project.git("rev-list", "--reverse", "HEAD").split()


def snapshot(folder):
    """Every file, those of .git included, but for pytester's own."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.parent != folder]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def search(tree, scratch, good, bad):
    history, seen = CommitRange(tree, scratch), []

    def mark(commit):
        seen.append(commit)
        with Checkout.of(git.Revision(tree, commit)) as checkout:
            return (checkout.folder / "state").read_text().split()[0]

    return history.bisect(good, bad, mark), seen


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.mark.parametrize(
    ("states", "expected"),
    [("gb", [1]), ("gggggggggbbbbbbb", [9]), ("ggssgbbb", [5]), ("ggssbbsb", [2, 3, 4])],
)
def test_search(project, scratch, states, expected):
    names = {"g": "good", "b": "bad", "s": "skip"}
    commits = commit_each(project, "state", [names[state] for state in states])
    found, seen = search(project.path, scratch, commits[0], commits[-1])
    assert found == [commits[index] for index in expected]
    assert len(seen) == len(set(seen)) <= 4 + states.count("s")


def test_search_enters_a_merged_branch_that_no_ref_reaches(project, scratch):
    [good] = commit_each(project, "state", ["good"])
    project.git("switch", "--detach")
    *_, culprit, side = commit_each(project, "state", ["good ", "bad", "bad"])
    project.git("switch", "--detach", good)
    commit_each(project, "other", ["a", "b"])
    project.git("merge", "--no-edit", side)
    bad = project.git("rev-parse", "HEAD").strip()
    project.git("switch", "main")
    assert search(project.path, scratch, good, bad)[0] == [culprit]


def test_search_from_a_worktree_of_a_shallow_clone_writes_nothing(project, scratch, monkeypatch):
    commits = commit_each(project, "state", ["good", "good", "good", "bad", "bad"])
    project.git("clone", "--depth=4", project.path.as_uri(), "clone é")
    project.git("worktree", "add", "--detach", "../linked", cwd=project.path / "clone é")
    before = snapshot(project.path)
    monkeypatch.setenv("GIT_INDEX_FILE", str(project.path / "clone é/.git/index"))  # as in a hook
    assert search(project.path / "linked", scratch, commits[1], commits[4])[0] == [commits[3]]
    assert snapshot(project.path) == before


def test_each_checkout_has_its_own_commits_submodule(project, scratch):
    library = project.write("library/speed", "fast").parent
    project.git("init", cwd=library)
    commits = []
    for text in ("fast", "slow"):
        project.write("library/speed", text)
        project.git("add", "speed", cwd=library)
        project.git("commit", "--message", text, cwd=library)
        project.write(".gitmodules", '[submodule "library"]\npath = library\nurl = ./library\n')
        project.commit()
        commits.append(project.git("rev-parse", "HEAD").strip())
    for commit, text in zip(commits, ("fast", "slow"), strict=True):
        with Checkout.of(git.Revision(project.path, commit)) as checkout:
            assert (checkout.folder / "library/speed").read_text() == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["main", "main", "-k", "a"], "are the same commit"),
        (["main", "main~", "-k", "a"], "BAD is older than GOOD"),
        (["side", "main", "-k", "a"], "try their merge base"),
        (["nowhere", "main", "-k", "a"], "has no ref 'nowhere'"),
        (["main~", "main", "-k", " "], "-k is empty"),
    ],
)
def test_refusals(project, capsys, arguments, message):
    commit_each(project, "state", ["a", "b"])
    project.git("switch", "--create", "side", "main~")
    commit_each(project, "state", ["c"])
    assert main(["bisect", *arguments]) == 4
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("states", "status", "expected"),
    [
        (
            ["fast", "fast", "wider", "hungry", "slow", "slow"],
            0,
            ["*threshold 3.7%", "    good: unchanged*", "  against its parent: *7.4% slower*"],
        ),
        (["fast", "noisy", "slow"], 1, ["    skip: inconclusive*", "*is one of:"]),
        (["fast", "wider", "slow"], 1, ["    skip: work-changed*", "*is one of:"]),
        (["fast", "creep", "crept", "slow"], 0, ["*may share the blame."]),
        (["fast", "fast"], 4, ["    good: unchanged*"]),
        (
            ["fast", "fast", "hungry", "hungry"],
            0,
            ["* by peak_memory_bytes, threshold 10%", "*parent: *1,000 -> 2,000 MiB, +100.0%"],
        ),
    ],
)
def test_from_verdicts_to_a_commit(
    project, measured, monkeypatch, capsys, states, status, expected
):
    """With made-up step times in place of each paired run."""
    speeds = {
        "fast": measured([0.1] * 9),
        "hungry": measured([0.1] * 9, memory_mib=2000),
        "wider": measured([0.1] * 9, parameters=200),
        "noisy": measured([0.08, 0.1, 0.13] * 3),
        "creep": measured([0.1025] * 9),
        "crept": measured([0.105] * 9),
        "slow": measured([0.108] * 9),
    }

    def compare(self, case_id, commit, reference, thresholds, diagnose):
        old, new = (
            speeds[project.git("show", f"{x}:state").split()[0]] for x in (reference, commit)
        )
        policy = Policy(thresholds=thresholds)
        return judge.conclude(new, judge.compare(old, new, policy, "paired-steps", "ref"), policy)

    monkeypatch.setattr(PytestPairs, "cases", lambda *_: [speeds["fast"].key.id])
    monkeypatch.setattr(PytestPairs, "compare", compare)
    commits = commit_each(project, "state", states)
    assert main(["bisect", commits[0], "HEAD", "-k", "test_a"]) == status
    output = capsys.readouterr().out
    pytest.LineMatcher(output.splitlines()).fnmatch_lines(expected)
    if status == 0:
        culprits = ("slow", "crept") if "slow" in states else ("hungry",)
        first = next(i for i, state in enumerate(states) if state in culprits)
        assert f"{commits[first]} is the first slow commit" in output


def test_bisect_runs_each_commits_own_code(project, scratch, tmp_path, monkeypatch):
    project.benchmark(
        each_step="time.sleep(mine.PAUSE)", after="import mine", name="benchmarks/test_a.py"
    )
    texts = ["PAUSE = 0.004", "import absent", "PAUSE = 0.02"]
    commits = commit_each(project, "lib/mine/__init__.py", texts)
    project.write("lib/mine/__init__.py", "raise SystemExit('this is uncommitted work')")
    (tmp_path / "sitecustomize.py").write_text(EDITABLE.format(source=str(project.path / "lib")))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    before = snapshot(project.path)
    result = project.pytester.run(
        *(sys.executable, "-m", "pytest_hwbench.cli", "bisect", commits[0], "HEAD"),
        *("-k", "benchmarks/test_a.py::test_tiny[cpu-fp32-ws1]", "--threshold=40%"),
        *("--", "--hw-steps=5"),
    )
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        [
            "    bad: regressed, *% slower *",
            "    skip: it does not run: *: ModuleNotFoundError: No module named 'absent'*",
            "*the first slow commit is one of:",
            *(f"  {commit[:7]}* commit" for commit in commits[1:]),
        ]
    )
    assert snapshot(project.path) == before
    assert not list(scratch.glob("hwbench-*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_bisect_leaves_nothing(project, leftovers, tmp_path, number):
    started = tmp_path / "started"
    test = f"""
        import os, pathlib, time

        def test_waits(hwbench):
            pathlib.Path({str(started)!r}).write_text(str(os.getpid()))
            time.sleep(120)
    """
    project.write("test_a.py", test)
    commit_each(project, "state", ["a", "b"])
    before = snapshot(project.path)
    command = [sys.executable, "-m", "pytest_hwbench.cli", "bisect", "HEAD~", "HEAD", "-k", "waits"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (started.exists() and started.read_text()):
            time.sleep(0.05)
        process.send_signal(number)
    assert process.returncode == (-number if number == signal.SIGKILL else 2)
    assert leftovers() == []
    assert snapshot(project.path) == before


def test_a_case_is_told_from_its_namesake_in_another_folder(project):
    for folder in "ab":
        project.benchmark(name=f"{folder}/test_tiny.py")
    case_id = "b/test_tiny.py::test_tiny[cpu-fp32-ws1]"
    with call_of(case_id, as_python_m(), ["--import-mode=importlib"]) as (request, _):
        assert request.side.job.factory.file == str(project.path / "b/test_tiny.py")
