"""Write docs/reference.md from the code: `python docs/generate.py`."""

import argparse
import ast
import inspect
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import fields
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

import pytest_hwbench
from pytest_hwbench.cli import _COMMANDS
from pytest_hwbench.health.records import HealthReport
from pytest_hwbench.options import GROUPS, Options
from pytest_hwbench.records.base import Record
from pytest_hwbench.records.baselines import Baseline, CountBaseline
from pytest_hwbench.records.results import Results
from pytest_hwbench.registry.metrics import METRICS

_OPENING = """# Reference

`python docs/generate.py` writes this page from the code. It has the [Python API](#python-api),
[metrics](#metrics), [pytest's options](#pytest-options), [commands](#commands) and
[stored records](#stored-records).

## Exit status

| Status | Meaning |
|---|---|
| 0 | Every case passed, perhaps with a warning. |
| 1 | A case failed or was lost, or an edit to the gate is not approved. |
| 2 | The run was stopped or reached `--hw-time-limit`, or a test file could not be collected. |
| 4 | It could not do as asked: an option is wrong, hardware is absent, or nothing was compared. |
| 5 | Nothing was selected. |
"""
_WATCHED = "[A watched job](scripts.md#watching-the-whole-job)"
_OPTIONS = """## pytest options

`hwbench run` takes these too. Choose at most one of `--save-baseline`, `--compare-baseline` and
`--compare-ref`; `--compare-python` can join the last. With none, cases are only measured. Write a
percentage as `2.5%`. `-v` prints more detail, and `-q` hides the progress lines.

Each option can also be set in pytest's ini section, by its name with underscores, as in
`hw_threshold = 2.5%`. Paths there start from the ini file's folder. The command line wins, but it
adds to the file's limits, and to its thresholds for other metrics. A misspelt option, setting or
mark is an error that names the nearest right one.
"""


def reference() -> str:
    return "\n".join([_OPENING, *_api(), *_metrics(), *_options(), *_commands(), *_records()])


def _table(headers: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    cells = ([" ".join(x.split()).replace("|", "\\|") for x in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def _class(kind: type, *, defaults: bool) -> Iterator[str]:
    """Its own fields and properties, with the text that follows each in the source."""
    body: list[Any] = ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0].body  # type: ignore[attr-defined]
    rows = []
    for node, after in pairwise([*body, ast.Pass()]):
        if isinstance(node, ast.AnnAssign):
            default = f" = {ast.unparse(node.value)}" if node.value and defaults else ""
            text = after.value.value if isinstance(after, ast.Expr) else ""  # type: ignore[attr-defined]
            annotation = ast.unparse(node.annotation) + default
            rows.append([f"`{ast.unparse(node.target)}`", f"`{annotation}`", text])
        elif defaults and isinstance(node, ast.FunctionDef) and node.returns:
            if not isinstance(vars(kind).get(node.name), property):
                continue
            rows.append(
                [f"`{node.name}`", f"`{ast.unparse(node.returns)}`", ast.get_docstring(node) or ""]
            )
    base = kind.__mro__[1]
    inherited = f" It also has the fields of `{base.__name__}`." * (base not in (object, Record))
    yield f"### {kind.__name__}\n\n{inspect.getdoc(kind)}{inherited}\n"
    plain = [row[0] for row in rows if not (row[2] or defaults)]
    if described := [row for row in rows if row[0] not in plain]:
        yield _table(["Field", "Type", "Meaning"], described)
    if plain:
        yield f"It {'also ' * bool(described)}has {', '.join(plain)}.\n"


def _api() -> Iterator[str]:
    yield "## Python API\n\nImport these from `pytest_hwbench`.\n"
    for name in pytest_hwbench.__all__:
        value = getattr(pytest_hwbench, name)
        if inspect.isclass(value):
            yield from _class(value, defaults=True)
        else:
            signature = str(inspect.signature(value))
            yield f"### {name}\n\n`{name}{signature}`\n\n{inspect.getdoc(value)}\n"


def _metrics() -> Iterator[str]:
    def threshold(value: object) -> str:
        if isinstance(value, int | float):
            return f"{value * 100:g}%"
        return "Throughput's, which is 5%" if value else "Not gated"

    def source(metric: Any) -> str:
        if metric.kind == "count" or metric.of_job:
            return "[Counting](counting.md)" if metric.kind == "count" else _WATCHED
        return f"The task `{metric.tasks[0]}`" if metric.tasks else "Any case that has it"

    yield "## Metrics\n"
    yield _table(
        ["Name", "Unit", "Better", "Default threshold", "Gated in"],
        (
            [f"`{x.name}`", x.unit, x.better or "", threshold(x.threshold), source(x)]
            for x in METRICS.built_in.values()
        ),
    )


def _options() -> Iterator[str]:
    specs = {spec.name: spec.metadata for spec in fields(Options)}
    yield _OPTIONS
    for title, names in GROUPS.items():
        rows = [
            [f"`{' '.join(filter(None, [x['flag'], x['metavar']]))}`", _sentence(x["help"])]
            for x in map(specs.__getitem__, names.split())
        ]
        yield f"### {title.capitalize()}\n\n{_table(['Option', 'Meaning'], rows)}"


def _commands() -> Iterator[str]:
    yield "## Commands\n"
    for name in _COMMANDS:
        command, parser = import_module(f"pytest_hwbench.cli.{name}"), argparse.ArgumentParser()
        command.add_arguments(parser)
        # `run` takes the plugin's options, which have a table of their own.
        of_plugin = parser._action_groups[-1]._group_actions if name == "run" else []
        rows = [
            [
                f"`{' '.join(filter(None, [*x.option_strings[:1], str(x.metavar or '')]))}`",
                _sentence(
                    (x.help or "").replace("%%", "%") or ", ".join(map(str, x.choices or ()))
                ),
            ]
            for x in parser._actions[1:]
            if x not in of_plugin
        ]
        yield f"### hwbench {name}\n\n{' '.join(filter(None, [command.__doc__, parser.epilog]))}\n"
        if rows:
            yield _table(["Argument", "Meaning"], rows)


def _records() -> Iterator[str]:
    yield "## Stored records\n\n[File formats](formats.md) says which file holds which.\n"
    kinds: list[Any] = [Results, Baseline, CountBaseline, HealthReport]
    for kind in kinds:
        if inspect.isclass(kind) and issubclass(kind, Record) and kind is not Record:
            yield from _class(kind, defaults=False)
            inner = [kind.__mro__[1], *(x.annotation for x in kind.model_fields.values())]
        else:
            inner = list(get_args(kind))
        kinds.extend(each for each in inner if each not in kinds)


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}." if text else ""


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference())
