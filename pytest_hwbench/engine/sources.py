"""Adding to a comparison what only the two sides' files can show."""

from collections.abc import Sequence
from pathlib import Path

from pytest_hwbench.diagnosis.edits import edits
from pytest_hwbench.diagnosis.hunks import edits_first, hunk, with_text
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.records.judgement import Culprit
from pytest_hwbench.records.measurement import Difference
from pytest_hwbench.records.results import Comparison
from pytest_hwbench.worker.protocol import Ready
from pytest_hwbench.worker.reads import SUFFIXES
from pytest_hwbench.workspace.side import Side


def with_sources(
    comparison: Comparison, sides: Sequence[Side], ready: Sequence[Ready]
) -> Comparison:
    """The lists have the code under test, and then the other side, if one ran."""
    ref = sides[1].interpreter.ref if sides[1:] else None
    ours, theirs = sides[0].interpreter.files, ref and ref.export
    if comparison.source and comparison.source.packages and not ref:
        _check_packages_were_used(comparison.source.packages, ready)

    def with_diff(culprit: Culprit) -> Culprit:
        source, old, new = culprit.source, theirs, ours
        if culprit.package:
            site, *other = (each.loaded.sites.get(culprit.package.name) for each in ready)
            if site is None:
                return culprit
            old, new = Path(other[0]) if other and other[0] else None, Path(site)
            source = with_text(source, new)
        diff = hunk(old, new, [source, *culprit.callers]) if old else culprit.diff
        return culprit.model_copy(update={"source": source, "diff": diff})

    culprits = edits_first(list(map(with_diff, comparison.judgement.culprits)))
    return comparison.model_copy(
        update={
            "judgement": comparison.judgement.model_copy(update={"culprits": culprits}),
            "edited": _edited(sides[0], ready, theirs) if theirs else [],
        }
    )


def _edited(ours: Side, ready: Sequence[Ready], export: Path) -> list[Difference]:
    tree, command = ours.interpreter.files, ours.job.command
    new, old = (set(each.loaded.files) for each in ready)
    # A shell reads its script itself.
    words = [x for x in (command.words if command else []) if x.endswith(SUFFIXES)]
    paths = [Path(ours.interpreter.cwd, word).resolve() for word in words]
    named = {str(path.relative_to(tree)) for path in paths if path.is_relative_to(tree)}
    return [
        difference
        for name in sorted(new | old | named)
        # What git ignores is not in the export, and both sides read the same file.
        if not Path(name).is_absolute() and ((export / name).exists() or name not in old | named)
        for difference in edits(name, export, tree)
    ]


def _check_packages_were_used(requirements: list[str], ready: Sequence[Ready]) -> None:
    # NVIDIA's packages hold libraries that torch loads, and nothing that is imported.
    can_be_seen = not any(each.lower().startswith("nvidia") for each in requirements)
    ours, theirs = (each.loaded for each in ready)
    if can_be_seen and (ours.stack, ours.sites) == (theirs.stack, theirs.sites):
        raise HwbenchError(
            f"the job imports nothing that {' '.join(requirements)} changed, so it was compared "
            "with itself"
        )
