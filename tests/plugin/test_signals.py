"""However pytest is ended, finished results are kept and nothing else is."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest


def paused(project):
    stats = (Path(f"/proc/{pid}/stat") for pid in project.processes())
    return any(stat.exists() and ") T " in stat.read_text() for stat in stats)


@pytest.mark.parametrize(
    ("number", "options", "error"),
    [
        pytest.param(
            signal.SIGINT,
            [],
            "Ctrl-C stopped the run during test_tiny.py::test_long",
            marks=pytest.mark.exhaustive,
        ),
        (signal.SIGKILL, [], "the run did not finish"),
        (signal.SIGTERM, ["-n1"], "SIGTERM stopped the run"),
    ],
)
def test_ending_pytest_while_one_side_of_a_pair_is_paused(
    project, leftovers, outbox, number, options, error
):
    project.benchmark(
        each_step="""
            if sleep and step == 7 and open("side").read() == "ref":
                open(os.environ["OUTBOX"] + "/stuck", "w").close()
                time.sleep(1000)
        """,
        after="def test_long(hwbench): hwbench(tiny, sleep=0.001)",
    )
    project.write("side", "ref")
    project.commit()
    project.write("side", "candidate")
    command = [sys.executable, "-m", "pytest", "--compare-ref=main", "--hw-json=results.json"]
    with subprocess.Popen(
        [*command, "--hw-launches=3", "--hw-steps=5", "--hw-no-diagnosis", *options],
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        # A shell's background job starts with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        while not (outbox / "stuck").exists():
            assert run.poll() is None
            time.sleep(0.1)
        was_paused = paused(project)
        os.killpg(run.pid, number)  # As a terminal or a runner does.
    assert was_paused
    assert run.returncode == (-number if number == signal.SIGKILL else pytest.ExitCode.INTERRUPTED)
    assert leftovers() == []
    results = json.loads((project.path / "results.json").read_text())
    assert error in results["errors"][0]
    assert len(results["cases"][0]["measurement"]["launches"]) == 3
    assert project.git("status", "--short").split() == ["M", "side"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_while_the_reports_are_written_loses_none(project, number):
    project.write(
        "conftest.py",
        f"""
        import os, signal

        def pytest_runtest_teardown():
            signal.signal(signal.SIGINT, signal.default_int_handler)

            def interrupted(descriptor):
                os.fsync = lambda descriptor: None
                signal.raise_signal({number:d})

            os.fsync = interrupted
        """,
    )
    project.benchmark(marker="shape=Shape(layers=960, hidden=12288, heads=96)")
    result = project.run("--hw-markdown=report.md", "--junitxml=junit.xml")
    assert result.ret == pytest.ExitCode.INTERRUPTED
    assert json.loads((project.path / "results.json").read_text())["errors"] == []
    for name in ("results.json", "report.md", "junit.xml"):
        assert "test_tiny" in (project.path / name).read_text()


@pytest.mark.parametrize("options", [[], pytest.param(["-n1"], marks=pytest.mark.exhaustive)])
def test_the_time_limit_stops_a_case_and_keeps_those_before_it(project, leftovers, outbox, options):
    # The limit's clock starts when the second case hangs, however slow this machine is.
    project.write(
        "conftest.py",
        """
        import os, threading, time

        class Timer(threading.Timer):
            def run(self):
                stuck = os.environ["OUTBOX"] + "/stuck"
                while not (os.path.exists(stuck) or self.finished.is_set()):
                    time.sleep(0.1)
                super().run()

        threading.Timer = Timer
        """,
    )
    project.benchmark(
        each_step="""
            if width == 9:
                open(os.environ["OUTBOX"] + "/stuck", "w").close()
                time.sleep(1000)
        """,
        after="def test_long(hwbench): hwbench(tiny, width=9)",
    )
    result = project.quick("--hw-time-limit=1", "--hw-markdown=report.md", *options)
    assert result.ret == pytest.ExitCode.INTERRUPTED
    assert [case["outcome"] for case in project.cases] == ["passed"]
    error = "--hw-time-limit of 1 s stopped the run during test_tiny.py::test_long"
    assert error in (project.path / "report.md").read_text()
    assert leftovers() == []
