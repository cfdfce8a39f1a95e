"""Verdicts on whole jobs, and the launches that they ask for, from made-up times."""

import random

import pytest

from pytest_hwbench.diagnosis.timeline import follows_clock
from pytest_hwbench.records import methods
from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.records.measurement import Launch
from pytest_hwbench.records.watch import Stretches, Watch
from pytest_hwbench.reports.explanation import explain
from pytest_hwbench.reports.terminal import tables
from pytest_hwbench.verdict import judge
from pytest_hwbench.verdict.next_round import Evidence, Goal, LaunchSpec, next_round
from pytest_hwbench.verdict.sampling import Sampling

MIB = 2**20


def job(step=lambda n: 0.02, *, steps=500, start_up=4.0, ending=0.0, slowness=1.0, **fields):
    seconds = [step(n) * slowness for n in range(steps)]
    watch = Watch(
        start_up_seconds=start_up * slowness,
        first_steps=1,
        step_seconds=seconds,
        step_samples=[8] * steps,
        ending_seconds=ending,
        has_exited=ending is not None,
        **fields,
    )
    return Launch(
        seconds_to_first_step=watch.start_up_seconds,
        warmup_seconds=[0.3, *seconds[:4]],
        settled=True,
        step_seconds=seconds[4:],
        samples=8 * (steps - 4),
        peak_memory_bytes=1000 * MIB,
        losses=[2.0, 1.5, 1.2, 1.0],
        probes=dict.fromkeys(("compute", "memory", "dispatch"), 0.005 * slowness),
        watch=watch,
        stretches=Stretches(start_up=0.6, steps=1, ending=0.1),
    )


@pytest.fixture
def side(measured):
    def make(launches, **fields):
        return measured([0.02]).model_copy(update={"launches": launches, **fields})

    return make


@pytest.fixture
def compare(side):
    def run(old, new, method="paired-steps", **policy):
        return judge.compare(side(old), side(new), Policy(**policy), method, "main").judgement

    return run


@pytest.fixture
def gate(side):
    """Take the launches that `next_round` asks for. Each side is a function of a launch's steps."""

    def run(old, new, budget=120):
        goal, evidence = Goal(sampling=Sampling(budget_seconds=budget), diagnose=False), Evidence()
        specs, whole, stopped = [], ([], []), ([], [])
        while spec := next_round(evidence, goal):
            specs.append(spec)
            cut = {} if spec.steps is None else {"steps": max(spec.steps, 25), "ending": None}
            for launches, make in zip(stopped if cut else whole, (old, new), strict=True):
                launches.append(make(**cut))
            theirs, ours = (side(x, confirmations=y) for x, y in zip(whole, stopped, strict=True))
            comparison = judge.compare(theirs, ours, Policy(), "paired-steps", "main")
            evidence = Evidence(
                specs=specs, seconds=30 * len(specs), candidate=ours, comparison=comparison
            )
        return comparison.judgement.verdict, specs

    return run


@pytest.mark.parametrize(
    ("slow", "when"),
    [
        (job(start_up=9), "+5 s in the start-up"),
        (job(ending=5), "+5 s after the last step"),
        (job(lambda n: 0.02 + 5 * (n == 300)), "+5 s once, at step 302"),
        (
            job(lambda n: 0.02 + (n % 100 == 99)),
            "+5 s in 5 pauses between steps, about one every 100 steps",
        ),
        (job(lambda n: 0.02 + 0.025 * (n >= 300)), "+5 s from about step 301 on, +25.0 ms each"),
        (
            job(lambda n: 0.02 + 0.04 * n / 998),
            "+5 s in steps that grow slower, by +0.98 ms each at first and +19.0 ms at the end",
        ),
    ],
)
@pytest.mark.parametrize("method", ["paired-steps", "stored"])
def test_time_anywhere_in_the_job_fails_with_its_true_cost(compare, slow, when, method):
    found = compare([job()] * 2, [slow] * 2, method)
    assert found.verdict == "regressed"
    assert found.metrics["job_seconds"].change.estimate == pytest.approx(5 / 14)
    assert found.causes == [when]


def test_a_start_up_that_did_not_change_is_not_blamed(compare):
    assert compare([job()] * 2, [job(start_up=4.3, ending=2)] * 2).causes == [
        "+2 s after the last step"
    ]


def test_one_clear_pair_passes(gate):
    assert gate(job, job) == ("unchanged", [LaunchSpec()])


