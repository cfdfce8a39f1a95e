"""What holds of a run as a whole, which may come in several files."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pytest_hwbench.records.files import FORMAT, unknown_fields
from pytest_hwbench.records.results import CaseResult, Results

NOTHING_COMPARED = (
    "this run was asked to compare, and it compared nothing "
    "(if every case is rightly new in a paired run, name one with --hw-accept)"
)
_JOINED = {"format", "created_at", "errors", "shard", "edits", "edits_approved", "cases"}


def compared_nothing(cases: list[CaseResult]) -> bool:
    """Whether a comparing run would be green only for want of anything to compare."""
    return not any(
        case.verdict not in (None, "no-baseline", "new")
        or case.outcome == "failed"
        or case.policy.waived
        for case in cases
    )


def commits(cases: Sequence[CaseResult]) -> list[str]:
    sides = [case.observation for case in cases]
    return sorted({side.commit for side in sides if side and side.commit})


def merged(runs: Sequence[Results]) -> Results:
    """What to report. One file is shown as it is, even if it is a shard."""
    return runs[0] if len(runs) == 1 else joined(runs)


def joined(runs: Sequence[Results]) -> Results:
    """Shards, or several machines' runs, as one whole run."""
    cases = [case for run in runs for case in run.cases]
    errors = list(dict.fromkeys(error for run in runs for error in run.errors))
    shards = {(run.shard.count, run.shard.index) for run in runs if run.shard}
    # One shard may rightly have had nothing to compare. A whole machine may not.
    if all(run.shard for run in runs) and not compared_nothing(cases):
        errors = [error for error in errors if error != NOTHING_COMPARED]
    errors += [
        f"shard {index}/{count} is missing"
        for count in sorted({count for count, _ in shards})
        for index in range(1, count + 1)
        if (count, index) not in shards
    ]
    whole = Results(
        format=FORMAT,
        created_at=max(run.created_at for run in runs),
        errors=errors,
        edits=list(dict.fromkeys(edit for run in runs for edit in run.edits)),
        edits_approved=all(run.edits_approved for run in runs if run.edits),
        cases=cases,
    )
    return Results.model_validate(dict(whole) | _carried_over(runs))


def _carried_over(runs: Sequence[Results]) -> dict[str, Any]:
    """Fields that can't be joined. Where the runs differ, their values are listed in `unmerged`."""
    values: defaultdict[str, list[Any]] = defaultdict(list)
    for run in runs:
        of_shard = {f"shard.{name}": value for name, value in unknown_fields(run.shard).items()}
        known = run.model_dump(mode="json", exclude=_JOINED, exclude_none=True)
        for name, value in (known | unknown_fields(run) | of_shard).items():
            if value not in values[name]:
                values[name].append(value)
    agreed = {name: each[0] for name, each in values.items() if len(each) == 1}
    differing = {name: each for name, each in values.items() if len(each) > 1}
    if differing and "unmerged" in values:
        differing["unmerged"] = values["unmerged"]
    return agreed | ({"unmerged": differing} if differing else {})
