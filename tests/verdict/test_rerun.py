"""Dividing a change since a baseline among the code, the libraries and the machine."""

import math
import random
from datetime import UTC, datetime, timedelta

import pytest

from pytest_hwbench.cli import main
from pytest_hwbench.engine.machine_log import MachineLog
from pytest_hwbench.records.files import read_record, write_record
from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.records.machines import MachineRun
from pytest_hwbench.records.results import Rerun, Results
from pytest_hwbench.reports.explanation import explain
from pytest_hwbench.reports.markdown import markdown
from pytest_hwbench.reports.terminal import results_report
from pytest_hwbench.verdict import judge, machine
from pytest_hwbench.verdict.next_round import Evidence, Goal, LaunchSpec, next_round
from pytest_hwbench.verdict.sampling import Sampling

NIGHTLY = Policy(profile="nightly")
TODAY = datetime(2026, 6, 30, tzinfo=UTC)


@pytest.fixture
def night(measured):
    """Each argument is a factor on a step's time. `probes` is how slow they find the machine."""

    def side(factor, probes=1, launches=6, version="1.0", **fields):
        seconds = [0.1 * factor * (1 + 0.002 * (index % 3 - 1)) for index in range(launches)]
        made = measured(seconds, [probes] * launches, **fields)
        stack = made.environment.stack | {"datasets": version}
        return made.model_copy(
            update={"environment": made.environment.model_copy(update={"stack": stack})}
        )

    def make(code=1, libraries=1, slowness=1, *, probes=None, rerun=True, past=None, **fields):
        today = {"probes": probes or slowness, "version": "1.0" if libraries == 1 else "2.0"}
        baseline = side(1, launches=16, id=fields.get("id", "a::b"))
        ours = side(code * libraries * slowness, **today | {"id": "a::b"} | fields)
        ours = ours.model_copy(update={"commit": "bbbbbbb", "recorded_at": TODAY})
        paired = None
        if rerun:
            theirs = side(libraries * slowness, **today | {"id": "a::b"} | fields)
            found = judge.judge(theirs, ours, "paired-steps", NIGHTLY)
            paired = Rerun(method="paired-steps", reference=theirs, candidate=ours, judgement=found)
        comparison = judge.compare(baseline, ours, NIGHTLY, "stored", "the baseline", paired)
        if past is not None:
            state = machine.state(past, baseline, ours, comparison.judgement, 0.05)
            judgement = comparison.judgement.model_copy(update={"machine": state})
            comparison = comparison.model_copy(update={"judgement": judgement})
        return judge.conclude(ours, comparison, NIGHTLY)

    return make


def runs(*slownesses, hours=24):
    """A machine's earlier runs, the last of them `hours` before today."""
    speeds = [-math.log(0.005 * each) for each in slownesses]
    return [
        MachineRun(at=TODAY - timedelta(hours=hours * (len(speeds) - index)), slowest=x, typical=x)
        for index, x in enumerate(speeds)
    ]


@pytest.mark.parametrize(
    ("causes", "verdict", "parts"),
    [
        ({"code": 1.07}, "regressed", (1.07, None, 1)),
        # The probes overstate the machine's fall, which would have excused the code.
        ({"code": 1.07, "slowness": 1.2, "probes": 1.3}, "regressed", (1.07, None, 1.2)),
        # They miss it, which would have blamed the code.
        ({"slowness": 1.2, "probes": 1.01}, "machine-slower", (1, None, 1.2)),
        ({"libraries": 1.15}, "regressed", (1, 1.15, 1)),
        ({"libraries": 1.001, "slowness": 1.2}, "machine-slower", (1, 1, 1.2)),
        ({"code": 1.1, "libraries": 1.1, "slowness": 1.1}, "regressed", (1.1, 1.1, 1.1)),
    ],
)
def test_each_cause_gets_its_own_part(night, causes, verdict, parts):
    case = night(**causes)
    assert case.verdict == verdict
    for (_, change), factor in zip(case.comparison.judgement.parts, parts, strict=True):
        assert (change is None) == (factor is None)
        if change:
            assert change.low < change.estimate == pytest.approx(1 / factor - 1, abs=0.003)


def test_a_new_torch_moves_the_probes_so_all_the_rest_is_the_libraries(night):
    case = night(slowness=1.2, torch="2.15.0")
    parts = case.comparison.judgement.parts
    assert (case.verdict, parts.machine) == ("regressed", None)
    assert parts.libraries.estimate == pytest.approx(1 / 1.2 - 1, abs=0.003)


def test_the_next_command_follows_the_part_that_is_to_blame(night):
    of_code, of_library = (explain(night(**{name: 1.2}), "") for name in ("code", "libraries"))
    assert "hwbench bisect 3f2a9c1 bbbbbbb" in of_code
    assert "hwbench bisect --package datasets 1.0 2.0" in of_library
    assert "to find the commit" not in of_library
    assert "to find the release" not in of_code


def test_saved_results_are_judged_again_with_their_rerun(night, tmp_path):
    case = night(slowness=1.2, probes=1.01, past=runs(1, 1.2, 1.1, 1, 1.25))
    write_record(tmp_path / "a.json", Results(format=3, created_at=TODAY, cases=[case]))
    assert main(["compare", str(tmp_path / "a.json"), f"--json={tmp_path}/b.json"]) == 0
    assert read_record(tmp_path / "b.json", Results).cases == [case]


def following(case, **goal):
    launches = len(case.measurement.launches)
    evidence = Evidence(
        specs=[LaunchSpec()] * launches,
        seconds=launches,
        candidate=case.measurement,
        comparison=case.comparison,
    )
    sampling = Sampling(budget_seconds=120)
    return next_round(evidence, Goal(sampling=sampling, policy=NIGHTLY, diagnose=False, **goal))


