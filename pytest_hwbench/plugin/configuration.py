"""From pytest's command line and ini section to checked options."""

import os
from argparse import SUPPRESS
from collections.abc import Iterator
from dataclasses import Field
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import pytest

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.options import GROUPS, Options
from pytest_hwbench.session import settings
from pytest_hwbench.session.ini_file import IniFile

INSTALLED_OPTIONS = pytest.StashKey[dict[str, bool]]()
"""The options that were known before any conftest file added its own."""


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
            parser.addini(settings.name_of(flag), f"default for {flag}", kind, None)


def _grouped(parser: pytest.Parser) -> Iterator[tuple[Field[Any], pytest.OptionGroup]]:
    specs = {spec.name: spec for spec in settings.FIELDS}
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
            settings.check_flag(flag)


def read_options(config: pytest.Config) -> Options:
    settings.check_names(config._get_unknown_ini_keys())
    root = _project_root(config)
    options = settings.read_options(
        config.getoption,
        partial(_ini, config),
        root=root,
        start=config.invocation_params.dir,
        ini_folder=config.inipath.parent if config.inipath else root,
    )
    if options.compare_command:
        raise HwbenchError("--compare-command is for `hwbench run`, which has a command to compare")
    return options


def _ini(config: pytest.Config, name: str) -> Any:
    try:
        return config.getini(name)
    except (TypeError, ValueError, pytest.UsageError) as error:
        # In TOML's own table, pytest wants a list where a setting can repeat. One value will do.
        value = IniFile.at(config.inipath).values.get(name) if config.inipath else None
        if name == "hw_threshold" and isinstance(value, str):
            return value.splitlines()
        raise HwbenchError(str(error)) from None


def _project_root(config: pytest.Config) -> Path:
    """pytest's rootdir, less its habit of counting an option's value among the test paths."""
    start = config.invocation_params.dir
    given = [Path(os.path.normpath(start / arg.partition("::")[0])) for arg in config.args]
    folders = [path.parent if path.is_file() else path for path in given] or [start]
    common = Path(os.path.commonpath(folders))
    if config.getoption("rootdir") or (config.inipath and common.is_relative_to(config.rootpath)):
        return config.rootpath
    return start if common.is_relative_to(start) else common
