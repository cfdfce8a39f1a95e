"""The commands that reproduce a case's result, and that find the commit behind it."""

import shlex

from pytest_hwbench.diagnosis.changes import changes
from pytest_hwbench.records.measurement import Key
from pytest_hwbench.records.results import CaseResult, Source
from pytest_hwbench.verdict.work import argument_changes

_NOT_FROM_PIP = ("python", "cuda", "cudnn")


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
    other += [f"--compare-package={each}" for each in source.packages]
    other += [f"--compare-command={source.command}"] if source.command else []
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
    rerun = case.comparison.rerun if case.comparison else None
    if rerun and rerun.judgement.verdict in ("unchanged", "improved"):
        return None
    return _bisect_between(case, good, bad.removesuffix("+"))


def for_packages(case: CaseResult) -> list[tuple[str, str]]:
    """The commands, with their labels, that follow up the likeliest of the changed packages."""
    comparison, side = case.comparison, case.observation
    if not (comparison and side and case.verdict == "regressed"):
        return []
    if comparison.rerun and comparison.rerun.judgement.verdict == "regressed":
        return []
    packages = [x for x in changes(case) if x.kind == "package" and x.name not in _NOT_FROM_PIP]
    if not packages:
        return []
    name = side.environment.distributions.get(packages[0].name, packages[0].name)
    # An index has torch 2.9.1, and not 2.9.1+cu128.
    good, bad = (str(x).partition("+")[0] for x in (packages[0].before, packages[0].after))
    words = ["hwbench", "bisect", "--package", name, good, bad, *_selection(case)]
    found = [("to find the release", shlex.join(words))] if good != bad else []
    was_alone = comparison.source and len(comparison.source.packages) == 1
    if found and packages[1:] and not was_alone:
        found.insert(0, (f"to test {name} alone", alone(case, f"--compare-package={name}=={good}")))
    return found


def for_failure(case: CaseResult, record_command: str) -> list[tuple[str, str]]:
    """Each command that a reader may want next, with its label."""
    found = [("Reproduce", reproduce(case))]
    if case.error or case.comparison is None:
        return found
    if has_other_arguments(case):  # No commit is to blame.
        return [*found, ("Accept", record_command)]
    # Only a command that can show something is offered: a commit is never bisected with itself.
    good, bad = _good_commit(case), case.observation and case.observation.commit
    source = case.comparison.source
    if good and bad == f"{good}+" and (source is None or source.ref):
        found.append(("See the change", shlex.join(["git", "diff", good])))  # It is uncommitted.
    elif command := bisect(case):
        found.append(("Bisect", command))
    found += [(label.removeprefix("to ").capitalize(), x) for label, x in for_packages(case)]
    waiver = reproduce(case, f"--hw-accept={case.id}")
    return [*found, ("Accept", record_command if case.comparison.method == "stored" else waiver)]


def _bisect_between(case: CaseResult, good: str, bad: str) -> str:
    return shlex.join(["hwbench", "bisect", good, bad, *_selection(case)])


def _selection(case: CaseResult) -> list[str]:
    """What tells `hwbench bisect` the case."""
    words = _words(case)
    rest = words if words[0] == "hwbench" else [words[1].partition("::")[0], *words[2:]]
    return ["-k", case.id, "--", *rest]


def _words(case: CaseResult) -> list[str]:
    """A result from an earlier release has no command, so one is made from its key."""
    options = options_for(case.observation.key) if case.observation else []
    return case.command or ["pytest", case.id, *options]


def _good_commit(case: CaseResult) -> str | None:
    other = case.comparison and (case.comparison.reference or case.comparison.reference_count)
    return other.commit.removesuffix("+") if other and other.commit else None
