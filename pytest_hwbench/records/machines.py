"""How fast the probes found a machine in its earlier runs."""

from typing import Literal

from pydantic import AwareDatetime

from pytest_hwbench.records.base import Record


class MachineRun(Record):
    """One run's probes. A speed is the weighted mean of their log speeds."""

    at: AwareDatetime
    slowest: float
    typical: float
    """Among the run's cases."""
    is_usual: bool = True
    """If not, the machine was at fault, and the run does not widen its range."""


class MachinePast(Record):
    """The runs of one machine whose probes ran under the same conditions, oldest first."""

    format: Literal[3]
    runs: list[MachineRun]
