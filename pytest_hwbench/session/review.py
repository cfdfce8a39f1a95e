"""What a look at the other ref as a whole finds, beyond the cases' verdicts."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.options import Options
from pytest_hwbench.records.baselines import (
    Baseline,
    CountBaseline,
    read_baseline,
    summary_of_count,
)
from pytest_hwbench.records.results import CaseResult, Edit
from pytest_hwbench.session.resources import Repository
from pytest_hwbench.workspace import requirements


@dataclass
class Review:
    """The findings of a look at the other ref as a whole."""

    edits: list[Edit] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    ref_has_no_benchmark: bool = False

    def with_doubts(self, doubts: list[str], options: Options) -> "Review":
        """They fail the run, unless a maintainer has approved it."""
        if options.approve_edits:
            return replace(self, remarks=[*self.remarks, *doubts])
        errors = [f"{doubt}\nTo pass all the same, add --hw-approve-edits." for doubt in doubts]
        return replace(self, errors=[*self.errors, *errors])


def shared_stack(options: Options, repository: Repository, cases: list[CaseResult]) -> list[str]:
    """Describe a change of requirements that went unmeasured."""
    if repository.other_python:
        return []
    tree, root, ref = repository.revision.tree, options.root, options.compare_ref
    paired = [case for case in cases if case.comparison and case.comparison.reference]
    files = {(root / case.id.partition("::")[0]).resolve() for case in paired}
    folders = {x for file in files if tree in file.parents for x in file.relative_to(tree).parents}
    if not (changes := list(requirements.changes(tree, repository.checkout.folder, folders))):
        return []
    return [
        f"both sides ran on one environment, so this was not measured: {'; '.join(changes)}.\n"
        f"Install each side's requirements in an environment of its own, and name that of {ref} "
        "with --compare-python, or name its releases with --compare-package."
    ]


def baseline_edits(options: Options, repository: Repository) -> Iterator[Edit]:
    new_folder, root = options.baseline_dir, options.root
    old_folder = repository.checkout.moved(new_folder)
    names = {x.relative_to(y) for y in (old_folder, new_folder) for x in y.glob("*/*.json")}
    for name in sorted(names):
        old, new = _read(old_folder / name), _read(new_folder / name)
        if old != new:
            reason = f" ({new.reason})" if new and not isinstance(new, bytes) and new.reason else ""
            yield Edit(
                kind="baseline",
                subject=os.path.relpath(new_folder / name, root),
                detail=f"{_describe(old)} -> {_describe(new)}{reason}",
            )


def _read(path: Path) -> Baseline | CountBaseline | bytes | None:
    if not path.is_file():
        return None
    try:
        return read_baseline(path)
    except HwbenchError:
        with path.open("rb") as file:
            return file.read(2**20)


def _describe(baseline: Baseline | CountBaseline | bytes | None) -> str:
    if isinstance(baseline, Baseline):  # Not its summary, which anyone can write.
        return f"{baseline.measurement.samples_per_second:,.2f} samples/s"
    if isinstance(baseline, CountBaseline):
        return summary_of_count(baseline.count)
    return "none" if baseline is None else "a damaged file"
