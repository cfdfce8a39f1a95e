"""What a `--compare-ref` run must know beyond its verdicts: what it did not compare."""

import ast
from pathlib import Path

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.plugin import audit
from pytest_hwbench.session.review import Review, shared_stack


def review(run: audit.FinishedRun) -> Review:
    options, ref, cases, muted = run.options, run.options.compare_ref, run.cases, run.muted
    if not has_benchmark(run.repository.checkout.folder):
        if not any(case.verdict == "new" for case in cases):
            return Review()
        remark = f"hwbench: {ref} has no benchmark yet, so every case is new and none was compared"
        return Review(remarks=[remark], ref_has_no_benchmark=True)
    found = Review(remarks=[f"{name} was not compared: {why}" for name, why in muted.items()])
    doubts = shared_stack(options, run.repository, cases)
    # These choose cases by the last run's failures, which the ref's pytest doesn't have.
    rerun = any(run.config.getoption(name, False) for name in ("lf", "stepwise"))
    if not rerun:
        try:
            found.edits = audit.lost_cases(run)
        except HwbenchError as error:
            doubts.append(f"can't tell whether a case of {ref} was lost: {error}")
    return found.with_doubts(doubts, options)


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
