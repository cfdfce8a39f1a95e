"""What a `--compare-ref` run must know beyond its verdicts: what it did not compare."""

import ast
from dataclasses import dataclass, field
from pathlib import Path

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.plugin import audit
from pytest_hwbench.records.results import Edit
from pytest_hwbench.workspace import requirements


@dataclass
class Review:
    """The findings of a look at the other ref as a whole."""

    edits: list[Edit] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    ref_has_no_benchmark: bool = False


def review(run: audit.FinishedRun) -> Review:
    options, ref, cases, muted = run.options, run.options.compare_ref, run.cases, run.muted
    # To `hwbench run`, any script is a benchmark.
    if not options.script and not has_benchmark(run.repository.checkout.folder):
        if not any(case.verdict == "new" for case in cases):
            return Review()
        remark = f"hwbench: {ref} has no benchmark yet, so every case is new and none was compared"
        return Review(remarks=[remark], ref_has_no_benchmark=True)
    found = Review(remarks=[f"{name} was not compared: {why}" for name, why in muted.items()])
    doubts = [] if options.compare_python else _shared_stack(run)
    # These choose cases by the last run's failures, which the ref's pytest doesn't have.
    rerun = any(run.config.getoption(name, False) for name in ("lf", "stepwise"))
    if not (options.script or rerun):
        try:
            found.edits = audit.lost_cases(run)
        except HwbenchError as error:
            doubts.append(f"can't tell whether a case of {ref} was lost: {error}")
    if options.approve_edits:
        found.remarks += doubts
    else:
        found.errors = [
            f"{doubt}\nTo pass all the same, add --hw-approve-edits." for doubt in doubts
        ]
    return found


def has_benchmark(folder: Path) -> bool:
    """Whether any function takes the `hwbench` fixture.

    The files are read and not collected, since a project's other tests may need libraries that a
    machine for benchmarks lacks.
    """
    for path in folder.rglob("*.py"):
        if path.is_file() and b"hwbench" in (source := path.read_bytes()):
            try:
                nodes = ast.walk(ast.parse(source))
            except (SyntaxError, ValueError):
                return True
            if any(isinstance(node, ast.arg) and node.arg == "hwbench" for node in nodes):
                return True
    return False


def _shared_stack(run: audit.FinishedRun) -> list[str]:
    tree, root, ref = run.repository.revision.tree, run.options.root, run.options.compare_ref
    paired = [case for case in run.cases if case.comparison and case.comparison.reference]
    files = {(root / case.id.partition("::")[0]).resolve() for case in paired}
    folders = {x for file in files if tree in file.parents for x in file.relative_to(tree).parents}
    if not (changes := list(requirements.changes(tree, run.repository.checkout.folder, folders))):
        return []
    return [
        f"both sides ran on one environment, so this was not measured: {'; '.join(changes)}.\n"
        f"Install each side's requirements in an environment of its own, and name that of {ref} "
        "with --compare-python."
    ]
