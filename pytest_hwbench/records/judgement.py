"""The rules that a comparison was held to, and what came of it."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveInt

from pytest_hwbench import values
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.records.base import Record
from pytest_hwbench.records.profile import Line
from pytest_hwbench.registry.metrics import PEAK_MEMORY, THROUGHPUT, Metric

Verdict = Literal[
    "unchanged",
    "improved",
    "regressed",
    "machine-slower",
    "inconclusive",
    "work-changed",
    "no-baseline",
    "new",
]
Outcome = Literal["passed", "warned", "failed", "not-run"]
Method = Literal["stored", "paired-steps", "paired-launches"]
Fraction = Annotated[float, Field(gt=0, lt=1)]


def _checked_limit(text: str) -> str:
    try:
        return str(values.limit(text))
    except HwbenchError as error:
        raise ValueError(str(error)) from None


class Policy(Record):
    """The rules that a case is held to."""

    threshold: Fraction = 0.05
    memory_threshold: Fraction = 0.10
    max_slowdown: Fraction = 0.25
    profile: Literal["pr", "nightly"] = "pr"
    fail_inconclusive: bool = False
    allow_no_baseline: bool = False
    waived: bool = False
    expects_other_work: bool = False
    """Whether two commands are compared, so that only their speeds are gated."""
    launches: PositiveInt | None = None
    """How many launches were taken, if that was fixed in advance."""
    thresholds: dict[str, Annotated[float, Field(ge=0, le=10)]] = Field(default_factory=dict)
    """By a metric's name, in place of its default."""
    limits: list[Annotated[str, AfterValidator(_checked_limit)]] = Field(default_factory=list)
    """Absolute floors and ceilings, such as `tokens_per_second>=5000`."""

    def threshold_of(self, metric: Metric) -> float | None:
        """None if the metric is only shown."""
        if metric.name in self.thresholds:
            return self.thresholds[metric.name]
        if metric.name == PEAK_MEMORY:
            return self.memory_threshold
        return self.threshold if metric.threshold == "throughput" else metric.threshold

    def resolved(self, metrics: Iterable[Metric]) -> "Policy":
        """Move named thresholds to their own fields. A case's rates share the strictest."""
        named = dict(self.thresholds)
        own = named.pop(THROUGHPUT, self.threshold)
        rates = [named.pop(x.name) for x in metrics if x.kind == "rate" and x.name in named]
        update = {
            "threshold": min([own, *rates]),
            "memory_threshold": named.pop(PEAK_MEMORY, self.memory_threshold),
        }
        return self.model_copy(update={**update, "thresholds": named})


class Change(Record):
    """A relative change in a value, with its interval. For throughput, -0.08 is 8% slower."""

    estimate: float
    low: float
    high: float


class MetricJudgement(Record):
    """What came of comparing one metric."""

    verdict: Verdict | None = None
    """None if it is only shown."""
    change: Change | None = None
    adjusted_change: Change | None = None
    reference: float | None = None
    """The other side's value."""
    remark: str | None = None
    """Why it is not gated, or why it passes though its change is past its threshold."""
    is_sure: bool = False
    """Whether it would have regressed, had a second launch shown the same."""


class Parts(Record):
    """A change in throughput since a baseline, by what caused it."""

    code: Change
    libraries: Change | None = None
    """None if their versions are the same."""
    machine: Change | None = None
    """None if the probes can't tell it from the libraries' part, which then includes it."""


class MachineState(Record):
    """How a machine's speed compares with that of its own earlier runs."""

    standing: Literal["unknown", "usual", "outside", "persists", "fault"]
    evidence: str


class Package(Record):
    """An installed library, with its version on each side."""

    name: str
    before: str | None = None
    after: str | None = None

    def __str__(self) -> str:
        versions = dict.fromkeys(filter(None, [self.before, self.after]))
        return f"{self.name} {' -> '.join(versions)}".rstrip()


class Culprit(Record):
    """A line that a regression was traced to."""

    source: Line
    package: Package | None = None
    """None for the project's own code."""
    seconds: float | None = None
    """The time that it added: to the job or, if its cost says so, to a step."""
    cost: str
    """What it cost before and after, in words."""
    callers: list[Line] = Field(default_factory=list)
    """Innermost first."""
    diff: str | None = None
    """The hunk that touches its function or, failing that, a caller."""

    def __str__(self) -> str:
        return f"{f'{self.package}, ' if self.package else ''}{self.source}: {self.cost}"


class Judgement(Record):
    """What came of comparing a case. The changes at the top are throughput's."""

    verdict: Verdict
    change: Change | None = None
    adjusted_change: Change | None = None
    """With the machine's own change taken out, as the probes or a rerun show it."""
    parts: Parts | None = None
    """Known if the baseline's commit was run again."""
    machine: MachineState | None = None
    metrics: dict[str, MetricJudgement] = Field(default_factory=dict)
    probe_changes: dict[str, float] = Field(default_factory=dict)
    """The relative change in each probe's speed."""
    probe_weights: dict[str, float] = Field(default_factory=dict)
    """How much each probe counted toward the machine's change."""
    findings: list[str] = Field(default_factory=list)
    """What decided the verdict, other than speed."""
    warnings: list[str] = Field(default_factory=list)
    """What keeps a case that does not fail from passing without a word."""
    unconfirmed: list[str] = Field(default_factory=list)
    """The metrics and checks that would decide the case, if a further launch showed the same."""
    ungated: list[str] = Field(default_factory=list)
    """What the baseline's release measured in another way, and so is only shown."""
    notes: list[str] = Field(default_factory=list)
    culprits: list[Culprit] = Field(default_factory=list)
    causes: list[str] = Field(default_factory=list)
    """What else says why it is slower, the likeliest first."""
