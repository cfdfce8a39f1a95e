"""Counting through the engine, on the simulated card and on the CPU."""

import re
from dataclasses import replace
from pathlib import Path

import counted_models
import pytest
from counted_models import BLOCKS, LENGTH, WIDTH

from pytest_hwbench import Case, Layout
from pytest_hwbench.engine import gate
from pytest_hwbench.engine.hosts import Hosts, HostSettings
from pytest_hwbench.engine.request import Request
from pytest_hwbench.records import methods
from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.records.profile import Counts, Site
from pytest_hwbench.registry.metrics import ALWAYS_COUNTED
from pytest_hwbench.reports.evidence import cautions_of
from pytest_hwbench.verdict.counts import judge_counts
from pytest_hwbench.worker.protocol import Job
from pytest_hwbench.workspace.side import Interpreter, Side, locate

pytestmark = pytest.mark.slow
A100 = Case(device="a100", precision="bf16", batch_size=4)


@pytest.fixture(scope="module")
def count():
    import torch

    if not torch.version.cuda:
        pytest.skip("the simulated GPU needs a CUDA build of torch")
    interpreter = Interpreter.here()
    interpreter = replace(interpreter, path=[str(Path(__file__).parent), *interpreter.path])
    with Hosts(HostSettings(count=True)) as hosts:

        def run(case=A100, **arguments):
            job = Job(case=case, factory=locate(counted_models.build), arguments=arguments)
            side = Side(interpreter=interpreter, job=job)
            return gate.run(Request(id="case", side=side, steps=6), hosts)

        yield run


def judged(count, fault, case=A100):
    old, new = count(case), count(case, fault=fault)
    assert (old.error, new.error) == (None, None)
    return judge_counts(old.count, new.count, Policy(memory_threshold=0.01))


def regressed(judgement):
    return {name for name, metric in judgement.metrics.items() if metric.verdict == "regressed"}


def test_a_step_is_counted_exactly_and_claims_no_speed(count):
    first, second = count(), count()
    assert first.count.counts == second.count.counts
    assert (first.samples_per_second, first.simulated, first.outcome) == (None, True, "passed")
    tokens = A100.batch_size * LENGTH
    forward = BLOCKS * tokens * (2 * 5 * WIDTH**2 + 4 * LENGTH * WIDTH)
    # The first product's input is the batch, which needs no gradient.
    assert first.metrics["flops"].value == 3 * forward - tokens * 2 * 3 * WIDTH**2
    assert first.metrics["host_syncs"].value == first.metrics["collective_bytes"].value == 0
    sites = first.count.counts.sites
    for name in ("flops", "bytes_moved", "kernel_launches"):
        assert sum(x.counts.get(name, 0) for x in sites) == pytest.approx(first.metrics[name].value)
    assert first.count.estimates[0].bound == "launches"


@pytest.mark.parametrize("infer", [False, True])
def test_an_operation(count, infer):
    totals = count(name="product", infer=infer).count.counts.totals
    assert (totals["flops"], totals["bytes_moved"]) == (2 * 256**3, 3 * 2 * 256**2)
    assert totals["kernel_launches"] == 1


@pytest.mark.parametrize(
    ("fault", "metric", "line", "words"),
    [
        ("item", "host_syncs", "value.item()", "aten::_local_scalar_dense: "),
        ("synchronize", "host_syncs", "cuda.synchronize()", "cudaDeviceSynchronize: "),
        ("math", "bytes_moved", "scaled_dot_product", r"in \*.attention.*fell from .*flash.* math"),
        ("upcast", "bytes_moved", "x.double()", r"aten::_to_copy in \*"),
        ("copy", "bytes_moved", "x.clone()", "aten::clone in 1: "),
    ],
)
def test_a_fault_is_named(count, fault, metric, line, words):
    judgement = judged(count, fault)
    assert judgement.verdict == "regressed"
    assert metric in regressed(judgement)
    assert line in judgement.culprits[0].source.text
    assert re.search(words, judgement.culprits[0].cost)


def test_a_lost_no_sync_is_named_in_a_world_of_eight(count):
    judgement = judged(count, "no_sync", replace(A100, world_size=8, layout=Layout(accumulation=4)))
    gradients = 4 * BLOCKS * 4 * (WIDTH**2 + WIDTH)
    metric = judgement.metrics["collective_bytes"]
    assert (metric.reference, metric.change.estimate) == (gradients, 3)
    assert re.search("c10d::allreduce_.*no_sync", judgement.culprits[0].cost)
    assert "wrapped(batch" in judgement.culprits[0].source.text


def test_more_arithmetic_for_less_memory_is_a_trade_and_less_work_is_never_improved(count):
    case = replace(A100, batch_size=512)
    judgement = judged(count, "checkpoint", case)
    assert "flops" in regressed(judgement)
    assert re.search("a trade.*peak memory", judgement.notes[0])
    better = judge_counts(count(fault="upcast").count, count().count, Policy())
    assert {better.verdict, *(x.verdict for x in better.metrics.values())} == {"unchanged"}


