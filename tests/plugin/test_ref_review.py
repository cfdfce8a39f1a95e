"""What `--compare-ref` says of all that it did not compare, and the ids that match its cases."""

import json
import sys
from importlib import metadata

import pytest

from pytest_hwbench.records.baselines import BaselineStore

QUICK = ("--hw-launches=3", "--hw-steps=3", "--hw-no-diagnosis")
TORCH = metadata.version("torch")
# Its cases are too large to run, so no worker is started.
HUGE = """
import pytest
from pytest_hwbench import Shape

pytestmark = pytest.mark.hwbench(shape=Shape(layers=960, hidden=12288, heads=96))
def tiny(case): pass
"""
PATHS = """
from pathlib import Path
TOP = Path(__file__).parents[1]

@pytest.mark.parametrize("path", [str(TOP / "a.yaml"), str(TOP / ("b" * 100)), "/data/c"])
def test_text(hwbench, path): hwbench(tiny)

@pytest.mark.parametrize("path", [TOP, TOP / "a.yaml"], ids=str)
def test_named(hwbench, path): hwbench(tiny)
"""


def results(project):
    return json.loads((project.path / "results.json").read_text())


def lost(project):
    edits = results(project)["edits"]
    return {edit["subject"].partition("::")[2]: edit["detail"] for edit in edits}


def test_paths_in_ids_start_from_the_repository_on_both_sides(project):
    project.write("été/sub/test_it.py", HUGE + PATHS)
    project.write("été/sub/pytest.ini", "[pytest]")
    top = project.path / "été"
    for command in (["init"], ["add", "."], ["commit", "--message=first"]):
        project.git(*command, cwd=top)
    project.run("été/sub", "--compare-ref=HEAD").assert_outcomes(skipped=5)
    paths = [case["id"].partition("ws1-")[2].removesuffix("]") for case in project.cases]
    assert paths == ["a.yaml", "b" * 100, "/data/c", ".", "a.yaml"]
    assert lost(project) == {}
    assert "compared nothing" in results(project)["errors"][0]


def test_a_baseline_whose_id_has_the_whole_path_is_still_found(project, measured):
    project.write("sub/test_it.py", HUGE + PATHS)
    old = f"sub/test_it.py::test_named[cpu-fp32-ws1-{project.path}/a.yaml]"
    BaselineStore(project.path / "baselines").save(measured([0.1] * 3, id=old))
    project.run("--compare-baseline", "-k", "named and yaml")
    assert [case["id"] for case in project.cases] == [old]


CASES = """
@pytest.mark.parametrize("name", [{names}, pytest.param("never", marks=pytest.mark.skip)])
def test_it(hwbench, name): hwbench(tiny)

@pytest.mark.{mark}
def test_{other}(hwbench): hwbench(tiny)
"""


def test_a_lost_case_fails_the_run_until_it_is_waived(project):
    before = CASES.format(names='"kept", "gone", "off"', mark="cpu", other="old")
    project.write(
        "test_it.py",
        HUGE + before + "@pytest.mark.hwbench(device='trn1')\ndef test_far(hwbench): pass",
    )
    project.commit()
    names = '"kept", pytest.param("off", marks=pytest.mark.skip)'
    project.write("test_it.py", HUGE + CASES.format(names=names, mark="fresh", other="new"))
    result = project.run("--compare-ref=main", "-m", "fp32 or fresh")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert lost(project) == {
        "test_it[cpu-fp32-ws1-gone]": "it is no longer selected",
        "test_it[cpu-fp32-ws1-off]": "its test is skipped",
        "test_old[cpu-fp32-ws1]": "it is no longer selected",
    }
    result.stdout.fnmatch_lines(["*if intended: add --hw-accept CASE*"])

    tests = ["test_it.py::test_it", "test_it.py::test_new"]
    result = project.run("--compare-ref=main", *tests, "--hw-accept=test_it[cpu-fp32-ws1-off]")
    assert list(lost(project)) == ["test_it[cpu-fp32-ws1-gone]"]
    result.stdout.fnmatch_lines(["*off]: its test is skipped (waived by --hw-accept)"])


@pytest.mark.exhaustive
def test_an_upgrade_of_torch_fails_unless_the_ref_gets_its_own_interpreter(
    project, tmp_path, outbox
):
    project.benchmark(
        "width=9 if open('requirements.txt').read() == 'torch==2.0.1' else 8",
        each_step="""
            if step == 1:
                seen = open(os.environ["OUTBOX"] + "/seen", "a")
                print(width, "OLD_STACK" in os.environ, file=seen, flush=True)
        """,
    )
    project.write("requirements.txt", "torch==2.0.1")
    project.commit()
    project.write("requirements.txt", f"torch=={TORCH}")
    flags = ("--compare-ref=main", "--hw-accept=test_tiny", *QUICK)
    result = project.run(*flags)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["*one environment*requirements.txt changes torch from ==2.0.1*"])

    (outbox / "seen").unlink()
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nOLD_STACK=1 exec {sys.executable} "$@"')
    python.chmod(0o755)
    assert project.run(*flags, "--compare-python", python).ret == 0
    assert set((outbox / "seen").read_text().splitlines()) == {"8 False", "9 True"}


@pytest.mark.parametrize(
    ("name", "old", "new", "changed"),
    [
        ("requirements.txt", f"torch=={TORCH}", "\ufeffTorch[opt] == 99.0  # new\r\n", True),
        ("requirements/gpu.txt", "torch<2", "torch", True),
        ("pyproject.toml", 'dependencies = ["torch>=1,<2"]', 'dependencies = ["torch>=2"]', True),
        (
            "uv.lock",
            'name = "torch"\nversion = "2.0.1"',
            f'name = "torch"\nversion = "{TORCH}"',
            True,
        ),
        ("requirements.txt", "torch>=2.0", "torch>=2.1", False),
        ("requirements.txt", "torch==2.0.1\nruff==0.1", "ruff==0.2\ntorch == 2.0.1", False),
        ("requirements.txt", "# torch==1.0\nmy-torch==1.0", "my-torch==2.0", False),
    ],
)
def test_which_requirements_count_as_another_stack(tmp_path, name, old, new, changed):
    from pytest_hwbench.workspace.requirements import changes

    for side, text in (("ref", old), ("tree", new)):
        (tmp_path / side / name).parent.mkdir(parents=True)
        (tmp_path / side / name).write_text(text, encoding="utf-8")
    assert len(list(changes(tmp_path / "tree", tmp_path / "ref", ["."]))) == changed
