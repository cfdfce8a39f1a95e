"""What differs between two sides, with what is closest to the cause first."""

import difflib
import re
import shlex
from collections.abc import Iterator, Sequence

from pytest_hwbench.records.judgement import Culprit
from pytest_hwbench.records.measurement import Difference, Observation
from pytest_hwbench.records.results import CaseResult, Cause

_LIKELIEST_KINDS = ("switch", "arguments", "setting", "variable", "file", "package", "machine")
_TRAINING_PACKAGES = r"torch|lightning|transformers|accelerate|deepspeed|datasets|triton|cud|numpy"
_LEAST_WORD = 4


def with_findings(case: CaseResult) -> CaseResult:
    """The case, with the fields at its top that say why."""
    culprits = case.comparison.judgement.culprits if case.comparison else []
    causes = [
        Cause(
            file=culprit.source.file,
            line=culprit.source.line,
            function=culprit.source.function,
            package=culprit.package.name if culprit.package else None,
            seconds=culprit.seconds,
        )
        for culprit in culprits
    ]
    return case.model_copy(update={"causes": causes, "changed": changes(case)})


def changes(case: CaseResult) -> list[Difference]:
    comparison, new = case.comparison, case.observation
    old = comparison and (comparison.reference or comparison.reference_count)
    if not (comparison and old and new):
        return []
    found = [
        *new.environment.differences_since(old.environment, on_cpu=new.key.hardware.is_cpu),
        *_arguments(old, new),
        *(comparison.rerun or comparison).edited,
    ]
    if case.count:  # A count is the same on any host.
        found = [each for each in found if each.name not in ("host", "kernel")]
    culprits = comparison.judgement.culprits

    def rank(difference: Difference) -> tuple[int, int, bool]:
        is_central = re.search(_TRAINING_PACKAGES, difference.name)
        return -_tie(difference, culprits), _LIKELIEST_KINDS.index(difference.kind), not is_central

    return sorted(found, key=rank)


def _tie(difference: Difference, culprits: Sequence[Culprit]) -> int:
    """How much a difference has to do with the lines that were named."""
    lines = [line for culprit in culprits for line in [culprit.source, *culprit.callers]]
    if difference.kind == "package":
        return 3 * any(x.package and x.package.name == difference.name for x in culprits)
    if difference.kind == "file":
        return 2 * any(line.file == difference.name for line in lines)
    if difference.kind == "switch":  # It slows lines that never mention it.
        return 2
    near = _words(" ".join(f"{line.function} {line.text}" for line in lines))
    named = _words(difference.name.rpartition(" ")[2])
    return 2 * any(one.startswith(word) or word.startswith(one) for word in named for one in near)


def _words(text: str) -> set[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)
    return {word.lower() for word in words if len(word) >= _LEAST_WORD}


def _arguments(old: Observation, new: Observation) -> Iterator[Difference]:
    before, now = old.script_arguments, new.script_arguments
    if before is None or now is None:
        return
    for tag, start, end, new_start, new_end in difflib.SequenceMatcher(
        None, before, now, autojunk=False
    ).get_opcodes():
        if tag == "equal":
            continue
        flag = before[start - 1] if start else ""
        is_value = flag.startswith("-") and end - start == new_end - new_start == 1
        yield Difference(
            name=flag if is_value and not before[start].startswith("--") else "arguments",
            before=shlex.join(before[start:end]) or None,
            after=shlex.join(now[new_start:new_end]) or None,
            kind="arguments",
        )
