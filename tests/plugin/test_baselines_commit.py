"""Running a baseline's commit beside the tree, with real workers."""

import pytest

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.workspace import git

QUICK = ("--hw-launches=3", "--hw-steps=5", "--hw-threshold=30%")


def test_a_slow_disk_is_the_machines_and_a_slow_line_is_the_codes(project):
    # No probe sees this wait, and both sides read it from the same ignored file.
    waits = 'time.sleep(float(open("disk").read()))'
    project.write("disk", "0.03")
    project.write(".gitignore", "disk")
    project.benchmark(each_step=waits)
    project.commit()
    good = project.git("rev-parse", "--short=10", "HEAD").strip()
    project.run("--save-baseline", *QUICK).assert_outcomes(passed=1)
    project.commit()
    [baseline] = project.path.glob("baselines/*/*.json")
    saved = baseline.read_bytes()

    project.write("disk", "0.12")
    result = project.run("--compare-baseline", "--hw-profile=nightly", *QUICK)
    assert (result.ret, project.cases[0]["verdict"]) == (1, "machine-slower")
    assert result.stdout.str().count("hwbench health") == 1

    project.write("disk", "0.03")
    project.benchmark(each_step=f"{waits}\ntime.sleep(0.09)")
    project.commit()
    result = project.run("--compare-baseline", *QUICK, diagnose=True)
    result.stdout.fnmatch_lines(
        [
            "*regressed: *% slower (* to *) net of the machine, threshold 30%",
            "  where:   test_tiny.py:* in tiny.loss: *",
            "*| +        time.sleep(0.09)",
            "  parts:   code -*; machine *; the libraries are the same",
            f"  to find the commit: hwbench bisect {good} *",
        ]
    )
    assert baseline.read_bytes() == saved


@pytest.mark.exhaustive
def test_the_stored_verdict_stands_where_the_commit_is_not_run(project):
    project.write("README", "The benchmark is not committed.")
    project.commit()
    project.benchmark("sleep=0.02")
    project.run("--save-baseline", *QUICK).assert_outcomes(passed=1)
    project.benchmark("sleep=0.1")
    for flag, line in [
        ("-q", "*was not run, since commit * (it has no such case): save the baseline again"),
        ("--hw-total-budget=15", "*was not run, since the run had too little time left*"),
        ("--hw-no-rerun", "  machine: *"),
    ]:
        project.run("--compare-baseline", flag, *QUICK).stdout.fnmatch_lines([line])
        [case] = project.cases
        assert (case["verdict"], case["comparison"]["rerun"]) == ("regressed", None)


def test_a_commit_that_can_not_be_had_says_why_and_no_branch_stands_in_for_it(project):
    project.write("baselines/cpu/case.json", "1")
    project.write("train.py", "1")
    project.commit()
    project.write("baselines/cpu/case.json", "2")
    commit = git.current_commit(project.path, apart_from=project.path / "baselines")
    assert git.recorded_revision(project.path, commit).commit.startswith(commit)
    project.write("train.py", "2")
    project.git("branch", "0123456789")
    for name, cause in [
        (git.current_commit(project.path, project.path / "baselines"), "uncommitted changes"),
        (None, "outside a git repository"),
        ("main", "outside a git repository"),
        ("0123456789", "lacks the commit 0123456789: fetch"),
    ]:
        with pytest.raises(HwbenchError, match=cause):
            git.recorded_revision(project.path, name)
