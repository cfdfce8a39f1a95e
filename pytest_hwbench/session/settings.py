"""From the command line and the ini file to checked options. Every pytest run loads this."""

import argparse
import os
import shutil
from argparse import SUPPRESS
from collections.abc import Callable, Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from pytest_hwbench.errors import HwbenchError, nearest
from pytest_hwbench.options import OUTPUT_FLAGS, Options
from pytest_hwbench.values import MAX_LAUNCHES, MIN_LAUNCHES

_MODES = {
    "save_baseline": "--save-baseline",
    "compare_baseline": "--compare-baseline",
    "compare_ref": "--compare-ref",
    "compare_python": "--compare-python",
    "compare_packages": "--compare-package",
    "compare_command": "--compare-command",
}
_COMBINED_MODES = (["--compare-ref", "--compare-python"], ["--compare-ref", "--compare-package"])
# Under these, Neuron only compiles, and a step's outputs are fake.
_COMPILE_ONLY_VARIABLES = ("NEURON_EXTRACT_GRAPHS_ONLY", "TORCH_NEURONX_COMPILE_ONLY")
FIELDS = [spec for spec in fields(Options) if spec.metadata]
_FLAGS = [spec.metadata["flag"] for spec in FIELDS if spec.metadata["help"] != SUPPRESS]
_LIKENESS = 0.8
_ADDED_TO_SETTINGS = ("thresholds", "limits")
"""The command line adds to what the ini file gives for these, where it replaces the others."""


def name_of(flag: str) -> str:
    """An option's name in an ini file, and among parsed arguments."""
    return flag.removeprefix("--").replace("-", "_")


def check_flag(flag: str) -> None:
    """Refuse an unknown option that is close to one of ours."""
    # `--threshold` means `--hw-threshold`.
    spellings = {x.replace("--hw-", "--"): x for x in _FLAGS} | {x: x for x in _FLAGS}
    if meant := nearest(flag, spellings, _LIKENESS):
        raise HwbenchError(f"unknown option {flag}; did you mean {spellings[meant]}?")


def check_names(unknown: Iterable[str]) -> None:
    """pytest would only warn, and a misspelt threshold would leave the default in force."""
    for name in sorted(unknown):
        # pytest knows a setting only in lower case, and with underscores.
        spelled = name.lower().lstrip("-").replace("-", "_")
        # By its first letters too, or an absent plugin's `timeout` would be taken for ours.
        ours = [each for each in map(name_of, _FLAGS) if each[:2] == spelled[:2]]
        if meant := nearest(spelled, ours, _LIKENESS):
            raise HwbenchError(f"unknown setting {name}; did you mean {meant}?")


def read_options(
    given: Callable[[str], Any],
    setting: Callable[[str], Any],
    *,
    root: Path,
    start: Path,
    ini_folder: Path,
    fewest_launches: int = MIN_LAUNCHES,
) -> Options:
    """`given` has the command line's value for a name, and `setting` the ini file's, or None.

    Relative paths start at `start` on the command line, and at `ini_folder` in the file.
    """
    found: dict[str, Any] = {"baseline_dir": root / "baselines"}
    typed = {}
    mode_given = any(given(name_of(flag)) for flag in _MODES.values())
    for spec in FIELDS:
        flag, parse = spec.metadata["flag"], spec.metadata["parse"]
        value, base = given(name_of(flag)), start
        if isinstance(value, str | list):
            typed[flag] = value if isinstance(value, list) else [value]
        overridden = mode_given and spec.name in _MODES
        if spec.name in _ADDED_TO_SETTINGS:
            text = setting(name_of(flag))
            lines = text.strip().split("\n") if isinstance(text, str) else text or []
            value = [*lines, *(value or [])]
        if value is None and not overridden and spec.metadata["help"] != SUPPRESS:
            value, base = setting(name_of(flag)), ini_folder
        if value is None or value is False:
            continue
        try:
            if value == "" or (isinstance(value, list) and "" in value[-1:]):
                raise HwbenchError("the value is empty")
            if isinstance(value, list):
                found[spec.name] = tuple(_anchored(spec.name, parse(x), base) for x in value)
            else:
                found[spec.name] = value is True or _anchored(spec.name, parse(value), base)
        except HwbenchError as error:
            raise HwbenchError(f"{flag}: {error}") from None
    if any(os.environ.get(name, "0") not in ("", "0") for name in _COMPILE_ONLY_VARIABLES):
        found["precompile"] = True
    options = Options(root=root, typed=typed, **found)
    if options.describe_to is None:
        _check_modes(options, fewest_launches)
    return options


