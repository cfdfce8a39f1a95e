"""The commands that reproduce a case's result, and that find the commit behind it."""

import shlex

from pytest_hwbench.records.measurement import Key
from pytest_hwbench.records.results import CaseResult, Source
from pytest_hwbench.verdict.work import argument_changes


def options_for(key: Key) -> list[str]:
    """What pytest needs to measure under a key's conditions."""
    usual = "small" if key.hardware.is_cpu else "full"
    options = [f"--hw-scale={key.scale}"] if key.scale != usual else []
    if key.data != "synthetic":  # Of a folder, a key holds only the name.
        options.append(f"--hw-data={key.data.replace('local:', 'PATH/TO/', 1)}")
    if key.weights != "seeded":
        options.append(f"--hw-weights={key.weights}")
    return options


def alone(case: CaseResult, *flags: str) -> str:
    """The command that runs only this case, with further flags."""
    words = _words(case)
    return shlex.join([*words[:2], *flags, *words[2:]])


def reproduce(case: CaseResult, *flags: str) -> str:
    comparison, good = case.comparison, _good_commit(case)
    if comparison and comparison.method == "stored":
        return alone(case, "--compare-baseline", *flags)
    source = (comparison.source if comparison else None) or Source(ref=good)
    # The commit stays what it was, and a branch moves on.
    other = [f"--compare-ref={good or source.ref}"] if source.ref else []
    other += [f"--compare-python={source.python}"] if source.python else []
    return alone(case, *other, *flags)


def has_other_arguments(case: CaseResult) -> bool:
    """Whether a script ran with other arguments than its baseline."""
    comparison, side = case.comparison, case.observation
    if comparison is None or side is None:
        return False
    baseline = comparison.reference or comparison.reference_count
    return bool(baseline and argument_changes(baseline, side, comparison.method))


def as_variant(case: CaseResult) -> str:
    """How to give a script's arguments a baseline of their own."""
    words = _words(case)
    if words[0] != "hwbench":
        return 'give each its own test, or its own variant="NAME" in the marker'
    rest = words[2:]
    if case.observation and (variant := case.observation.settings.variant):
        rest = [word for word in rest if word != f"--variant={variant}"]
    return shlex.join([*words[:2], "--save-baseline", "--variant=NAME", *rest])


def bisect(case: CaseResult) -> str | None:
    """None unless it regressed between two commits. Uncommitted edits have nothing to bisect."""
    good, bad = _good_commit(case), case.observation and case.observation.commit
    if case.verdict != "regressed" or not (good and bad) or good == bad.removesuffix("+"):
        return None
    return _bisect_between(case, good, bad.removesuffix("+"))


def for_failure(case: CaseResult, record_command: str) -> list[tuple[str, str]]:
    """Each command that a reader may want next, with its label."""
    found = [("Reproduce", reproduce(case))]
    if case.error or case.comparison is None:
        search = f"git bisect start HEAD GOOD && git bisect run {alone(case)}"
        return [*found, ("Bisect", search)]
    if has_other_arguments(case):  # No commit is to blame.
        return [*found, ("Accept", record_command)]
    if case.verdict == "machine-slower":
        found.append(("Check the machine", "hwbench health"))
    good = _good_commit(case) or "GOOD"
    if case.observation and case.observation.commit == f"{good}+":
        found.append(("See the change", shlex.join(["git", "diff", good])))  # It is uncommitted.
    elif case.verdict != "no-baseline":
        found.append(("Bisect", bisect(case) or _bisect_between(case, good, "HEAD")))
    waiver = reproduce(case, f"--hw-accept={case.id}")
    return [*found, ("Accept", record_command if case.comparison.method == "stored" else waiver)]


def _bisect_between(case: CaseResult, good: str, bad: str) -> str:
    words = _words(case)
    rest = words if words[0] == "hwbench" else [words[1].partition("::")[0], *words[2:]]
    return shlex.join(["hwbench", "bisect", good, bad, "-k", case.id, "--", *rest])


def _words(case: CaseResult) -> list[str]:
    """A result from an earlier release has no command, so one is made from its key."""
    options = options_for(case.observation.key) if case.observation else []
    return case.command or ["pytest", case.id, *options]


def _good_commit(case: CaseResult) -> str | None:
    other = case.comparison and (case.comparison.reference or case.comparison.reference_count)
    return other.commit.removesuffix("+") if other and other.commit else None
