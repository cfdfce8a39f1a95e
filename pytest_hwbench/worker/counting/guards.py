"""Answers that hold in any run which is worth counting, since otherwise it would have failed."""

import ast
import linecache
import math
from collections.abc import Iterator
from functools import cache

from pytest_hwbench.worker.counting.operators import Call


def usual_answer(call: Call) -> bool | None:
    """The answer to a test for NaN or infinity, or to one of torch's own assertions."""
    name, arguments = call.operator.short_name, call.arguments
    if not call.made:
        return None
    if name in ("isnan", "isinf", "isposinf", "isneginf", "_is_any_true", "_is_all_true"):
        return name == "_is_all_true"
    if name in ("eq", "ne"):
        one, other = arguments[:2]
        if one is other:
            return name == "eq"
        # `isfinite` asks the first of these. A mask may well hold minus infinity.
        if isinstance(other, float) and math.isinf(other) and (other > 0 or one.numel() == 1):
            return name == "ne"
    return None


@cache
def passing_answer(file: str, line: int) -> bool | None:
    """If a line is the test of an `assert`, or of an `if` that only raises: what lets it go on."""
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if not isinstance(node, ast.Assert | ast.If):
            continue
        passes = isinstance(node, ast.Assert)
        only_raises = isinstance(node, ast.Assert) or isinstance(node.body[-1], ast.Raise)
        if only_raises and node.test.lineno <= line <= (node.test.end_lineno or 0):
            answers = set(_answers(node.test, passes))
            return answers.pop() if len(answers) == 1 else None
    return None


def _answers(test: ast.expr, wanted: bool) -> Iterator[bool]:
    """What each term of a condition must be, for the whole to be as wanted."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _answers(test.operand, not wanted)
    elif isinstance(test, ast.BoolOp):
        for term in test.values:
            yield from _answers(term, wanted)
    else:
        yield wanted