@pytest.mark.parametrize(
    ("fault", "line"),
    [
        ("mask", "value = value[value > 0]"),
        ("swallowed", "value = value[value > 0]"),
        ("nonzero", "value.nonzero()"),
        ("branch", "value > 3"),
        ("branch_on_item", "value.item() > 3"),
    ],
)
def test_work_that_depends_on_values_is_refused_with_its_line(count, fault, line):
    result = count(fault=fault)
    assert (result.outcome, result.count) == ("failed", None)
    assert re.search(
        r"can't be counted: \S*counted_models.py:\d+ in transformer.loss", result.error
    )
    assert line in result.error


@pytest.mark.parametrize(("fault", "syncs"), [("finite", 2), ("lengths", 4)])
def test_values_that_follow_from_the_batch_are_known_and_others_are_finite(count, fault, syncs):
    result = count(fault=fault)
    assert result.error is None
    assert result.metrics["host_syncs"].value == syncs


FP32 = replace(A100, precision="fp32")
FIRST_LAYER = 2 * 2 * LENGTH * WIDTH**2


@pytest.mark.parametrize(
    ("step", "case", "flops", "words"),
    [
        ("labelled", FP32, 6 * (LENGTH * 3 // 4) * WIDTH * 10, ""),
        ("routed", FP32, 6 * 2 * LENGTH * WIDTH * 10, "routed evenly"),
        ("recurrent", FP32, 6 * LENGTH * 4 * 10 * (WIDTH + 10), ""),
        ("compiled_at_run_time", replace(FP32, device="v100"), 0, ""),
        ("sparse", FP32, 2 * LENGTH * WIDTH, ""),
        ("graphed", FP32, 50 * 2 * 16**3, ""),
        ("scattered", FP32, 0, ""),
        ("custom", FP32, 2 * LENGTH**2 * WIDTH, ""),
        ("embedded", replace(FP32, device="l4"), 0, ""),
    ],
)
def test_ordinary_recipes_are_counted(count, step, case, flops, words):
    result = count(case, name="recipe", step=step)
    assert result.error is None
    assert result.metrics["flops"].value == FIRST_LAYER + flops
    assert result.count.counts.not_counted == []
    assert words in " ".join(result.count.notes)
    assert step != "graphed" or result.metrics["kernel_launches"].value < 50


def test_what_has_no_rule_or_is_not_simulated_is_named(count):
    result = count(FP32, name="recipe", step="solved")
    assert {"aten::_linalg_eigh", "aten::_fft_r2c"} <= set(result.count.counts.not_counted)
    assert "aten::_fft_r2c" in " ".join(cautions_of(result))
    error = count(FP32, name="recipe", step="unsupported").error
    assert re.search(r"counted_models.py:\d+ .* calls aten::mm, .* lacks its cusparse", error)


def test_a_sum_over_the_ranks_of_what_is_known_is_known(count):
    assert count(replace(FP32, world_size=4), name="recipe", step="summed").error is None


@pytest.mark.parametrize(
    ("before", "after", "metric", "words"),
    [
        ("in_tf32", "in_fp32", "weighted_flops", "now runs in fp32, and ran in tf32"),
        ("pinned", "pageable", "pageable_bytes", "not pinned"),
    ],
)
def test_a_slowdown_with_the_same_flops_and_bytes_fails(count, before, after, metric, words):
    old, new = (count(FP32, name="recipe", step=step).count for step in (before, after))
    judgement = judge_counts(old, new, Policy())
    assert regressed(judgement) == {metric}
    assert words in judgement.culprits[0].cost
    assert judge_counts(new, old, Policy()).verdict == "unchanged"


def test_an_older_count_gates_all_but_what_it_had_wrong(count):
    now = count().count
    wrong = Site(
        operator="aten::convolution_backward",
        module="",
        source=None,
        backward=True,
        calls=1,
        counts={"flops": 1e12},
    )
    totals = {name: now.counts.totals[name] for name in ALWAYS_COUNTED}
    totals["flops"] += 1e12
    counts = Counts(totals=totals, sites=[*now.counts.sites, wrong])
    old = now.model_copy(update={"methods": methods.FORMAT_2, "counts": counts})
    same = judge_counts(old, now, Policy())
    assert (same.verdict, same.metrics["flops"].change.estimate) == ("unchanged", 0)
    assert "weighted_flops" in same.ungated
    assert "flops" in regressed(judge_counts(old, count(fault="checkpoint").count, Policy()))


def test_the_largest_batch_fits_and_one_much_larger_does_not(count):
    case = replace(A100, device="t4", precision="fp16", batch_size=64)
    largest = count(case, fault="math").count.estimates[0].largest_batch
    fits, too_large = (
        count(replace(case, batch_size=size), fault="math").count.estimates[0]
        for size in (largest * 99 // 100, largest * 11 // 10)
    )
    assert (fits.fits, too_large.fits) == (True, False)
    assert too_large.largest_batch == pytest.approx(largest, rel=0.02)


def test_a_cpu_has_real_values_so_a_mask_is_counted(count):
    judgement = judged(count, "mask", Case(batch_size=4))
    assert "value[value > 0]" in judgement.culprits[0].source.text
    assert not count(Case(batch_size=4)).simulated