def test_a_suspected_failure_is_confirmed_whatever_the_budget(gate):
    assert gate(job, lambda: job(ending=9), budget=1) == ("regressed", [LaunchSpec()] * 2)


@pytest.mark.parametrize(
    ("slow", "steps"), [({"start_up": 12}, 0), ({"step": lambda n: 0.03}, 250)]
)
def test_the_confirming_pair_stops_once_it_has_seen_the_slow_part(gate, slow, steps):
    verdict, specs = gate(job, lambda **cut: job(**slow, **cut))
    assert (verdict, len(specs)) == ("regressed", 2)
    assert specs[1].steps == pytest.approx(steps, abs=1)


def test_one_stall_of_the_machine_fails_nothing(gate):
    start_ups = iter([20, *[4] * 9])
    verdict, specs = gate(job, lambda **cut: job(start_up=next(start_ups), **cut))
    assert (verdict != "regressed", len(specs) > 2) == (True, True)


def test_one_lucky_pair_is_no_improvement(gate):
    paces = iter([0.016, *[0.02] * 9])
    assert gate(job, lambda: job(lambda n, pace=next(paces): pace))[0] != "improved"  # noqa: B008


def test_unchanged_jobs_on_a_noisy_machine_never_fail_and_seldom_stay_in_doubt(gate):
    draw = random.Random(0)

    def noisy(**cut):
        luck, stall = draw.gauss(1, 0.015), 3 * (draw.random() < 0.02)
        fields = {"steps": 50, "start_up": draw.gauss(4, 0.1)} | cut
        return job(lambda n: 0.2 * luck + stall * (n == 9), **fields)

    verdicts = [gate(noisy, noisy)[0] for _ in range(100)]
    assert set(verdicts) <= {"unchanged", "inconclusive"}
    assert verdicts.count("inconclusive") <= 10


def test_a_slower_machine_is_not_blamed_on_the_job(compare):
    found = compare([job()] * 2, [job(slowness=1.4)] * 2, "stored")
    assert found.metrics["job_seconds"].verdict == "machine-slower"


def test_nor_is_it_by_a_baseline_that_has_no_probes(compare):
    unprobed = job().model_copy(update={"probes": {}})
    assert compare([unprobed], [job(slowness=1.15)] * 2, "stored").verdict == "inconclusive"
    assert compare([unprobed], [job(slowness=2)] * 2, "stored").verdict == "regressed"


def test_a_one_off_is_not_taken_for_a_rate(compare):
    found = compare([job()] * 2, [job(lambda n: 0.02 + 0.5 * (n == 10))] * 2)
    assert (found.verdict, found.change.estimate) == ("unchanged", pytest.approx(0))
    assert found.notes == ["throughput leaves out step 12, a one-off that the job's time has"]


def test_a_stall_that_recurs_stays_in_the_throughput(compare):
    found = compare([job()] * 2, [job(lambda n: 0.02 + 0.3 * (n % 100 == 10))] * 2)
    assert found.metrics["samples_per_second"].verdict == "regressed"


def test_one_more_step_hides_nothing_that_follows(compare):
    found = compare([job()] * 2, [job(steps=501, ending=9)] * 2)
    assert (found.verdict, found.causes) == ("regressed", ["+9 s after the last step"])


@pytest.mark.parametrize(("ending", "now"), [(0, "4,001"), (None, "more than 4,001")])
def test_eight_times_the_steps_is_other_work(compare, ending, now):
    longer = job(steps=4000, ending=ending)
    assert compare([job()], [longer]).verdict == "inconclusive"
    found = compare([job()] * 2, [longer] * 2)
    assert (found.verdict, found.findings) == ("work-changed", [f"the job's steps 501 -> {now}"])


def test_a_job_whose_length_varies_is_compared_over_the_steps_that_all_took(compare):
    found = compare([job(steps=300), job(steps=420)], [job(steps=700), job(steps=510)])
    assert (found.verdict, found.metrics["job_seconds"].change.estimate) == ("unchanged", 0)


@pytest.mark.parametrize(("grown", "verdict"), [(90, "unchanged"), (300, "regressed")])
def test_memory_may_grow_by_a_tenth_of_the_peak(compare, grown, verdict):
    def growing(mib):
        return job(memory=[(2, 0), (16, 500 * MIB), (400, (500 + mib) * MIB)])

    found = compare([growing(10)] * 2, [growing(grown)] * 2)
    growth = found.metrics["memory_growth_bytes"]
    assert growth.verdict == found.verdict == verdict
    assert growth.remark == ("it grew by less than 100 MiB" if verdict == "unchanged" else None)


