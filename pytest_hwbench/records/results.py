"""The results file that `--hw-json` writes."""

from typing import Literal

from pydantic import AwareDatetime, Field, PositiveInt

from pytest_hwbench.records.base import Record
from pytest_hwbench.records.counts import Count, Prediction
from pytest_hwbench.records.judgement import (
    Change,
    Judgement,
    Method,
    MetricJudgement,
    Outcome,
    Policy,
    Verdict,
)
from pytest_hwbench.records.measurement import Difference, Measurement, Observation
from pytest_hwbench.records.metrics import Observed, observed
from pytest_hwbench.registry.metrics import Direction, Kind

TOP_METRICS = (
    "samples_per_second",
    "tokens_per_second",
    "peak_memory_bytes",
    "seconds_to_first_step",
)
"""The metrics whose values are also fields of a case's result."""


class Source(Record):
    """What a paired run's other side was. A ref may go with an interpreter or with packages."""

    ref: str | None = None
    """As it was typed. Its commit is in the reference."""
    python: str | None = None
    packages: list[str] = Field(default_factory=list)
    command: str | None = None


class Rerun(Record):
    """A paired run of the working tree and a baseline's commit."""

    method: Method
    reference: Measurement
    candidate: Measurement
    judgement: Judgement
    edited: list[Difference] = Field(default_factory=list)


class Comparison(Record):
    """How a case was compared, with what, and what came of it."""

    method: Method
    against: str
    """The other side, in words."""
    source: Source | None = None
    judgement: Judgement
    reference: Measurement | None = None
    reference_count: Count | None = None
    edited: list[Difference] = Field(default_factory=list)
    """How the files that the job read differ, if the other side is a commit."""
    rerun: Rerun | None = None
    no_rerun: str | None = None
    """Why the baseline's commit was not run, though the case was no clear pass."""


class Cause(Record):
    """A line that a regression was traced to, for programs."""

    file: str
    line: int
    function: str
    package: str | None
    """None for the project's own code."""
    seconds: float | None
    """The time that it added. None if it was named for its memory or its counted work."""


class Simulation(Record):
    """What a case did on a simulated GPU. The times and losses in it mean nothing."""

    candidate: Measurement
    reference: Measurement | None = None


class MetricResult(MetricJudgement):
    """One named metric of a case, with all that a reader needs to show it."""

    value: float
    unit: str
    better: Direction | None
    kind: Kind = "amount"
    threshold: float | None = None


