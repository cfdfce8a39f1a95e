"""What the engine is asked to do."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_hwbench.engine.machine_log import MachineLog
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.records.judgement import Judgement, Policy
from pytest_hwbench.records.results import Comparison, Source
from pytest_hwbench.workspace.side import Side

BUDGET_SECONDS = {"small": 120.0, "full": 900.0}


@dataclass(frozen=True, kw_only=True)
class Request:
    """One case, how to measure it, and the rules that it is held to."""

    id: str
    side: Side
    policy: Policy = field(default_factory=Policy)
    required_metrics: tuple[str, ...] = ()
    """The case fails if it lacks one of these."""
    commit: str | None = None
    prices: Mapping[str, float] = field(default_factory=dict)
    """Dollars per device-hour, as `--hw-price` gives them."""
    baseline_dir: Path | None = None
    """Where a count looks for timed results to check its prediction against."""
    memory_gib: int | None = None
    """On a smaller device, the case is not run."""
    budget_seconds: float | None = None
    steps: int | None = None
    timeout: float = 300.0
    watch_seconds: float = 0
    """How long to follow the whole job after its start-up. With 0, only steps are timed."""
    whole_launches: bool = False
    precompile: bool = False
    diagnose: bool = True
    traces: Path | None = None
    """Where to save traces. With this, the case is profiled whatever its verdict."""
    regression_traces: Path | None = None
    """Where to save them otherwise, if it is slower."""


@dataclass(frozen=True)
class NewBaseline:
    """Compare with nothing, and take enough clean launches for a baseline in this folder."""

    folder: Path


@dataclass(frozen=True)
class StoredBaseline:
    """Compare with the case's baseline in this folder."""

    folder: Path
    at_commit: "Callable[[str | None], OtherSide] | None" = None
    """It gives the case at a baseline's commit, to settle doubt, or raises to say why it can't."""
    machines: MachineLog | None = None


@dataclass(frozen=True)
class OtherSide:
    """Compare with another program, run side by side."""

    name: str
    commit: str | None
    open: Callable[[], AbstractContextManager[Side | None]]
    """It gives None if the other side has no such case."""
    source: Source | None = None

    def lacking_the_case(self) -> Comparison:
        judgement = Judgement(verdict="new", findings=[f"{self.name} has no such case"])
        return Comparison(
            method="paired-steps", against=self.name, source=self.source, judgement=judgement
        )

    @classmethod
    def like(cls, request: Request, name: str, source: Source, **changes: Any) -> "OtherSide":
        """The same files, with another `interpreter` or `job`."""
        side = replace(request.side, job=replace(request.side.job, added_work=0))
        other = replace(side, label=name, **changes)
        return cls(name, request.commit, lambda: nullcontext(other), source)


Against = NewBaseline | StoredBaseline | OtherSide | None


class NotRun(HwbenchError):
    """The case is skipped, and the results say why."""


class TooLarge(NotRun):
    """The case can't fit on this hardware, and never will."""


@dataclass(frozen=True)
class Deadline:
    """When a run starts no more cases, on the monotonic clock."""

    at: float = math.inf
    reason: str = "the time was spent"

    def check(self) -> None:
        if time.monotonic() >= self.at:
            raise NotRun(self.reason)
