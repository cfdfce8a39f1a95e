"""One case from its lease to its verdict."""

import platform
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest

from pytest_hwbench.hardware.leases import lease
from pytest_hwbench.launch.pacing import Plan
from pytest_hwbench.launch.rounds import Rounds, Sample
from pytest_hwbench.launch.side import Side
from pytest_hwbench.plugin import other_ref
from pytest_hwbench.plugin.matrix import Cell
from pytest_hwbench.plugin.progress import Progress
from pytest_hwbench.plugin.session import Session
from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.judgement import Judgement, Method, Policy
from pytest_hwbench.records.measurement import Environment, Hardware, Key, Measurement, Settings
from pytest_hwbench.records.results import CaseResult, Comparison, is_named
from pytest_hwbench.reports.wording import number, signed_change
from pytest_hwbench.verdict import judge
from pytest_hwbench.verdict.sampling import BASELINE_LAUNCHES, PLAIN_LAUNCHES, Sampling

_BUDGET_SECONDS = {"small": 120.0, "full": 900.0}

Compare = Callable[[list[Measurement], bool], Comparison]
"""From each side's measurement so far, and whether they ran apart, to a comparison."""


class Gate:
    def __init__(self, session: Session, item: pytest.Item, cell: Cell, progress: Progress) -> None:
        self._session = session
        self._options = options = session.options
        self._item = item
        self._progress = progress
        self._case = case = cell.case(options)
        self._pool = pool = session.machine.pool_for(case)
        self._key = Key(
            id=session.case_id(item),
            scale=case.scale,
            data=f"local:{Path(case.data).name}" if "/" in case.data else case.data,
            hardware=Hardware(
                device=pool.name,
                memory_gib=None if case.backend == "cpu" else round(pool.memory_bytes / 2**30),
                cpu=session.machine.cpu_model,
            ),
        )
        given = {name: getattr(options, name, None) for name in Policy.model_fields} | {
            "threshold": cell.threshold or options.threshold,
            "waived": any(is_named(self._key.id, name) for name in options.accept),
        }
        self._policy = Policy.model_validate({k: v for k, v in given.items() if v})

    def run(self, side: Side) -> CaseResult:
        options = self._options
        self._progress.show("starting")
        if options.compare_baseline:
            return self._against_baseline(side)
        if options.compare_python:
            other = Side(
                site=replace(side.site, python=options.compare_python),
                job=replace(side.job, added_work=0),
                label=options.compare_python,
            )
            return self._paired(side, other, self._session.commit)
        if options.compare_ref:
            return self._against_ref(side)
        if options.save_baseline:
            BaselineStore(options.baseline_dir).load(self._key)  # Fail early on a damaged file.
        return self._measure([side], BASELINE_LAUNCHES if options.save_baseline else PLAIN_LAUNCHES)

    def _against_baseline(self, side: Side) -> CaseResult:
        store = BaselineStore(self._options.baseline_dir)
        baseline = store.load(self._key)
        others = [] if baseline else store.keys_of(self._key.id)
        # With no baseline it is measured all the same, so that `hwbench accept` can make one.
        return self._measure(
            [side],
            compare=lambda sides, _: judge.compare_stored(baseline, sides[0], self._policy, others),
            like=baseline,
        )

    def _against_ref(self, side: Side) -> CaseResult:
        ref = str(self._options.compare_ref)
        self._session.servers.server_for(side)  # It imports while the other ref's pytest starts.
        with other_ref.side_in_ref(self._session, self._item, side) as other:
            if other:
                return self._paired(side, other, self._session.revision.commit[:10])
        judgement = Judgement(verdict="new", findings=[f"{ref} has no such case"])
        comparison = Comparison(method="paired-steps", against=ref, judgement=judgement)
        return self._measure([side], compare=lambda *_: comparison)

    def _paired(self, side: Side, other: Side, commit: str | None) -> CaseResult:
        def compare(sides: list[Measurement], apart: bool) -> Comparison:
            reference = sides[1].model_copy(update={"commit": commit})
            method: Method = "paired-launches" if apart else "paired-steps"
            return judge.compare(reference, sides[0], self._policy, method, str(other.label))

        return self._measure([side, other], compare=compare)

    def _measure(
        self,
        sides: list[Side],
        launches: int | None = None,
        compare: Compare | None = None,
        like: Measurement | None = None,
    ) -> CaseResult:
        """Run rounds until there are `launches` or, without that, until the verdict is settled.

        `like` is an earlier measurement whose steps and way of probing are to be repeated.
        """
        options, case, pool = self._options, self._case, self._pool
        sampling = Sampling(
            budget_seconds=options.budget or _BUDGET_SECONDS[case.scale],
            wanted=launches,
            exactly=options.launches,
        )
        needed = self._session.machine.devices_needed(case)
        with lease(pool, needed, lambda: self._progress.show("waiting for devices")) as devices:
            sides = [replace(side, job=replace(side.job, devices=devices)) for side in sides]
            rounds = Rounds(
                sides,
                self._session.servers,
                memory_bytes=pool.memory_bytes // (case.world_size if case.backend == "cpu" else 1),
                timeout=options.timeout,
                plan=Plan.of(like.launches[0]) if like else None,
                timed_steps=options.steps,
                apart=options.whole_launches or bool(like and like.launches[-1].probed_apart),
            )
            start, history = time.monotonic(), []
            while True:
                history.append(rounds.run())
                measured = [
                    self._measurement(side, list(samples))
                    for side, samples in zip(sides, zip(*history, strict=True), strict=True)
                ]
                comparison = compare(measured, rounds.apart) if compare else None
                self._show(measured[0], comparison)
                verdict = comparison.judgement.verdict if comparison else None
                if sampling.is_over(len(history), time.monotonic() - start, verdict):
                    break
        if comparison is None:
            return CaseResult.of(measured[0], self._policy)
        return judge.conclude(measured[0], comparison, self._policy)

    def _measurement(self, side: Side, samples: list[Sample]) -> Measurement:
        case, pool = side.job.case, self._pool
        peak = pool.card.peak_flops(case.precision) if pool.card else None
        return Measurement(
            key=self._key,
            settings=Settings(**{name: getattr(case, name) for name in Settings.model_fields}),
            recorded_at=datetime.now(UTC).replace(microsecond=0),
            commit=self._session.commit,
            environment=Environment(
                host=platform.node(),
                kernel=platform.release(),
                driver=pool.driver,
                devices=list(side.job.devices),
                threads=samples[0].threads,
                stack=samples[0].stack,
            ),
            work=samples[0].work,
            peak_flops=peak and peak * case.world_size,
            launches=[sample.launch for sample in samples],
        )

    def _show(self, measurement: Measurement, comparison: Comparison | None) -> None:
        change = comparison.judgement.change if comparison else None
        rate = number(measurement.samples_per_second)
        self._progress.show(
            f"launch {len(measurement.launches)}, {rate} samples/s"
            + (f", {signed_change(change)}" if change else "")
        )
