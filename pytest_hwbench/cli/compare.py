"""Judge saved results, as the plugin would."""

import argparse
import shlex
from collections.abc import Callable
from pathlib import Path

from pytest_hwbench import values
from pytest_hwbench.cli.arguments import checked
from pytest_hwbench.cli.outputs import finishing, is_among
from pytest_hwbench.errors import HwbenchError, unknown
from pytest_hwbench.options import EVERY_CASE
from pytest_hwbench.planning.prediction import with_predictions
from pytest_hwbench.records.baselines import BaselineStore, read_observations
from pytest_hwbench.records.counts import Count
from pytest_hwbench.records.files import (
    FORMAT,
    check_output,
    read_record,
    unknown_fields,
    write_record,
)
from pytest_hwbench.records.judgement import Judgement, Policy
from pytest_hwbench.records.measurement import Key, Measurement, Observation
from pytest_hwbench.records.metrics import observed
from pytest_hwbench.records.results import CaseResult, Comparison, Results, is_named
from pytest_hwbench.reports.terminal import results_report
from pytest_hwbench.verdict import counts, judge
from pytest_hwbench.verdict.runs import NOTHING_COMPARED, compared_nothing

Stored = Callable[[Key], tuple[Observation | None, list[Key]]]
"""From a key to what is stored for it, and to all the keys that its case has."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "reference",
        type=Path,
        nargs="?",
        metavar="A",
        help="results, a baseline or a folder of baselines (default: what B was compared with)",
    )
    parser.add_argument("results", type=Path, metavar="B", help="the results to judge")
    rules = parser.add_argument_group("rules", "Each defaults to what B's run used.")

    def rule(name: str, **how: object) -> None:
        rules.add_argument(f"--hw-{name}", f"--{name}", dest=name.replace("-", "_"), **how)  # type: ignore[arg-type]

    repeated = {"action": "append", "default": []}
    rule("threshold", type=checked(values.threshold), metavar="[NAME=]PERCENT", **repeated)
    rule("limit", type=checked(values.limit), metavar="NAME>=VALUE", **repeated)
    for name in ("memory-threshold", "max-slowdown"):
        rule(name, type=checked(values.fraction), metavar="PERCENT")
    rule("profile", choices=["pr", "nightly"])
    rule("fail-inconclusive", action="store_true")
    rule("allow-no-baseline", action="store_true")
    rule("accept", metavar="CASE", help="waive a paired failure", **repeated)
    parser.add_argument("--hw-json", "--json", type=Path, metavar="PATH", help="write the verdicts")
    parser.add_argument("-v", "--verbose", action="store_true", help="print every detail")


def run(arguments: argparse.Namespace) -> int:
    if output := arguments.hw_json:
        if arguments.reference and is_among(output, [arguments.reference]):
            raise HwbenchError(
                f"--json {output} would overwrite what the results are compared with"
            )
        check_output(output, "results")
    results = read_record(arguments.results, Results)
    lookup = _lookup(arguments.reference) if arguments.reference else None
    cases = [_judge(case, lookup, arguments) for case in results.cases]
    had = sorted({name for case in cases for name in case.metrics})
    for name, *_ in [*arguments.threshold, *arguments.limit]:
        if name and name not in had:
            raise unknown("metric", name, had)
    errors = [error for error in results.errors if error != NOTHING_COMPARED]
    first = results.ref_has_no_benchmark and lookup is None
    if not errors and not first and compared_nothing(cases):
        errors.append(NOTHING_COMPARED)
    results = results.model_copy(update={"format": FORMAT, "cases": cases, "errors": errors})

    def accept(case: CaseResult) -> str:
        command = ["hwbench", "accept", str(arguments.results), "-k", case.id, "--reason"]
        return f"{shlex.join(command)} TEXT"

    if output:
        with finishing():
            write_record(output, results)
    print(results_report(results, accept, verbose=arguments.verbose))
    return results.exit_status


def _judge(case: CaseResult, stored: Stored | None, arguments: argparse.Namespace) -> CaseResult:
    measurement, before = case.measurement, case.comparison
    side = measurement or case.count
    if side is None or case.error or (measurement and measurement.oversubscribed):
        diverged = case.diverged and not case.simulated
        return case.model_copy(update={"verdict": "regressed"}) if diverged else case
    policy = _policy(
        case, arguments, paired=not stored and bool(before and before.method != "stored")
    )
    if stored and not _was_compared_with(stored(side.key)[0], before):
        comparison = _against_stored(side, stored, policy)
    elif before is None:
        raise HwbenchError(
            f"{arguments.results} is not from a comparing run: name what to compare it with, "
            "as in `hwbench compare A B`"
        )
    else:
        comparison = _again(side, before, policy)
    if isinstance(side, Count):
        timed = case.prediction.timed_seconds if case.prediction else None
        result = with_predictions(counts.conclude(side, comparison, policy), timed_seconds=timed)
        result = result.model_copy(update={"priced_cards": case.priced_cards})
    else:
        _check_metrics_are_known(case, side)
        result = judge.conclude(side, comparison, policy)
    return result.model_copy(
        update=unknown_fields(case) | {"traces": case.traces, "command": case.command}
    )


def _was_compared_with(baseline: Observation | None, before: Comparison | None) -> bool:
    """If so, what the run learnt from the baseline's commit and of its machine still holds."""
    reference = before.reference if before and before.method == "stored" else None
    return bool(baseline and reference and baseline.recorded_at == reference.recorded_at)