def test_only_a_case_that_is_no_clear_pass_is_run_again(night):
    assert following(night(rerun=False), can_rerun=True) is None
    assert following(night(1.2, rerun=False, parameters=7), can_rerun=True) is None
    for causes in ({"code": 1.04}, {"code": 1.3}, {"slowness": 1.3}):
        assert following(night(**causes, rerun=False), can_rerun=True).rerun
        assert not (following(night(**causes, rerun=False)) or LaunchSpec()).rerun
        assert following(night(**causes), can_rerun=True) is None


def test_three_cases_show_that_the_machine_moved_and_only_unlike_ones_follow_them(night):
    like, worse = (night(code, slowness=1.3, probes=1.4, rerun=False) for code in (1, 1.07))
    assert like.verdict == worse.verdict == "machine-slower"
    errors = [like.adjusted_change.estimate] * 3
    assert following(like, can_rerun=True, probe_errors=errors[:2]).rerun
    assert following(like, can_rerun=True, probe_errors=errors) is None
    assert following(worse, can_rerun=True, probe_errors=errors).rerun


SHARED = (1, 1.25, 1.05, 1.3, 1.1, 1, 1.2, 1.02)
QUIET = (1, 1.005, 0.995, 1, 1.01, 1)
THROTTLED = {"each_launch": {"telemetry": {"throttle_reasons": ["thermal"]}}}


@pytest.mark.parametrize(
    ("past", "today", "standing"),
    [
        (runs(*SHARED), {"slowness": 1.33}, "usual"),
        (runs(*SHARED[:4]), {"slowness": 1.2}, "unknown"),
        (runs(*SHARED), {"slowness": 1.3 / 0.7}, "outside"),
        (runs(*QUIET), {"slowness": 1.12}, "outside"),
        (runs(*QUIET), {"slowness": 1.2, "probes": 1.001}, "outside"),
        (runs(*SHARED), {"slowness": 1.1, **THROTTLED}, "fault"),
        (runs(*QUIET, 1.06, 1.06), {"slowness": 1.06}, "persists"),
        (runs(*QUIET, 1.06, 1.06, hours=0.1), {"slowness": 1.06}, "usual"),
        (runs(*[1.2] * 6), {"slowness": 1.2}, "persists"),
    ],
)
def test_a_slower_machine_fails_a_night_unless_it_swings_as_usual(night, past, today, standing):
    case = night(past=past, **today)
    assert (case.verdict, case.comparison.judgement.machine.standing) == (
        "machine-slower",
        standing,
    )
    assert case.outcome == ("warned" if standing == "usual" else "failed")


def test_a_usual_swing_excuses_no_code(night):
    assert night(1.08, slowness=1.2, past=runs(*SHARED)).outcome == "failed"


def test_a_shared_machine_is_seldom_red_once_its_range_is_learnt(night):
    chance, red = random.Random(0), 0
    for _ in range(20):
        past = runs(*(math.exp(abs(chance.gauss(0, 0.15))) for _ in range(15)))
        for slowness in (math.exp(abs(chance.gauss(0, 0.15))) for _ in range(6)):
            red += night(slowness=slowness, past=past).outcome == "failed"
    assert red <= 120 / 30


def test_a_machine_is_reported_once_for_all_its_cases(night):
    cases = [night(slowness=1.3, past=runs(*QUIET), id=f"a::b{index}") for index in range(3)]
    results = Results(format=3, created_at=TODAY, cases=cases)
    for text in (results_report(results), markdown(results)):
        assert text.count("hwbench health") == text.count("outside its range") == 1
        assert "throughput -23.1% in 3 cases" in text


def test_the_log_learns_runs_and_not_the_faults_among_them(night, tmp_path):
    log, usual = MachineLog(tmp_path), night(slowness=1.02, past=[])
    for _ in range(machine.LEARNING_RUNS):
        log.learn([usual, night(past=[])])
    for _ in range(2):
        slow = night(slowness=1.3, past=log.past_of(usual.measurement))
        assert slow.comparison.judgement.machine.standing == "outside"
        log.learn([slow])
    assert log.past_of(night(torch="2.15.0").measurement) == []
    [file] = tmp_path.glob("*.json")
    file.write_text("{")
    assert log.past_of(usual.measurement) == []


@pytest.mark.parametrize("undone", [1, 1.12])
def test_history_shows_the_nights_that_a_creep_came_from(night, tmp_path, capsys, undone):
    for day, code in enumerate([undone, 1, 1.02, 1.02, 1.04, 1.06], 1):
        case = night(code)
        when = {"recorded_at": TODAY.replace(day=day), "commit": f"c{code}"}
        case = case.model_copy(update={"measurement": case.measurement.model_copy(update=when)})
        assert (case.verdict == "regressed") == (code > 1.05)
        write_record(tmp_path / f"{day}.json", Results(format=3, created_at=TODAY, cases=[case]))
    assert main(["history", str(tmp_path), "--check"]) == 1
    pytest.LineMatcher(capsys.readouterr().out.splitlines()).fnmatch_lines(
        [
            "  2026-06-06: regressed, 5.7% slower than the baseline of 2026-03-12, from 3 nights",
            "    2026-06-03: about -2.0%, commits c1..c1.02",
            "    2026-06-05: about -1.9%, commits c1.02..c1.04",
            "    2026-06-06: about -1.9%, commits c1.04..c1.06",
        ],
        consecutive=True,
    )