def test_an_error_on_both_sides_only_warns(compare):
    broken = job(steps=100, ending=None, error="OSError: no network")
    found = compare([broken] * 4, [broken] * 4)
    assert (found.verdict, found.findings) == ("unchanged", [])
    assert found.warnings[0].endswith("so the rest was not watched: OSError: no network")


def test_an_error_that_the_other_side_gets_past_fails_the_second_time(gate):
    verdict, specs = gate(job, lambda: job(steps=100, ending=None, error="KeyError: 'f1'"))
    assert (verdict, len(specs)) == ("regressed", 2)


def test_the_jobs_time_has_one_value(side):
    old, new = side([job(), job(start_up=5)]), side([job(ending=9), job(start_up=5, ending=9)])
    case = judge.conclude(new, judge.compare(old, new, Policy(), "paired-steps", "main"), Policy())
    metric = case.metrics["job_seconds"]
    assert metric.value / metric.reference - 1 == pytest.approx(metric.change.estimate)
    assert f"{explain(case, '')}\n{tables([case])}".count("23.49 s") == 3


def test_a_baseline_that_watched_nothing_still_gates_its_own_steps(measured, side):
    def against_it(launch):
        new = side([launch] * 2)
        return judge.compare(measured([0.02] * 5), new, Policy(), "stored", "").judgement

    assert against_it(job(lambda n: 0.02 + 0.1 * (n > 30), start_up=30)).verdict == "unchanged"
    found = against_it(job(lambda n: 0.04))
    assert (found.verdict, "seconds_to_first_step" in found.metrics) == ("regressed", False)
    assert "the job was not compared, since the other side did not watch it" in found.notes


def test_a_baseline_that_counted_steps_in_another_way_fails_nothing(measured, side):
    old = measured([0.001] * 5, methods=methods.FORMAT_2)
    new = side([job()], methods={methods.STEPS: ["optimizer calls after new gradients"]})
    case = judge.conclude(new, judge.compare(old, new, Policy(), "stored", "it"), Policy())
    assert (case.outcome, case.metrics["samples_per_second"].verdict) == ("warned", None)
    assert "to gate its metrics again: RECORD" in explain(case, "RECORD")


def test_a_baseline_of_declared_samples_gates_samples_that_are_now_counted(measured):
    old = measured([0.02] * 5, each_launch={"samples": 20}, samples_declared=True)
    old = old.model_copy(update={"work": old.work.model_copy(update={"samples_per_step": 1})})
    verdicts = [
        judge.judge(old, measured([step] * 5, samples_from_model=True), "stored", Policy()).verdict
        for step in (0.02, 0.04, 0.01)
    ]
    assert verdicts == ["unchanged", "regressed", "unchanged"]


@pytest.mark.parametrize("by_clock", [True, False])
def test_work_at_set_times_is_told_from_work_at_set_steps(by_clock):
    draw, seconds, ends, now, saved = random.Random(0), [], [], 0, 0
    for step in range(600):
        saves = now - saved > 2 if by_clock else step % 50 == 49
        saved = now if saves else saved
        seconds.append(draw.gauss(0.02, 0.002) + 0.2 * saves)
        now += seconds[-1] + draw.uniform(0.05, 0.15) * (step % 5 == 0)  # the other side's turn
        ends.append(now)
    assert follows_clock(seconds, ends) == by_clock


def test_a_job_that_follows_the_clock_starts_again_unpaused(side):
    evidence = Evidence(specs=[LaunchSpec()], candidate=side([job(follows_clock=True)]))
    spec = next_round(evidence, Goal(sampling=Sampling(budget_seconds=1)))
    assert spec == LaunchSpec(apart=True, forgets=1)


@pytest.mark.parametrize(
    ("factor", "doubted"), [(1, False), (1.1, True), (0.9, True), (1.5, False), (0.5, False)]
)
def test_a_factorys_change_that_luck_could_explain_gets_new_servers(measured, factor, doubted):
    new = measured([0.01 * factor * wobble for wobble in (1, 1.001, 0.999) * 4])
    comparison = judge.compare(measured([0.01] * 12), new, Policy(), "paired-steps", "main")
    evidence = Evidence(specs=[LaunchSpec()] * 12, candidate=new, comparison=comparison)
    spec = next_round(evidence, Goal(sampling=Sampling(budget_seconds=99), diagnose=False))
    assert spec == (LaunchSpec(new_servers=True) if doubted else None)
