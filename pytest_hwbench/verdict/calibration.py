"""Error rates from trials in which the truth is known."""

import math
from dataclasses import dataclass

from pytest_hwbench.records.measurement import Launch, Measurement
from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.values import MAX_LAUNCHES
from pytest_hwbench.verdict import sharing
from pytest_hwbench.verdict.judge import judge
from pytest_hwbench.verdict.peers import Peer

_DETECTION_RATE = 0.9
_STEP = 0.0025


@dataclass(frozen=True)
class Trial:
    """One run in which the truth is known."""

    case: CaseResult
    seconds: float

    @property
    def sides(self) -> tuple[Measurement, Measurement]:
        comparison, measurement = self.case.comparison, self.case.measurement
        if not (comparison and comparison.reference and measurement):
            raise ValueError(f"{self.case.id} was not compared")
        return comparison.reference, measurement

    def fails_by(self, peer: Peer, threshold: float) -> bool:
        """Peers run one side after the other, so they get launches that followed each other."""
        reference, candidate = self.sides
        return peer.fails(reference.launches[-4:][:2], candidate.launches[-2:], threshold)

    def would_catch(self, slowdown: float) -> bool:
        """Whether longer steps would be `regressed` by the last look, with this trial's noise.

        The launches are repeated up to the limit. That keeps the error of this trial's estimate,
        which a longer run would shrink, so the answer leans toward no.
        """
        reference, candidate = sharing.sides(*self.sides) or self.sides
        method = self.case.comparison.method if self.case.comparison else "stored"
        slower = _repeated(candidate, [_slowed(launch, slowdown) for launch in candidate.launches])
        if method != "stored":
            reference = _repeated(reference, reference.launches)
        policy = self.case.policy.model_copy(update={"launches": None})
        return judge(reference, slower, method, policy).verdict == "regressed"


@dataclass(frozen=True)
class Series:
    """The trials of one mode, with and without a planted slowdown."""

    mode: str
    slowdown: float
    unchanged: list[Trial]
    slowed: list[Trial]

    @property
    def threshold(self) -> float:
        return self.unchanged[0].case.policy.threshold

    def smallest_detectable(self) -> float | None:
        """The least added step time, up to 100%, that nine trials in ten would have caught."""
        needed = math.ceil(_DETECTION_RATE * len(self.unchanged))
        for multiple in range(round(self.threshold / _STEP), round(1 / _STEP) + 1):
            if sum(trial.would_catch(multiple * _STEP) for trial in self.unchanged) >= needed:
                return multiple * _STEP
        return None


def _repeated(measurement: Measurement, launches: list[Launch]) -> Measurement:
    many = launches * (MAX_LAUNCHES // len(launches))
    shared = many if measurement.launches == measurement.shared_launches else []
    return measurement.model_copy(update={"launches": many, "shared_launches": shared})


def _slowed(launch: Launch, slowdown: float) -> Launch:
    seconds = [step * (1 + slowdown) for step in launch.step_seconds]
    return launch.model_copy(update={"step_seconds": seconds})
