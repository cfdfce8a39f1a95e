"""What `hwbench health` samples, the report that it writes, and the speeds that it keeps."""

# ruff: noqa: RUF012 (pydantic copies a mutable default)

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, PositiveFloat

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.records.base import Amount, Record
from pytest_hwbench.records.baselines import file_name
from pytest_hwbench.records.files import FORMAT, read_record, write_record
from pytest_hwbench.records.judgement import Change
from pytest_hwbench.records.measurement import Telemetry

Kind = Literal["core", "accelerator", "host", "link"]
Health = Literal["healthy", "slow", "wrong", "down", "hung"]
PastSpeeds = dict[str, dict[str, list[float]]]
"""By a part's key, then by check."""

_KEPT_RUNS = 9


class Condition(Record):
    """What a device's driver knows of its health. None is "not supported"."""

    uncorrected_errors: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    xids: list[int] = []
    """The hardware's, in the last hour, if the kernel's log could be read."""
    needs_recovery: bool | None = None
    throttle_reasons: list[str] = []
    pcie_lanes: int | None = None
    most_pcie_lanes: int | None = None
    nvlinks: int | None = None
    active_nvlinks: int | None = None
    nvlink_recoveries: int | None = None
    power_limit_watts: float | None = None
    usual_power_limit_watts: float | None = None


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
    through: str | None = None
    """For a link between hosts, the device at each end, which uses the network card nearest it."""
    telemetry: Telemetry | None = None
    condition: Condition | None = None
    busy_share: Amount | None = None
    """Of the load's time, in which an accelerator had products to compute."""

    @property
    def is_device(self) -> bool:
        return self.kind in ("core", "accelerator")

    @property
    def is_link_in_host(self) -> bool:
        return self.kind == "link" and bool(self.host)

    @property
    def key(self) -> str:
        """What its past is kept under."""
        return f"{self.label}: {self.model}"

    @property
    def label(self) -> str:
        name = " <-> ".join(self.ends) or self.name
        name += f", through {self.through}" if self.through else ""
        if self.kind == "host" or not self.host:
            return name
        return f"{name} on {self.host}"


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
    next_steps: list[str] = []
    checks: dict[str, CheckResult] = {}


class HealthReport(Record):
    """The file that `hwbench health --hw-json` writes."""

    format: Literal[2, 3]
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

    format: Literal[2, 3]
    speeds: dict[str, dict[str, list[PositiveFloat]]]


class PastStore:
    """A folder with a `Past` for each host. The links between hosts have one more."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, hosts: Iterable[str]) -> PastSpeeds:
        speeds: PastSpeeds = {}
        for path in filter(Path.exists, map(self._path, hosts)):
            try:
                speeds |= read_record(path, Past).speeds
            except HwbenchError as error:
                raise HwbenchError(f"{error}\n  --forget-past replaces it.") from None
        return speeds

    def add(self, report: HealthReport, past: PastSpeeds) -> None:
        """Keep the speeds of the healthy parts of hosts in which nothing is suspected."""
        troubled = {part.host for part in report.suspects}
        by_host: defaultdict[str, PastSpeeds] = defaultdict(dict)
        for part in [*report.devices, *report.hosts, *report.links]:
            kept = dict(past.get(part.key, {}))
            if part.verdict == "healthy":
                for name, check in part.checks.items():
                    speeds = [*kept.get(name, []), check.value]
                    kept[name] = speeds[-_KEPT_RUNS:]
            by_host[part.host][part.key] = kept
        for host in by_host.keys() - troubled:
            write_record(self._path(host), Past(format=FORMAT, speeds=by_host[host]))

    def _path(self, host: str) -> Path:
        return self._folder / f"{file_name(host or 'links')}.json"