class CaseResult(Record):
    """One case. The figures at the top repeat what is below, for programs that want no more."""

    id: str
    outcome: Outcome
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None
    peak_memory_bytes: int | None = None
    seconds_to_first_step: float | None = None
    seconds_per_epoch: float | None = None
    cost_per_epoch: float | None = None
    verdict: Verdict | None = None
    """The worst of its metrics' verdicts. None if nothing was compared."""
    change: Change | None = None
    """In throughput, as measured."""
    adjusted_change: Change | None = None
    """The same, net of the machine's own change. Only stored comparisons have it."""
    metrics: dict[str, MetricResult] = Field(default_factory=dict)
    causes: list[Cause] = Field(default_factory=list)
    """The likeliest first."""
    changed: list[Difference] = Field(default_factory=list)
    """What differs between the two sides, with what is closest to the cause first."""
    broken_limits: list[str] = Field(default_factory=list)
    """A sentence for each of the policy's limits that a metric is beyond."""
    error: str | None = None
    """Why the case failed, if it was not for its verdict, or why it was not run."""
    too_large: bool = False
    """Whether it was not run because it can't fit."""
    diverged: bool = False
    """Whether the error is a loss that is not finite."""
    slowest_rank: int | None = None
    slowest_host: str | None = None
    traces: list[str] = Field(default_factory=list)
    """The slowest rank's trace on each side, where it was saved."""
    command: list[str] = Field(default_factory=list)
    """The words that run only this case. A mode's flag would follow the first two."""
    policy: Policy = Policy()
    """The thresholds, limits and waiver that applied."""
    comparison: Comparison | None = None
    measurement: Measurement | None = None
    simulated: bool = False
    """Whether it ran on a simulated GPU. It then has no speed and no measurement."""
    simulation: Simulation | None = None
    count: Count | None = None
    """Under `--hw-count`, in place of a measurement."""
    prediction: Prediction | None = None
    """For the card that it was counted on."""
    priced_cards: list[Prediction] = Field(default_factory=list)
    """The same work on each card that `--hw-price` names."""

    @property
    def observation(self) -> Observation | None:
        """What it ran on and with, whether it was timed, counted or only simulated."""
        return self.simulation.candidate if self.simulation else self.measurement or self.count

    @property
    def further_metrics(self) -> dict[str, MetricResult]:
        """The metrics that are not also among the figures at the top."""
        return {name: x for name, x in self.metrics.items() if name not in TOP_METRICS}

    @classmethod
    def of(
        cls,
        measurement: Measurement,
        policy: Policy,
        comparison: Comparison | None = None,
        outcome: Outcome = "passed",
    ) -> "CaseResult":
        judgement = comparison.judgement if comparison else None
        profile = measurement.profile if measurement.settings.world_size > 1 else None
        return cls(
            metrics=metric_results(observed(measurement), judgement, policy),
            slowest_rank=profile.slowest_rank if profile else None,
            slowest_host=profile.ranks[profile.slowest_rank].host if profile else None,
            id=measurement.key.id,
            outcome=outcome,
            samples_per_second=measurement.samples_per_second,
            tokens_per_second=measurement.tokens_per_second,
            mfu=measurement.mfu,
            peak_memory_bytes=measurement.peak_memory_bytes,
            seconds_to_first_step=measurement.seconds_to_first_step,
            seconds_per_epoch=measurement.seconds_per_epoch,
            cost_per_epoch=measurement.cost_per_epoch,
            verdict=judgement.verdict if judgement else None,
            change=judgement.change if judgement else None,
            adjusted_change=judgement.adjusted_change if judgement else None,
            policy=policy,
            comparison=comparison,
            measurement=measurement,
        )


def metric_results(
    found: dict[str, Observed], judgement: Judgement | None, policy: Policy
) -> dict[str, MetricResult]:
    judged = judgement.metrics if judgement else {}
    return {
        name: MetricResult(
            **dict(judged.get(name, {})),
            value=each.value,
            unit=each.metric.unit,
            better=each.metric.better,
            kind=each.metric.kind,
            threshold=policy.threshold_of(each.metric),
        )
        for name, each in found.items()
    }


class Shard(Record):
    """Which part of a run's cases a file holds."""

    index: PositiveInt
    count: int = Field(gt=0, lt=10_000)


class Edit(Record):
    """A change since another ref by which a pull request could pass itself."""

    kind: Literal["baseline", "threshold", "removed"]
    subject: str
    """A case's id, or a baseline's path."""
    detail: str


class Results(Record):
    """One run's cases, and what failed the run as a whole."""

    format: Literal[1, 2, 3]
    created_at: AwareDatetime
    baseline_dir: str | None = None
    """The run's baseline folder, if it is inside the project: from the project's root."""
    errors: list[str] = Field(default_factory=list)
    """What failed the run as a whole, such as hardware that was asked for and is absent."""
    shard: Shard | None = None
    edits: list[Edit] = Field(default_factory=list)
    """What was changed in the gate itself, and the cases that were lost."""
    edits_approved: bool = False
    ref_has_no_benchmark: bool = False
    """Whether these are a project's first benchmarks, so that the run rightly compared nothing."""
    cases: list[CaseResult]

    @property
    def exit_status(self) -> int:
        """As pytest's."""
        failed = any(case.outcome == "failed" for case in self.cases)
        return 1 if failed or (self.edits and not self.edits_approved) else 4 if self.errors else 0


def is_named(case_id: str, name: str) -> bool:
    """Whether a name is a case's id, perhaps without its folders, its file or its parameters."""
    return any(
        whole == name or whole.endswith((f"/{name}", f"::{name}"))
        for whole in (case_id, case_id.partition("[")[0])
    )
