"""The cases that the latest nights did not measure, of which a trend says nothing."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from pytest_hwbench.history.archive import Archive
from pytest_hwbench.history.outline import MissingResult, NightlyResult
from pytest_hwbench.records.measurement import Key

MAX_AGE = timedelta(days=7)
SAME_NIGHT = timedelta(hours=12)


@dataclass(frozen=True)
class Gap:
    """A case that has failed since its last measurement, or has had none for too long."""

    id: str
    key: Key | None
    """None if it was never measured."""
    kind: Literal["failing", "overdue", "never-run"]
    """`never-run` is a case that is too new to be overdue, can't fit, or was only simulated."""
    since: datetime
    """Its last measurement, or else the first run that had it."""
    days: int
    """From then to the newest run."""
    reason: str | None
    """What the latest run that had it said."""
    failed_at: datetime | None = None

    @property
    def fails(self) -> bool:
        return self.kind != "never-run"


def gaps(archive: Archive, latest: list[NightlyResult]) -> list[Gap]:
    """`latest` has the last night of each series."""
    by_id: defaultdict[str, list[NightlyResult]] = defaultdict(list)
    for night in latest:
        by_id[night.key.id].append(night)
    later: defaultdict[Key, list[MissingResult]] = defaultdict(list)
    unmatched: defaultdict[tuple[str, str | None], list[MissingResult]] = defaultdict(list)
    for run in sorted(archive.runs, key=lambda run: run.created_at):
        for miss in run.misses:
            owners = _owners(miss, by_id[miss.id])
            if not owners:
                unmatched[miss.id, miss.cpu].append(miss)
            for night in owners:
                if miss.at > night.recorded_at:
                    later[night.key].append(miss)

    found = []
    for night in latest:
        found.append(_gap(night.key.id, night.key, night.recorded_at, later[night.key], archive))
    for (case_id, _), misses in unmatched.items():
        found.append(_gap(case_id, None, misses[0].at, misses, archive))
    return sorted(filter(None, found), key=lambda gap: (gap.kind, gap.id))


def _owners(miss: MissingResult, nights: list[NightlyResult]) -> list[NightlyResult]:
    """The series that a result without a measurement may belong to, by their last nights."""
    if miss.key:
        return [night for night in nights if night.key == miss.key]
    if miss.kind != "simulated":  # A simulation's host says nothing of whose place it took.
        nights = [night for night in nights if miss.cpu in (None, night.key.hardware.cpu)]
    nights = [night for night in nights if night.key.conditions in miss.conditions] or nights
    # A series that was measured on the same night is another machine's, unless there is no other.
    others = [night for night in nights if not _just_before(night.recorded_at, miss.at)]
    return others or nights


def _just_before(first: datetime, second: datetime) -> bool:
    return timedelta() <= second - first < SAME_NIGHT


def _gap(
    case_id: str, key: Key | None, since: datetime, misses: list[MissingResult], archive: Archive
) -> Gap | None:
    age = archive.newest - since
    failures = [miss for miss in misses if miss.kind == "failed"]
    if failures:
        return Gap(case_id, key, "failing", since, age.days, failures[-1].reason, failures[-1].at)
    reason = misses[-1].reason if misses else None
    could_run = key or any(x.kind == "not-run" for x in misses)
    if age > MAX_AGE and could_run:
        return Gap(case_id, key, "overdue", since, age.days, reason)
    if key:
        return None
    return Gap(case_id, key, "never-run", since, age.days, reason)
