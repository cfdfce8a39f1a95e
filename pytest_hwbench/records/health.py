"""What `hwbench health` samples, and the report that it writes."""

from typing import Literal

from pydantic import AwareDatetime, PositiveFloat

from pytest_hwbench.records.base import Amount, Record
from pytest_hwbench.records.judgement import Change
from pytest_hwbench.records.measurement import Telemetry

Kind = Literal["core", "accelerator", "host", "link"]
Health = Literal["healthy", "slow", "wrong", "down", "hung"]


class Part(Record):
    """A device, a host or a link."""

    kind: Kind
    host: str
    """Empty for a link between two hosts."""
    name: str
    model: str
    """Parts are like peers if this is equal."""
    uuid: str | None = None
    """An accelerator's id in its driver. Its name depends on which devices are visible."""
    ends: tuple[str, ...] = ()
    """The names of a link's two devices or hosts."""
    telemetry: Telemetry | None = None

    @property
    def key(self) -> str:
        """What its past is kept under."""
        return f"{self.label}: {self.model}"

    @property
    def label(self) -> str:
        name = " <-> ".join(self.ends) or self.name
        return name if self.kind == "host" or not self.host else f"{name} on {self.host}"


class Sampled(Part):
    """A part's speed in each round of each check, before any judging."""

    samples: dict[str, list[Amount]] = {}
    units: dict[str, str] = {}
    peaks: dict[str, Amount] = {}
    """The catalogue's, for the checks that have one."""
    software: str = ""
    wrong_answers: int = 0
    digest: int | None = None
    """Of the product that every like device must agree on."""
    error: str | None = None
    hung: bool = False


class HostSamples(Record):
    """All that one host found of itself."""

    backend: str
    simulated: bool = False
    parts: list[Sampled]


class CheckResult(Record):
    """The median speed in one check, and how it compares. A change of -0.1 is 10% slower."""

    unit: str
    value: Amount
    low: Amount
    high: Amount
    against_peers: Change | None = None
    against_past: Change | None = None
    share_of_peak: Amount | None = None
    slow: bool = False


class Judged(Part):
    """A part's verdict, with the evidence for any but `healthy`. A device is never down or hung."""

    verdict: Health
    evidence: list[str] = []
    checks: dict[str, CheckResult] = {}


class HealthReport(Record):
    """The file that `hwbench health --hw-json` writes."""

    format: Literal[2]
    created_at: AwareDatetime
    simulated: bool = False
    devices: list[Judged]
    hosts: list[Judged]
    links: list[Judged]
    link_rounds: int = 0
    """How many rounds of disjoint pairs of hosts were tested."""
    notes: list[str] = []

    @property
    def suspects(self) -> list[Judged]:
        """Links that a slow device or host explains are not suspects of their own."""
        parts = [*self.hosts, *self.devices, *self.links]
        return [part for part in parts if part.verdict != "healthy" and part.evidence]


class Past(Record):
    """One host's latest healthy speeds: by part, then by check, oldest first."""

    format: Literal[2]
    speeds: dict[str, dict[str, list[PositiveFloat]]]
