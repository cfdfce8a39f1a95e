"""Showing results in pytest-benchmark's table and JSON.

pytest-benchmark has no hook that adds samples, so this relies on its internals. All such use is
here, and tests/plugin/test_benchmark_adapter.py holds it to them.
"""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_hwbench.records.results import CaseResult


@contextmanager
def seen_as_benchmarks(items: list[Any], config: pytest.Config) -> Iterator[None]:
    """`--benchmark-only` and `--benchmark-skip` look for a fixture named `benchmark`."""
    if not any(config.getoption(name, False) for name in ("benchmark_only", "benchmark_skip")):
        yield
        return
    names = [item.fixturenames for item in items]
    for item in items:
        item.fixturenames = [*item.fixturenames, "benchmark"]
    try:
        yield
    finally:
        for item, own in zip(items, names, strict=True):
            item.fixturenames = own


def _is_wanted(config: pytest.Config) -> bool:
    """Whether one of pytest-benchmark's options was given. Its table is 200 columns wide and
    repeats ours, so nobody gets it unasked."""
    arguments = [
        *config.getini("addopts"),
        *shlex.split(os.environ.get("PYTEST_ADDOPTS", "")),
        *config.invocation_params.args,
    ]
    return not config.getoption("benchmark_disable") and any(
        str(argument).startswith("--benchmark-") for argument in arguments
    )


def add(config: pytest.Config, nodeid: str, case: "CaseResult") -> None:
    """Add a benchmark whose rounds are the timed steps."""
    session = config.pluginmanager.get_plugin("pytest-benchmark")
    if session is None or (measurement := case.measurement) is None or not _is_wanted(config):
        return
    from pytest_benchmark.stats import Metadata

    from pytest_hwbench.reports.wording import series_conditions

    key = measurement.key
    name = key.id.partition("::")[2]
    fixture = SimpleNamespace(
        name=name,
        fullname=nodeid,
        group=f"seconds a step, {series_conditions(key)}",
        param=name.partition("[")[2].removesuffix("]"),
        params=measurement.settings.model_dump(),
        extra_info={
            **{name: metric.value for name, metric in case.metrics.items()},
            "samples_per_second": measurement.samples_per_second,
            "tokens_per_second": measurement.tokens_per_second,
            "mfu": measurement.mfu,
            "peak_memory_bytes": measurement.peak_memory_bytes,
            "seconds_to_first_step": measurement.seconds_to_first_step,
            "scale": key.scale,
            "data": key.data,
            "weights": key.weights,
            "verdict": case.verdict,
        },
        cprofile_stats=None,
        has_error=False,
    )
    benchmark = Metadata(fixture, iterations=1, options={})
    for launch in measurement.launches:
        for seconds in launch.step_seconds:
            benchmark.update(seconds)
    session.benchmarks.append(benchmark)
