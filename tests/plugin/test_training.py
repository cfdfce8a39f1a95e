"""What the harness does to a factory's training, with real workers."""

import shutil

import pytest


def launches(project):
    return {
        case["id"].partition("::")[2]: case["measurement"]["launches"][0] for case in project.cases
    }


@pytest.mark.usefixtures("two_cores")
@pytest.mark.exhaustive
def test_two_ranks_match_one_process_on_the_same_global_batch(project):
    project.write(
        "test_it.py",
        """
        import pytest
        from pytest_hwbench import workloads

        def build(case, name):
            import pytest_hwbench.workloads.bert, pytest_hwbench.workloads.gpt2
            import pytest_hwbench.workloads.vit
            return getattr(workloads, name)(case, dropout=0.0)

        @pytest.mark.parametrize("name", ["gpt2_clm", "bert_ner", "vit_food101"])
        @pytest.mark.hwbench(world_size=1, batch_size=4)
        @pytest.mark.hwbench(world_size=2, batch_size=2)
        def test_it(hwbench, name):
            hwbench(build, name=name)
        """,
    )
    project.run("--hw-launches=1", "--hw-steps=20").assert_outcomes(passed=6)
    found = launches(project)
    for name in [name for name in found if "ws1" in name]:
        one, two = found[name], found[name.replace("ws1", "ws2")]
        assert two["losses"][:10] == pytest.approx(one["losses"][:10], rel=1e-4)
        assert one["samples"] == two["samples"] == 80
        assert sum(one["losses"][-5:]) < 0.95 * sum(one["losses"][:5])


@pytest.mark.usefixtures("two_cores")
def test_each_launch_is_fresh_pinned_and_seeded(project, outbox):
    project.benchmark(
        marker="world_size=2, batch_size=4",
        each_step="""
            assert torch.distributed.get_world_size() == 2
            assert os.environ["TORCHELASTIC_RUN_ID"]
            if step == 1:
                with open(os.environ["OUTBOX"] + "/ranks.txt", "a") as file:
                    print(os.getpid(), *os.sched_getaffinity(0), file=file)
        """,
        after="""
            def test_pytest_itself_stays_free_of_torch():
                import sys
                assert "torch" not in sys.modules
        """,
    )
    result = project.run("--hw-launches=2", "--hw-steps=10", "-v")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["*: starting", "*samples/s*peak MiB*"])
    result.stdout.no_fnmatch_line("*small*synth*")  # The factory takes neither from the options.
    pids, cores = zip(*map(str.split, (outbox / "ranks.txt").read_text().splitlines()), strict=True)
    assert (len(set(pids)), len(set(cores))) == (4, 2)
    [case] = project.cases
    first, second = case["measurement"]["launches"]
    assert first["losses"][:10] == second["losses"][:10]
    assert set(first["probes"]) == {"compute", "memory", "dispatch", "all_reduce"}
    assert (case["verdict"], case["change"]) == (None, None)
    assert project.processes() == []


def test_the_first_step_is_reported_apart(project):
    project.benchmark("sleep=0.01", each_step="time.sleep(1.5 * (step == 1))")
    project.quick().assert_outcomes(passed=1)
    [case] = project.cases
    assert case["seconds_to_first_step"] > 1.5
    assert 4 / 0.2 < case["samples_per_second"] < 4 / 0.01


def test_mixed_precision_casts_and_skipped_steps_do_not_count(project):
    project.benchmark(
        "sleep=0.03",
        marker='precision=["fp16", "bf16"], batch_size=4',
        each_step="""
            wanted = {"fp16": torch.float16, "bf16": torch.bfloat16}[case.precision]
            assert model(batch["x"]).dtype == wanted
            if step == 25 and case.precision == "fp16":
                value = value * 1e20
        """,
    )
    project.run("--hw-launches=1", "--hw-steps=25").assert_outcomes(passed=2)
    fp16, bf16 = launches(project).values()
    assert (len(fp16["skipped_seconds"]), fp16["samples"]) == (1, 24 * 4)
    assert (len(bf16["skipped_seconds"]), bf16["samples"]) == (0, 25 * 4)
    assert fp16["losses"][-1] < fp16["losses"][0] / 2


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiling_matches_eager_and_is_exempt_from_the_timeout(project):
    project.benchmark(marker="compile=[False, True]")
    project.quick("--hw-timeout=5").assert_outcomes(passed=2)
    eager, compiled = launches(project).values()
    assert compiled["losses"][:5] == pytest.approx(eager["losses"][:5], rel=1e-4)
    assert compiled["seconds_to_first_step"] > 2 * eager["seconds_to_first_step"]


def test_a_factory_is_found_under_importlib_mode_and_sees_fixtures(project):
    project.benchmark(
        name="my benchmarks/test_é.py",
        each_step='assert os.environ["FROM_FIXTURE"] == "yes"',
        after="""
            @pytest.fixture(autouse=True)
            def _environment(monkeypatch):
                monkeypatch.setenv("FROM_FIXTURE", "yes")
        """,
    )
    project.quick("--import-mode=importlib").assert_outcomes(passed=1)