def _check_metrics_are_known(case: CaseResult, measurement: Measurement) -> None:
    kinds = {name: each.metric.kind for name, each in observed(measurement).items()}
    for name, metric in case.metrics.items():
        if metric.threshold is not None and metric.kind not in ("rate", kinds.get(name)):
            raise HwbenchError(
                f"{case.id} has the metric {name}: install the package that declares it"
            )


def _policy(case: CaseResult, arguments: argparse.Namespace, *, paired: bool) -> Policy:
    named = any(name == EVERY_CASE or is_named(case.id, name) for name in arguments.accept)
    thresholds = dict(arguments.threshold)
    rules = vars(arguments) | {
        "threshold": thresholds.pop(None, None),
        "thresholds": case.policy.thresholds | thresholds,
        "limits": [*case.policy.limits, *map(str, arguments.limit)],
    }
    given = {name: value for name in Policy.model_fields if (value := rules.get(name))}
    return case.policy.model_copy(
        update=given | {"waived": paired and (named or case.policy.waived)}
    )


def _again(side: Measurement | Count, before: Comparison, policy: Policy) -> Comparison:
    """The same two sides, under other rules."""
    how, rerun = (policy, before.method, before.against), before.rerun
    if rerun:
        paired = judge.compare(rerun.reference, rerun.candidate, policy, rerun.method, "")
        rerun = rerun.model_copy(
            update={"judgement": _with_kept(paired.judgement, rerun.judgement)}
        )
    if isinstance(side, Count) and before.reference_count:
        comparison = counts.compare(before.reference_count, side, *how)
    elif isinstance(side, Measurement) and before.reference:
        comparison = judge.compare(before.reference, side, *how, rerun)
    else:
        return before
    kept = {name: getattr(before, name) for name in ("source", "edited", "no_rerun")}
    judgement = _with_kept(comparison.judgement, before.judgement)
    return comparison.model_copy(update=unknown_fields(before) | kept | {"judgement": judgement})


def _with_kept(judgement: Judgement, before: Judgement) -> Judgement:
    """With what only the run itself could see: the sources' files, and the machine's past."""
    known = {(each.source.file, each.source.line): each for each in before.culprits}
    culprits = []
    for culprit in judgement.culprits:
        old = known.get((culprit.source.file, culprit.source.line), culprit)
        culprits.append(culprit.model_copy(update={"source": old.source, "diff": old.diff}))
    kept = {"culprits": culprits, "machine": before.machine}
    return judgement.model_copy(update=unknown_fields(before) | kept)


def _against_stored(side: Measurement | Count, stored: Stored, policy: Policy) -> Comparison:
    baseline, others = stored(side.key)
    if isinstance(side, Count):
        count = baseline if isinstance(baseline, Count) else None
        return counts.compare_stored(count, side, policy, others)
    measurement = baseline if isinstance(baseline, Measurement) else None
    return judge.compare_stored(measurement, side, policy, others)


def _lookup(path: Path) -> Stored:
    if path.is_dir():
        store = BaselineStore(path)
        return lambda key: (store.load(key) or store.load_count(key), store.keys_of(key.id))
    found = {each.key: each for each in read_observations(path)}
    return lambda key: (found.get(key), [other for other in found if other.id == key.id])
