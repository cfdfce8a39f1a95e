"""The rules that a case is held to, from its marker and the run's options."""

from typing import Any

from pytest_hwbench import values
from pytest_hwbench.engine.request import BUDGET_SECONDS
from pytest_hwbench.errors import unknown
from pytest_hwbench.options import EVERY_CASE, Options
from pytest_hwbench.records.judgement import Policy
from pytest_hwbench.records.results import CaseResult, is_named
from pytest_hwbench.registry.metrics import METRICS, PEAK_MEMORY
from pytest_hwbench.session.parameters import CaseParameters

_COUNTED_MEMORY_THRESHOLD = 0.01


def policy_of(case_id: str, parameters: CaseParameters, options: Options) -> Policy:
    thresholds = dict(options.thresholds) | parameters.thresholds
    given = {name: getattr(options, name, None) for name in Policy.model_fields} | {
        "threshold": thresholds.pop(None, None),
        "thresholds": thresholds,
        "expects_other_work": bool(options.compare_command),
        "memory_threshold": options.memory_threshold or options.count * _COUNTED_MEMORY_THRESHOLD,
        "limits": list(dict.fromkeys(map(str, [*options.limits, *parameters.limits]))),
        "waived": any(name == EVERY_CASE or is_named(case_id, name) for name in options.accept),
    }
    return Policy.model_validate({name: value for name, value in given.items() if value})


def rules_of(case_id: str, parameters: CaseParameters, options: Options) -> dict[str, Any]:
    """All that decides how readily a case fails, as JSON values."""
    limits = {
        name: getattr(options, name) for name in ("total_budget", "launches", "steps", "watch")
    }
    policy = policy_of(case_id, parameters, options).model_dump(exclude={"waived"})
    shards = options.shard[1] if options.shard else 1
    budget = options.budget or BUDGET_SECONDS[parameters.case(options).scale]
    return policy | {"budget": budget, "shards": shards} | limits


def unmatched_names(options: Options, cases: list[CaseResult]) -> tuple[list[str], list[str]]:
    """Errors and remarks about the options' metrics that no case has.

    An ini file's rules, and a shard's, may rightly be for cases that another run selects.
    """
    had = {name for case in cases for name in case.metrics}
    had.update(PEAK_MEMORY for case in cases if case.simulation)
    limited = {values.limit(text).name for text in options.typed.get("--hw-limit", ())}
    given = {values.threshold(text)[0] for text in options.typed.get("--hw-threshold", ())}
    if options.count:  # Rules for speed are left to the runs that time.
        had.update(x for x in METRICS.all if x not in limited)
    fatal = set() if options.shard else limited | (given - METRICS.all.keys())
    texts = {
        name: f"a threshold or limit names an {unknown('metric', name, sorted(had))}"
        for name in options.named_metrics
        if name not in had and had
    }
    return [texts[x] for x in texts if x in fatal], [texts[x] for x in texts if x not in fatal]