def _anchored(name: str, value: Any, base: Path) -> Any:
    """Make a path absolute, and check what it must point to."""
    if isinstance(value, Path):
        path = Path(os.path.normpath(base / value.expanduser()))
        if path.exists() and path.is_dir() != (name in ("baseline_dir", "traces")):
            raise HwbenchError(f"{path} is {'a' if path.is_dir() else 'not a'} folder")
        return path
    if name == "data" and value not in ("synthetic", "hub"):
        folder = base / Path(value).expanduser()
        if not folder.is_dir():
            raise HwbenchError(f"{value!r} is not synthetic, hub or a folder")
        return os.path.normpath(folder)
    if name == "writable":
        return _writable(value, base)
    if name == "compare_python":
        # Not resolved: a virtual environment's interpreter is a link to one outside it.
        found = shutil.which(base / Path(value).expanduser() if "/" in value else value)
        if found is None:
            raise HwbenchError(f"{value!r} is not a program that can be run")
        return str(found)
    return value


def _writable(value: str, base: Path) -> str:
    from pytest_hwbench.worker.private import uploads
    from pytest_hwbench.worker.private.paths import original

    if "://" in value:
        try:
            return uploads.check_address(value)
        except ValueError as error:
            raise HwbenchError(str(error)) from None
    # A ref's pytest may be working in a mirror, and means the same place as ours.
    path = original(Path(os.path.normpath(base / Path(value).expanduser()))).resolve()
    if path.suffix and not path.exists():
        raise HwbenchError(f"{path} does not exist: create it, or name the folder that it goes in")
    return str(path)


def _check_modes(options: Options, fewest_launches: int) -> None:
    chosen = [flag for mode, flag in _MODES.items() if getattr(options, mode)]
    if len(chosen) > 1 and chosen not in _COMBINED_MODES:
        raise HwbenchError(
            f"{' and '.join(chosen)} can't be combined. To make baselines of a comparing run, "
            "give it --hw-json and pass that file to `hwbench accept`"
        )
    if chosen and options.precompile:
        raise HwbenchError(f"a precompiling run records nothing: leave out {chosen[0]}")
    if chosen and options.epochs:
        raise HwbenchError(f"--hw-epochs takes one launch, which is too few for {chosen[0]}")
    for flag, given in (("--hw-epochs", options.epochs), ("--hw-precompile", options.precompile)):
        if options.count and given:
            raise HwbenchError(f"--hw-count and {flag} can't be combined")
    for name in filter(None, options.price or ()):
        from pytest_hwbench.hardware.catalogue import card_name  # Few runs need the cards.

        try:
            card_name(name)
        except HwbenchError as error:
            raise HwbenchError(f"--hw-price: {error}") from None
    if options.count and options.compare_command:
        raise HwbenchError("--compare-command compares speeds, and --hw-count measures none")
    if options.baseline_ref and not options.compare_baseline:
        raise HwbenchError("--hw-baseline-ref needs --compare-baseline")
    if options.accept and options.compare_baseline:
        raise HwbenchError(
            "--hw-accept waives failures of a paired run, as with --compare-ref. "
            "To accept a change against stored baselines, use `hwbench accept`"
        )
    if options.launches and options.launches < fewest_launches and chosen and not options.count:
        raise HwbenchError(f"{chosen[0]} needs --hw-launches of {fewest_launches} or more")
    if options.launches and options.launches > MAX_LAUNCHES:
        raise HwbenchError(f"--hw-launches is limited to {MAX_LAUNCHES}")


def named_in(words: list[str], start: Path) -> dict[str, Path]:
    """The outputs on a command line, by kind, whatever else is wrong with it."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for kind, flag in OUTPUT_FLAGS.items():
        parser.add_argument(flag, dest=kind, nargs="?")
    given = vars(parser.parse_known_args(words)[0])
    return {kind: absolute(value, start) for kind, value in given.items() if value}


def absolute(value: str, start: Path) -> Path:
    return Path(os.path.normpath(start / os.path.expanduser(value)))  # noqa: PTH111 - never raises
