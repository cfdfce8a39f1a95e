"""Comparing and bisecting a package's releases, which come from a folder of wheels."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.workspace.bisection import ReleaseRange
from pytest_hwbench.workspace.releases import Environment, releases_of

LIBRARY = """\
import time


class Table:
    def row(self):
        self.is_read = True
        return self.check()

    def check(self):
        {check}
"""
RELEASES = {"1.0": "pass", "1.1": "pass", "1.2": "(", "1.3": "pass", "1.10": "time.sleep(0.04)"}
RELEASES["2.0"] = RELEASES["1.10"]
SCRIPT = """
    import time, torch
    from rows import Table

    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(60):
        Table().row()
        time.sleep(0.01)
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
"""


def write_wheel(folder, name, version, needs, files):
    info = f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            f"{info}/METADATA", "\n".join(fields + [f"Requires-Dist: {x}" for x in needs])
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in files))
        for path, text in files.items():
            wheel.writestr(path, text)


@pytest.fixture
def index(tmp_path, monkeypatch):
    """The package is imported by another name than pip's, and has no `__version__`."""
    wheels = tmp_path / "wheels"
    wheels.mkdir()
    for version, check in RELEASES.items():
        files = {"rows/__init__.py": LIBRARY.format(check=check)}
        write_wheel(wheels, "row_reader", version, ["torch>=1.7", "absent; extra == 'all'"], files)
    write_wheel(wheels, "pinning", "1", ["sympy==0.1"], {})
    write_wheel(wheels, "sympy", "0.1", ["row-reader<1.2"], {})
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheels))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return wheels


def hwbench(python, *words):
    command = [python, "-m", "pytest_hwbench.cli", *words]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"COLUMNS": "200"}
    )
    return done.returncode, pytest.LineMatcher((done.stdout + done.stderr).splitlines())


def test_an_upgrade_is_traced_to_its_line_inside_the_library(project, index):
    project.write("train.py", SCRIPT)
    ours = Environment.holding(["row-reader==2.0"])
    before = sorted(ours.folder.rglob("*.py"))
    flags = "--compare-package=row-reader==1.0", "--hw-json=results.json"
    status, output = hwbench(ours.python, "run", *flags, "train.py")
    assert status == 1
    output.fnmatch_lines(
        [
            "  where:   rows 1.0 -> 2.0, rows/__init__.py:10 in Table.check: *",
            "*called from rows/__init__.py:7 in Table.row, from train.py:8",
            "*| +        time.sleep(0.04)",
            "  to find the release: hwbench bisect --package row-reader 1.0 2.0 *",
        ]
    )
    [case] = project.cases
    assert [cause["package"] for cause in case["causes"]] == ["rows", None]
    assert case["causes"][0]["seconds"] > 1
    assert [(x["name"], x["before"], x["after"]) for x in case["changed"]] == [
        ("rows", "1.0", "2.0")
    ]
    assert sorted(ours.folder.rglob("*.py")) == before


def test_an_environment_is_kept_and_has_the_users_packages_and_programs(index):
    made = Environment.holding(["row-reader==1.0"])
    for wheel in index.iterdir():
        wheel.unlink()
    assert Environment.holding(["row-reader==1.0"]) == made
    assert subprocess.run([made.python, "-c", "import rows, pytest_hwbench"]).returncode == 0
    assert made.python in Path(made.python).with_name("pytest").read_text()
    assert subprocess.run([sys.executable, "-c", "import rows"], capture_output=True).returncode


def test_a_release_brings_what_it_needs_and_torch_stays_though_it_disagrees(index):
    added = Environment.holding(["pinning==1"]).folder.rglob("*.dist-info")
    assert sorted(path.stem for path in added) == ["pinning-1", "row_reader-1.1", "sympy-0.1"]


@pytest.mark.parametrize(
    ("requirement", "cause"),
    [
        ("row-reader==9", "row-reader==9 can't be installed: ERROR: No matching distribution"),
        ("--index-url=x", "is not a requirement such as NAME==VERSION"),
        (f"pytest=={pytest.__version__}", "this environment already has pytest=="),
    ],
    ids=["absent", "option", "present"],
)
def test_a_release_that_gives_no_comparison_is_refused(index, requirement, cause):
    with pytest.raises(HwbenchError, match=cause):
        Environment.other_than_ours([requirement])


@pytest.mark.exhaustive
def test_a_package_that_the_job_never_imports_compares_nothing(project, index):
    project.write(
        "train.py", SCRIPT.replace("from rows import Table", "").replace("Table().row()", "")
    )
    status, output = hwbench(sys.executable, "run", "--compare-package=row-reader==1.0", "train.py")
    assert status == 1
    output.fnmatch_lines(["*the job imports nothing that row-reader==1.0 changed*"])


@pytest.mark.parametrize(
    ("marks", "suspects"),
    [("gggbbb", "3"), ("gbbbbb", "1"), ("gsgsgb", "5"), ("ggssbb", "234"), ("gssssb", "12345")],
)
def test_the_search_of_releases_goes_round_those_that_are_skipped(marks, suspects):
    words = {"g": "good", "b": "bad", "s": "skip"}
    releases = ReleaseRange("a", list("012345"))
    assert releases.bisect("0", "5", lambda each: words[marks[int(each)]]) == list(suspects)
    assert marks[int(releases.parent(suspects[-1]))] == "g"


def test_releases_come_from_the_users_index_in_order(index):
    releases = ReleaseRange("row-reader", releases_of("row-reader"))
    assert releases.between(releases.find("1"), releases.find("1.10")) == 4
    with pytest.raises(HwbenchError, match=r"has no release 3 .* the newest are 2\.0, 1\.10"):
        releases.find("3")


@pytest.mark.exhaustive
def test_a_bisect_skips_a_broken_release_and_ends_inside_the_first_slow_one(project, index):
    project.write("train.py", SCRIPT)
    words = "bisect --package row-reader 1.0 2.0 --threshold 30% -- hwbench run train.py"
    status, output = hwbench(sys.executable, *words.split())
    assert status == 0
    output.fnmatch_lines(
        ["1.10 is the first slow release", "  where: rows 1.3 -> 1.10, * in Table.check: *"]
    )
