"""From pytest's command line and ini section to checked options."""

import os
import shutil
from argparse import SUPPRESS
from collections.abc import Iterator
from dataclasses import Field, fields
from itertools import takewhile
from pathlib import Path
from typing import Any

import pytest

from pytest_hwbench.errors import HwbenchError, nearest
from pytest_hwbench.options import GROUPS, Options
from pytest_hwbench.values import MAX_LAUNCHES, MIN_LAUNCHES

INSTALLED_OPTIONS = pytest.StashKey[dict[str, bool]]()
"""The options that were known before any conftest file added its own."""

_MODES = ("save_baseline", "compare_baseline", "compare_ref", "compare_python")
# Under these, Neuron only compiles, and a step's outputs are fake.
_COMPILE_ONLY_VARIABLES = ("NEURON_EXTRACT_GRAPHS_ONLY", "TORCH_NEURONX_COMPILE_ONLY")
_FIELDS = [spec for spec in fields(Options) if spec.metadata]
_FLAGS = [spec.metadata["flag"] for spec in _FIELDS if spec.metadata["help"] != SUPPRESS]
_LIKENESS = 0.8
_ADDED_TO_SETTINGS = ("thresholds", "limits")
"""The command line adds to what the ini file gives for these, where it replaces the others."""


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def add_options(parser: pytest.Parser) -> None:
    for spec, group in _grouped(parser):
        flag, metavar, text = (spec.metadata[key] for key in ("flag", "metavar", "help"))
        repeats = spec.default == ()
        how = {"action": "append" if repeats else "store", "metavar": metavar}
        group.addoption(
            flag,
            default=None,
            help=text.replace("%", "%%") if text != SUPPRESS else text,
            **(how if metavar else {"action": "store_true"}),
        )
        if text != SUPPRESS:
            kind: Any = "linelist" if repeats else "string" if metavar else "bool"
            kind = "string" if spec.name == "thresholds" else kind  # TOML may give just "5%".
            parser.addini(_name(flag), f"default for {flag}", kind, None)


def _grouped(parser: pytest.Parser) -> Iterator[tuple[Field[Any], pytest.OptionGroup]]:
    specs = {spec.name: spec for spec in _FIELDS}
    for index, (title, names) in enumerate(GROUPS.items()):
        group = parser.getgroup(f"hwbench-{index}" if index else "hwbench", f"hwbench: {title}")
        yield from ((specs.pop(name), group) for name in names.split())
    yield from ((spec, group) for spec in specs.values())  # These are hidden.


def known_options(config: pytest.Config) -> dict[str, bool]:
    """Every option that pytest has so far, and whether it takes a value. No public API says."""
    return {
        name: not str(option.attrs().get("action")).startswith(("store_", "count"))
        for group in [config._parser._anonymous, *config._parser._groups]
        for option in group.options
        for name in option.names()
    }


def check_flags(config: pytest.Config, words: list[str]) -> None:
    """Answer a misspelt option of ours with the right one, before pytest merely rejects it."""
    known = known_options(config)
    for word in takewhile("--".__ne__, words):
        flag = word.partition("=")[0]
        if flag.startswith("--") and flag not in known and " " not in flag:
            # `--threshold` means `--hw-threshold`.
            spellings = {x.replace("--hw-", "--"): x for x in _FLAGS} | {x: x for x in _FLAGS}
            if meant := nearest(flag, spellings, _LIKENESS):
                raise HwbenchError(f"unknown option {flag}; did you mean {spellings[meant]}?")


def _check_settings(config: pytest.Config) -> None:
    """pytest would only warn, and a misspelt threshold would leave the default in force."""
    for name in sorted(config._get_unknown_ini_keys()):
        # pytest knows a setting only in lower case, and with underscores.
        spelled = name.lower().lstrip("-").replace("-", "_")
        # By its first letters too, or an absent plugin's `timeout` would be taken for ours.
        ours = [each for each in map(_name, _FLAGS) if each[:2] == spelled[:2]]
        if meant := nearest(spelled, ours, _LIKENESS):
            raise HwbenchError(f"unknown setting {name}; did you mean {meant}?")


def read_options(config: pytest.Config) -> Options:
    _check_settings(config)
    root = _project_root(config)
    found: dict[str, Any] = {"baseline_dir": root / "baselines"}
    mode_given = any(config.getoption(mode) for mode in _MODES)
    for spec in _FIELDS:
        flag, parse = spec.metadata["flag"], spec.metadata["parse"]
        value, base = config.getoption(_name(flag)), config.invocation_params.dir
        overridden = mode_given and spec.name in _MODES
        if spec.name in _ADDED_TO_SETTINGS:
            setting = _ini(config, _name(flag))
            lines = setting.strip().split("\n") if isinstance(setting, str) else setting or []
            value = [*lines, *(value or [])]
        if value is None and not overridden and spec.metadata["help"] != SUPPRESS:
            value, base = (
                _ini(config, _name(flag)),
                config.inipath.parent if config.inipath else root,
            )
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
    options = Options(root=root, **found)
    if options.describe_to is None:
        _check_modes(options)
    return options


def _ini(config: pytest.Config, name: str) -> Any:
    try:
        return config.getini(name)
    except (TypeError, ValueError) as error:
        raise HwbenchError(str(error)) from None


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
    from pytest_hwbench.worker.private.view import original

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


def _check_modes(options: Options) -> None:
    chosen = [f"--{mode.replace('_', '-')}" for mode in _MODES if getattr(options, mode)]
    if len(chosen) > 1 and chosen != ["--compare-ref", "--compare-python"]:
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
    if options.baseline_ref and not options.compare_baseline:
        raise HwbenchError("--hw-baseline-ref needs --compare-baseline")
    if options.accept and options.compare_baseline:
        raise HwbenchError(
            "--hw-accept waives failures of --compare-ref and --compare-python. "
            "To accept a change against stored baselines, use `hwbench accept`"
        )
    if options.launches and options.launches < MIN_LAUNCHES and chosen and not options.count:
        raise HwbenchError(f"{chosen[0]} needs --hw-launches of {MIN_LAUNCHES} or more")
    if options.launches and options.launches > MAX_LAUNCHES:
        raise HwbenchError(f"--hw-launches is limited to {MAX_LAUNCHES}")


def _project_root(config: pytest.Config) -> Path:
    """pytest's rootdir, less its habit of counting an option's value among the test paths."""
    start = config.invocation_params.dir
    given = [Path(os.path.normpath(start / arg.partition("::")[0])) for arg in config.args]
    folders = [path.parent if path.is_file() else path for path in given] or [start]
    common = Path(os.path.commonpath(folders))
    if config.getoption("rootdir") or (config.inipath and common.is_relative_to(config.rootpath)):
        return config.rootpath
    return start if common.is_relative_to(start) else common
