"""Benchmark an unmodified training script."""

import argparse
import hashlib
import io
import json
import os
import sys
from contextlib import redirect_stderr
from dataclasses import fields
from pathlib import Path

from pytest_hwbench import values
from pytest_hwbench.cache import cache_folder
from pytest_hwbench.cli.arguments import checked
from pytest_hwbench.cli.launch_command import Command, parse_command, start_of_command
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.options import GROUPS, Options
from pytest_hwbench.precisions import NUMBER_FORMATS
from pytest_hwbench.redaction import redact_command
from pytest_hwbench.registry.devices import DEVICES

_MARKER_ARGUMENTS = ("device", "precision", "world_size", "nodes", "batch_size", "variant")
_DEFAULTS = {"device": "cpu", "batch_size": 1}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION ...] [LAUNCHER] (SCRIPT.py | -m MODULE) [ARGUMENT ...]"
    parser.epilog = (
        "Options go before the script, and the script's own arguments after it. A LAUNCHER is "
        "`python`, `torchrun` or `accelerate launch`, with its own options. `pytest --help` lists "
        "further options under `hwbench`, and they all work here."
    )
    # Only for the help, since pytest is what reads them.
    usual = parser.add_argument_group("the usual options")
    specs = {spec.name: spec.metadata for spec in fields(Options)}
    for name in [*GROUPS["the usual options"].split(), "accept"]:
        flag, metavar, text = (specs[name][key] for key in ("flag", "metavar", "help"))
        action = argparse.Action([flag], argparse.SUPPRESS, None if metavar else 0, metavar=metavar)
        action.help = text.replace("%", "%%")
        usual._group_actions.append(action)
    count = {"type": checked(values.count), "metavar": "N"}
    parser.add_argument(
        "--device",
        choices=list(DEVICES.all),
        default="cpu",
        metavar="NAME",
        help="cpu (the default), cuda for any GPU, or a model such as a100 or trn1; "
        "--hw-count simulates the GPU that is named",
    )
    parser.add_argument(
        "--precision", choices=list(NUMBER_FORMATS), help="a label: the script does the casts"
    )
    parser.add_argument("--world-size", help="ranks, started as by torchrun", **count)  # type: ignore[arg-type]
    parser.add_argument("--nodes", help="with --hw-hosts", **count)  # type: ignore[arg-type]
    parser.add_argument(
        "--batch-size",
        default=1,
        help="samples per rank in each step, if they can't be counted (default: 1)",
        **count,  # type: ignore[arg-type]
    )
    parser.add_argument("--variant", metavar="NAME", help="tells one script's baselines apart")


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    split = start_of_command(words)
    try:
        arguments, others = parser.parse_known_args(words[:split])
        if split == len(words) and "-m" in others:
            parse_command(words[words.index("-m") :])
        if split == len(words):
            raise HwbenchError("name the script, as in `hwbench run train.py --lr 0.1`")
        arguments.launch = command = parse_command(words[split:])
        for name, value in command.marker.items():
            if getattr(arguments, name) not in (None, value):
                flag = f"--{name.replace('_', '-')}"
                raise HwbenchError(
                    f"{flag} is {getattr(arguments, name)}, and the command says {value}"
                )
            setattr(arguments, name, value)
    except (HwbenchError, SystemExit) as error:
        # argparse exits while it handles the error that has its message.
        cause = error if isinstance(error, HwbenchError) else error.__context__
        _report_failure(words[:split], f"hwbench run: {cause or 'an option is wrong'}")
        raise
    arguments.pytest_arguments, arguments.launch_words = others, words[split:]
    return arguments


def run(arguments: argparse.Namespace) -> int:
    _discard_outputs(arguments.pytest_arguments)
    os.environ.update(arguments.launch.variables)
    sys.stdout.flush()
    # pytest would leave its cache in the project.
    project = hashlib.sha256(bytes(Path.cwd())).hexdigest()[:12]
    words = [f"-ocache_dir={cache_folder() / 'runs' / project}", *pytest_words(arguments)]
    if not any(word.startswith("--benchmark-") for word in arguments.pytest_arguments):
        words.append("-pno:benchmark")  # It makes a folder there, and rewrites git's index.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "pytest", *words])


def pytest_words(arguments: argparse.Namespace) -> list[str]:
    """The arguments with which pytest benchmarks the script."""
    marker = {name: value for name in _MARKER_ARGUMENTS if (value := getattr(arguments, name))}
    launch: Command = arguments.launch
    how = {name: value for name in ("module", "torchrun") if (value := getattr(launch, name))}
    flags = [
        f"--{name.replace('_', '-')}={value}"
        for name, value in marker.items()
        if value != _DEFAULTS.get(name)
    ]
    words = [*flags, *redact_command(arguments.launch_words)]
    request = {"arguments": launch.arguments, "marker": marker, "how": how, "words": words}
    return [
        launch.file,
        *("-m", arguments.device, "--hw-oversubscribe"),
        f"--hw-script={json.dumps(request)}",
        *arguments.pytest_arguments,
    ]


def _discard_outputs(words: list[str]) -> None:
    """pytest refuses a wrong value of its own options before it loads any plugin."""
    from pytest_hwbench.plugin import early_failure

    if early_failure.is_run(words) and (named := early_failure.named_in(words, Path.cwd())):
        from pytest_hwbench.reports import outputs

        outputs.discard(named)


def _report_failure(words: list[str], cause: str) -> None:
    """Have pytest fail for this cause, so that the reports in its ini file are replaced too."""
    import pytest

    from pytest_hwbench.options import OUTPUT_FLAGS
    from pytest_hwbench.plugin import early_failure

    class Refusal:
        """A plugin that ends pytest before it imports any of the project."""

        def pytest_load_initial_conftests(self) -> None:
            raise pytest.UsageError(cause)

    if early_failure.is_run(words):
        named = early_failure.named_in(words, Path.cwd())
        flags = [f"{OUTPUT_FLAGS[kind]}={path}" for kind, path in named.items()]
        with redirect_stderr(io.StringIO()):
            pytest.main([*flags, "--capture=no"], plugins=[Refusal()])
