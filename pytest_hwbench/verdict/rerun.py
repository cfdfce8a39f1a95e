"""Dividing a change since a baseline among the code, the libraries and the machine.

The baseline's commit has run beside the tree, which shows what the code did. What is left belongs
to the libraries if their versions differ, and otherwise to the machine.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from pytest_hwbench.records.judgement import Change, Judgement, Parts, Verdict
from pytest_hwbench.records.measurement import Measurement
from pytest_hwbench.records.results import Rerun
from pytest_hwbench.verdict import speed

WORST_FIRST: tuple[Verdict, ...] = ("regressed", "inconclusive", "machine-slower")
_CASES_THAT_SHOW_A_MOVE = 3


def libraries_differ(baseline: Measurement, today: Measurement) -> bool:
    """Variables and threads count as libraries do, since the user chose them."""
    differences = today.environment.differences_since(baseline.environment, on_cpu=True)
    return any(each.kind in ("package", "variable") for each in differences)


@dataclass(frozen=True)
class Settling:
    """What a rerun says of the speeds and the times in a stored comparison."""

    paired: Judgement
    has_other_libraries: bool
    probes_hold: bool
    """Whether the probes still tell the machine from the libraries."""

    @classmethod
    def of(cls, baseline: Measurement, candidate: Measurement, rerun: Rerun) -> "Settling":
        return cls(
            rerun.judgement,
            # The same commit then and now, so that a variable which the code sets is the code's.
            has_other_libraries=libraries_differ(baseline, rerun.reference),
            probes_hold=not speed.what_moves_probes(baseline, candidate),
        )

    def settled(
        self, stored: Judgement, code: Change, of_code: Verdict, threshold: float
    ) -> Judgement:
        """Both changes are of a speed. `of_code` is the paired verdict on it."""
        assert stored.change
        if not self.has_other_libraries:
            machine = _less(stored.change, code)
            is_cleared = of_code in ("unchanged", "improved")
            is_slower = is_cleared and speed.is_clearly_slower(machine, threshold)
            verdict = "machine-slower" if is_slower else of_code
            own, parts = code, Parts(code=code, machine=machine)
        else:
            net = stored.adjusted_change if self.probes_hold else None
            own = net or stored.change
            parts = Parts(
                code=code, libraries=_less(own, code), machine=net and _less(stored.change, net)
            )
            found = (each for each in WORST_FIRST if each in (stored.verdict, of_code))
            verdict = next(found, stored.verdict)
            if of_code == "regressed" and stored.verdict != "regressed":
                own = code
        return stored.model_copy(
            update={"verdict": verdict, "adjusted_change": own, "parts": parts, "notes": []}
        )


def _less(whole: Change, part: Change) -> Change:
    """What is left of a change, with the errors of both."""

    def margin(change: Change) -> float:
        return math.log1p(change.high) - math.log1p(change.estimate)

    rest = math.log1p(whole.estimate) - math.log1p(part.estimate)
    error = math.hypot(margin(whole), margin(part))
    return Change(
        estimate=math.expm1(rest), low=math.expm1(rest - error), high=math.expm1(rest + error)
    )


def probe_error(stored: Judgement, settled: Judgement) -> float | None:
    """How far the probes misjudged a case whose slowdown proved to be the machine's."""
    if settled.verdict != "machine-slower" or not (stored.adjusted_change and settled.parts):
        return None
    return stored.adjusted_change.estimate - settled.parts.code.estimate


def is_like_cleared_cases(stored: Judgement, errors: Sequence[float], threshold: float) -> bool:
    """Whether a case has lost no more than the machine's move took from earlier ones.

    `errors` are those cases' probe errors.
    """
    net, raw = stored.adjusted_change, stored.change
    if len(errors) < _CASES_THAT_SHOW_A_MOVE or stored.verdict == "regressed" or not (net and raw):
        return False
    is_slower = raw.estimate <= -threshold and not stored.unconfirmed
    return is_slower and net.estimate - median(errors) > -threshold / 2
