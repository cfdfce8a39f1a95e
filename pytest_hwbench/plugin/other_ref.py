"""What a case is in another ref."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import pytest

from pytest_hwbench.options import Options
from pytest_hwbench.plugin.case_ids import CaseIds, name_in_file
from pytest_hwbench.plugin.configuration import INSTALLED_OPTIONS, known_options
from pytest_hwbench.plugin.second_pytest import ABSENT, described
from pytest_hwbench.session.resources import Repository
from pytest_hwbench.workspace.side import Side


def keep_described(
    items: list[pytest.Item], ids: CaseIds, options: Options, collection_failed: bool
) -> None:
    """In the other ref's pytest: keep only the wanted case, or report that there is none."""
    items[:] = [item for item in items if name_in_file(item) == options.describe_case]
    if wanted := options.describe_id:
        items[:] = [item for item in items if ids.relative_id(item) == wanted]
    if not items and options.describe_to and not collection_failed:
        os.write(options.describe_to, ABSENT)


@contextmanager
def side_in_ref(
    item: pytest.Item, options: Options, ours: Side, repository: Repository
) -> Iterator[Side | None]:
    """The other ref's side of a case, or None if the case is new."""
    config, checkout, case = item.config, repository.checkout, ours.job.case
    label = repository.ref_label
    if not repository.ref_has(item.path):
        yield None
        return
    checkout.check_tree_is_what_runs(ours.interpreter)
    arguments = [
        *_project_options(config, repository.command_line),
        str(item.path),
        f"--hw-scale={case.scale}",
        f"--hw-data={case.data}",
        *(["--hw-weights=pretrained"] if case.weights == "pretrained" else []),
        *([f"--hw-batch-size={case.batch_size}"] if options.batch_size else []),
        f"--import-mode={config.option.importmode}",
        *("-m", "", "-k", ""),
        *serial_flags(config),
    ]
    interpreter = repository.ref_interpreter()
    with (
        checkout.kept_apart(),
        described(interpreter, arguments, name_in_file(item), label) as description,
    ):
        if description is None:
            yield None
            return
        side = description.side(interpreter, label)
        job = replace(side.job, threads=ours.job.threads)
        # It is not for the ref's own settings to say which of the user's files may change.
        interpreter = replace(side.interpreter, writable=options.writable)
        if repository.other_python:
            interpreter = interpreter.on_python(repository.other_python)
        yield replace(side, job=job, interpreter=interpreter)


def serial_flags(config: pytest.Config) -> list[str]:
    """What keeps a second pytest in one process, whatever its ini file says."""
    return ["-n0"] if config.pluginmanager.hasplugin("xdist") else []


def _project_options(config: pytest.Config, command_line: list[str]) -> list[str]:
    """The part of the command line that configures the project, and not this run's reports."""
    installed = config.stash.get(INSTALLED_OPTIONS, {})
    takes_value = {k: v for k, v in known_options(config).items() if k not in installed}
    takes_value |= dict.fromkeys(["-p", "-o", "--override-ini", "-c", "--config-file"], True)
    words = iter(command_line)
    kept = []
    for word in words:
        if word.partition("=")[0] in takes_value or word[:2] in takes_value:
            kept += [word, next(words, "")] if takes_value.get(word) else [word]
    return kept
