"""Watching real scripts to their end, and naming the lines that slowed them."""

import re
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_hwbench import Case
from pytest_hwbench.engine import gate
from pytest_hwbench.engine.hosts import Hosts
from pytest_hwbench.engine.request import NewBaseline, OtherSide, Request, StoredBaseline
from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.reports.explanation import explain
from pytest_hwbench.worker.protocol import Command, Job
from pytest_hwbench.workspace.side import Interpreter, Side


class Scripts:
    def __init__(self, hosts, folder):
        self.hosts, self.folder = hosts, folder
        self.interpreter = replace(Interpreter.here(), cwd=str(folder))

    def side(self, *arguments, script="job.py", world_size=1, torchrun=False):
        words, ranks = [script, *arguments], torchrun or world_size > 1
        command = Command(words=words, arguments=words[1:], bare=True, starts_ranks=ranks)
        job = Job(case=Case(batch_size=1, world_size=world_size), command=command)
        return Side(interpreter=self.interpreter, job=job)

    def run(self, side, against=None, *, watch=60, launches=2, steps=8):
        request = Request(
            id="a::b", side=side, policy=Policy(launches=launches), steps=steps, watch_seconds=watch
        )
        return gate.run(request, self.hosts, against)

    def compare(self, fault, *arguments, world_size=1, **how):
        ours, theirs = (self.side(x, *arguments, world_size=world_size) for x in (fault, "none"))
        other = OtherSide("before", None, lambda: nullcontext(replace(theirs, label="before")))
        return self.run(ours, other, **how)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts") / "project"
    shutil.copytree(Path(__file__).with_name("scripts"), folder)
    (folder.parent / "beside.txt").write_text("data")
    for name in ("large.pt", "large.log"):
        (folder / name).write_bytes(bytes(2**24))
    with pytest.MonkeyPatch.context() as patch, Hosts() as hosts:
        patch.setenv("HWBENCH_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        yield Scripts(hosts, folder)


def named(case):
    assert case.verdict == "regressed", explain(case, "")
    assert case.comparison.judgement.culprits, explain(case, "")
    culprit = case.comparison.judgement.culprits[0]
    return culprit.source.file, culprit.source.function, culprit.source.text


def test_a_slow_evaluation_fails_the_job_and_its_files_land_nowhere(engine):
    case = engine.compare("evaluation", "saving")
    assert named(case) == ("job.py", "evaluate", "time.sleep(2)")
    job = case.metrics["job_seconds"]
    assert job.verdict == "regressed"
    assert job.value - job.reference == pytest.approx(6, abs=2)
    text = explain(case, "")
    assert re.search(
        r"watched: .* s, 120 steps, 3 evaluations, 2 checkpoints.*ran to its end", text
    )
    assert re.search(r"called from job.py:\d+ in main", text)
    assert "small scale" not in text
    assert not (engine.folder / "out").exists()
    assert {(engine.folder / x).read_bytes() for x in ("large.pt", "large.log")} == {bytes(2**24)}


@pytest.mark.exhaustive
def test_a_slow_start_is_named_against_a_stored_baseline(engine, tmp_path):
    saved = engine.run(engine.side("none"), NewBaseline(tmp_path))
    BaselineStore(tmp_path).save(saved.measurement)
    slow = engine.side("start")  # The argument stands for an edit, so the baseline's is declared.
    slow = replace(
        slow, job=replace(slow.job, command=replace(slow.job.command, arguments=["none"]))
    )
    case = engine.run(slow, StoredBaseline(tmp_path), launches=None)
    assert named(case) == ("job.py", "build", "time.sleep(6)")
    assert case.metrics["seconds_to_first_step"].verdict == "regressed"


@pytest.mark.exhaustive
def test_a_leak_is_traced_to_the_line_that_keeps_the_memory(engine):
    case = engine.compare("leak")
    assert case.metrics["memory_growth_bytes"].verdict == "regressed"
    assert case.metrics["memory_growth_bytes"].value == pytest.approx(300 * 2**20, rel=0.3)
    assert [(x.source.text, x.cost[-16:]) for x in case.comparison.judgement.culprits[-2:]] == [
        ("kept.append(scores.detach())", "0.00 -> 2.00 MiB"),
        ('kept.append(b"x" * (2**20 + epoch))', "0.00 -> 1.00 MiB"),
    ]


@pytest.mark.exhaustive
def test_a_line_in_a_loaders_worker_is_named(engine):
    case = engine.compare("worker", "workers", "long", watch=0)
    assert named(case) == ("job.py", "Rows.__getitem__", "time.sleep(0.01)")


@pytest.mark.exhaustive
def test_a_backward_operator_is_tied_to_its_module_and_line(engine):
    case = engine.compare("backward", "long", watch=0, steps=60)
    assert named(case)[2].startswith("columns = [wide[")
    cost = case.comparison.judgement.culprits[0].cost
    assert cost.endswith("of blocks.1.mlp, in the backward pass")


@pytest.mark.exhaustive
def test_a_late_crash_on_one_side_fails(engine):
    case = engine.compare("crash")
    assert case.verdict == "regressed"
    [finding] = [x for x in case.comparison.judgement.findings if "failed" in x]
    assert finding.endswith("did not: the command exited with status 1: ValueError: no such metric")


def test_a_recompilation_is_recorded_with_its_guard(engine):
    [launch] = engine.run(engine.side("none", "compiled"), launches=1).measurement.launches
    [again] = launch.recompilations
    assert (again.step, again.function, again.source.file) == (81, "scaled", "job.py")
    assert "mode == 'soon'" in again.reason


def test_a_watch_stops_at_its_time_and_says_so(engine):
    case = engine.run(engine.side("none"), launches=1, watch=0.05)
    [watch] = case.measurement.watches
    assert (watch.ending_seconds, watch.steps < 40) == (None, True)


@pytest.mark.usefixtures("two_cores")
@pytest.mark.exhaustive
def test_the_slow_rank_is_told_from_the_one_that_waits(engine):
    case = engine.compare("rank", world_size=2)
    assert named(case) == ("job.py", "evaluate", "time.sleep(2)")
    assert any(re.match(r"rank 1 on .* is slow", x) for x in case.comparison.judgement.causes)


@pytest.mark.parametrize(
    ("arguments", "samples", "tokens"),
    [
        (["as_nanogpt"], 6, 96),
        (["as_word_language_model", "1"], 5, 35),
        (["as_word_language_model", "3"], 15, 105),
        (["only_under_torchrun"], 6, 96),
        (["with_an_idle_optimizer"], 6, 96),
    ],
)
def test_scripts_run_as_they_are_and_their_work_is_counted(engine, arguments, samples, tokens):
    side = engine.side(*arguments, script="launched.py", torchrun="torchrun" in arguments[0])
    case = engine.run(side, launches=1, watch=0.1)
    assert case.outcome == "passed", case.error
    [launch] = case.measurement.launches
    assert (launch.samples, launch.tokens) == (8 * samples, 8 * tokens)
    assert launch.losses
    assert [(x.error, x.evaluations) for x in case.measurement.watches] == [(None, 0)]


def test_a_script_that_is_over_in_a_moment_gets_fewer_timed_steps(engine):
    (engine.folder / "brief.py").write_text(
        "import time, torch\n"
        "weight = torch.ones(1, requires_grad=True)\n"
        "optimizer = torch.optim.SGD([weight], lr=0.01)\n"
        "for _ in range(90):\n"
        "    time.sleep(0.004)\n"
        "    weight.square().sum().backward()\n"
        "    optimizer.step()\n"
    )
    case = engine.run(engine.side(script="brief.py"), watch=0, launches=1, steps=None)
    assert case.error is None
    assert all(5 <= len(launch.step_seconds) < 90 for launch in case.measurement.launches)
