"""Choosing what to profile of a case, and adding the profiles to its measurements."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_hwbench.diagnosis import causes as diagnosis
from pytest_hwbench.diagnosis.timeline import Timeline
from pytest_hwbench.engine.jobs import WatchedJobs
from pytest_hwbench.engine.profiling import job_profile, profile_steps
from pytest_hwbench.engine.rounds import Rounds
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.results import Comparison
from pytest_hwbench.registry.metrics import FIRST_STEP
from pytest_hwbench.workspace.hunks import hunk
from pytest_hwbench.workspace.side import Side


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """The profiles that a case needs."""

    steps: bool
    first_step: int | None = None
    job: bool = False
    start_up_only: bool = False
    regressed: bool = False

    @classmethod
    def for_regression(
        cls, candidate: Measurement, comparison: Comparison, *, steps: bool
    ) -> "Wanted":
        """`steps` is whether the timed steps are to be profiled in any case."""
        judgement, reference = comparison.judgement, comparison.reference
        slow = diagnosis.slow_job_metric(judgement)
        timeline = reference and Timeline.of(reference, candidate)
        late = timeline.slow_step() if timeline and slow and slow != FIRST_STEP else None
        return cls(
            steps=steps or bool(late or diagnosis.memory_gained(judgement)),
            first_step=late,
            regressed=True,
            job=bool(slow),
            start_up_only=slow == FIRST_STEP,
        )


@dataclass(frozen=True)
class Profiler:
    """Profiles a case's sides."""

    rounds: Rounds
    jobs: WatchedJobs | None
    hosts: Sequence[str]

    def run(
        self, measured: list[Measurement], wanted: Wanted, traces: Path | None
    ) -> tuple[list[Measurement], list[str]]:
        """Add profiles, and return the traces' files, whose names start as `traces` does.

        The timed results stand if this fails.
        """
        found: list[dict[str, object]] = [{} for _ in measured]
        files = []
        try:
            if wanted.job and self.jobs:
                launches = self.jobs.sample(start_up_only=wanted.start_up_only)
                for fields, launch in zip(found, launches, strict=False):
                    fields["job_profile"] = job_profile(launch, self.hosts)
            if traces and wanted.steps:
                traces.parent.mkdir(parents=True, exist_ok=True)
            for index, side in enumerate(self.rounds.sides if wanted.steps else ()):
                trace = f"{traces}.{('candidate', 'reference')[index]}" if traces else None
                found[index]["profile"] = profile = profile_steps(
                    self.rounds,
                    side,
                    self.hosts,
                    trace,
                    first_step=wanted.first_step,
                )
                files += [f"{trace}.rank{profile.slowest_rank}.json.gz"] * bool(trace)
        except (HwbenchError, OSError) as error:
            found = [fields | {"profile_error": str(error)} for fields in found]
        pairs = zip(measured, found, strict=True)
        return [side.model_copy(update=fields) for side, fields in pairs], files


def with_hunks(comparison: Comparison, sides: Sequence[Side]) -> Comparison:
    """Give each named line the part of the diff that touches it, if the other side is a ref."""
    if len(sides) < 2 or sides[1].interpreter.ref is None:
        return comparison
    ours = sides[0].interpreter
    old, new = sides[1].interpreter.ref.export, ours.ref.export if ours.ref else ours.project
    culprits = [
        x.model_copy(update={"diff": hunk(old, new, [x.source, *x.callers])})
        for x in comparison.judgement.culprits
    ]
    judgement = comparison.judgement.model_copy(update={"culprits": culprits})
    return comparison.model_copy(update={"judgement": judgement})
