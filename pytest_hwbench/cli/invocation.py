"""From the words after `hwbench run` to a case, and to what the engine is asked."""

import argparse
import os
import shlex
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from pytest_hwbench import redaction, values
from pytest_hwbench.cache import cache_folder
from pytest_hwbench.cli.arguments import Parser, checked
from pytest_hwbench.cli.typed_command import TypedCommand
from pytest_hwbench.engine.request import OtherSide, Request
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.options import GROUPS, OUTPUT_FLAGS, Options
from pytest_hwbench.precisions import NUMBER_FORMATS
from pytest_hwbench.records.baselines import file_name
from pytest_hwbench.records.results import Source
from pytest_hwbench.registry.devices import DEVICES
from pytest_hwbench.session import settings
from pytest_hwbench.session.ini_file import IniFile
from pytest_hwbench.session.parameters import CaseParameters, expand
from pytest_hwbench.session.requests import Requests
from pytest_hwbench.session.resources import Repository
from pytest_hwbench.verdict.whole_jobs import CONFIRMING_LAUNCHES
from pytest_hwbench.worker.protocol import Command
from pytest_hwbench.workspace.checkout import Checkout
from pytest_hwbench.workspace.side import Interpreter, Side

_MARKER_ARGUMENTS = ("device", "precision", "world_size", "nodes", "batch_size", "variant")
_PUBLIC = [spec for spec in settings.FIELDS if spec.metadata["help"] != argparse.SUPPRESS]
_SHOWN = [*GROUPS["the usual options"].split(), "compare_packages", "compare_command", "accept"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION ...] (SCRIPT.py | -m MODULE | PROGRAM) [ARGUMENT ...]"
    parser.epilog = (
        "Options go before the command, and its own arguments after it. `pytest --help` lists "
        "further options under `hwbench`, and they all work here."
    )
    count: dict[str, Any] = {"type": checked(values.count), "metavar": "N"}
    parser.add_argument(
        "--device",
        choices=list(DEVICES.all),
        metavar="NAME",
        help="cpu (the default), cuda for any GPU, or a model such as a100 or trn1; "
        "--hw-count simulates the GPU that is named",
    )
    parser.add_argument(
        "--precision", choices=list(NUMBER_FORMATS), help="a label: the script does the casts"
    )
    parser.add_argument(
        "--world-size",
        help="the ranks to start for a bare script, or to expect of any other command",
        **count,
    )
    parser.add_argument("--nodes", help="with --hw-hosts", **count)
    parser.add_argument(
        "--batch-size",
        help="samples per rank in each step, if they can't be counted (default: 1)",
        **count,
    )
    parser.add_argument("--variant", metavar="NAME", help="tells one script's baselines apart")
    parser.add_argument("--junitxml", "--junit-xml", metavar="PATH", help="write a JUnit report")
    parser.add_argument("-c", "--config-file", metavar="PATH", help="the ini file to read")
    parser.add_argument("-v", "--verbose", action="count", default=0, help="print every detail")
    parser.add_argument("-q", "--quiet", action="count", default=0, help="show no progress")
    usual = parser.add_argument_group("the usual options")
    for spec in _PUBLIC:
        flag, metavar, text = (spec.metadata[key] for key in ("flag", "metavar", "help"))
        is_shown = spec.name in _SHOWN
        how: dict[str, Any] = {
            "action": "append" if spec.default == () else "store",
            "metavar": metavar,
        }
        usual.add_argument(
            flag,
            default=None,
            help=text.replace("%", "%%") if is_shown else argparse.SUPPRESS,
            **(how if metavar else {"action": "store_true"}),
        )


class _Options(Parser):
    """It raises for a wrong option, so that an earlier run's reports can still be replaced."""

    def __init__(self) -> None:
        super().__init__("hwbench run", allow_abbrev=False, add_help=False)
        add_arguments(self)

    def error(self, message: str) -> NoReturn:
        raise HwbenchError(message)

    def split(self, words: list[str]) -> tuple[list[str], list[str]]:
        """The options, and the command that follows them."""
        index = 0
        while index < len(words) and words[index].startswith("-") and words[index] != "-m":
            if words[index] == "--":
                return words[:index], words[index + 1 :]
            action = self._option_string_actions.get(words[index])
            index += 2 if action and action.nargs != 0 else 1
        return words[:index], words[index:]

    def among(self, words: list[str]) -> list[str]:
        """Our own options, of words that were meant for pytest and its other plugins."""
        kept, rest = [], iter(words)
        for word in rest:
            flag = word.partition("=")[0]
            if action := self._option_string_actions.get(flag):
                kept += [word, next(rest, "")] if flag == word and action.nargs != 0 else [word]
            elif flag.startswith(("--hw-", "--compare-", "--save-")):
                settings.check_flag(flag)
        return kept


def asks_for_help(words: list[str]) -> bool:
    return not {"-h", "--help"}.isdisjoint(_Options().split(words)[0])


def outputs_named_by(words: list[str]) -> dict[str, Path]:
    """The reports that a run would write, whatever else is wrong with its words."""
    start, found = Path.cwd(), {}
    try:
        ini = IniFile.nearest(start)
        for kind, flag in OUTPUT_FLAGS.items():
            if ini.path and (value := ini.text(settings.name_of(flag))):
                found[kind] = settings.absolute(value, ini.path.parent)
        found |= settings.named_in(_added_words(ini), start)
    except HwbenchError:
        pass  # The run's own error is about that file.
    ends = (index for index, word in enumerate(words) if word.endswith((".py", ".sh")))
    return found | settings.named_in(words[: next(ends, None)], start)


def _added_words(ini: IniFile) -> list[str]:
    return [*ini.words("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """One `hwbench run`."""

    command: TypedCommand
    options: Options
    parameters: CaseParameters
    marker_flags: list[str]
    import_path: list[str]
    """The ini file's `pythonpath`."""
    junit: Path | None
    verbosity: int

    @classmethod
    def of(cls, words: list[str]) -> "Invocation":
        parser, start = _Options(), Path.cwd()
        flags, rest = parser.split(words)
        for word in parser.parse_known_args(flags)[1]:
            settings.check_flag(word.partition("=")[0])
        config_file = parser.parse_args(flags).config_file
        command = TypedCommand.of(rest)
        folder = Path(os.path.normpath(command.file.parent)) if command.file else start
        ini = IniFile.at(start / config_file) if config_file else IniFile.nearest(folder)
        redaction.learn(_added_words(ini))
        given = parser.parse_args([*parser.among(_added_words(ini)), *flags])
        # As pytest finds its root directory, so that a test file's baselines lie in the same place.
        root = start if folder.is_relative_to(start) else folder
        if ini.path and folder.is_relative_to(ini.path.parent):
            root = ini.path.parent
        options = _read_options(given, ini, root)
        marker = {name: value for name in _MARKER_ARGUMENTS if (value := getattr(given, name))}
        return cls(
            command=command,
            options=options,
            parameters=_parameters(marker, command, options),
            marker_flags=[f"--{name.replace('_', '-')}={value}" for name, value in marker.items()],
            import_path=[os.path.normpath(root / entry) for entry in ini.words("pythonpath")],
            junit=settings.absolute(given.junitxml, start) if given.junitxml else None,
            verbosity=given.verbose - given.quiet,
        )

    @property
    def id(self) -> str:
        file = self.command.file
        name = (
            Path(os.path.relpath(file, self.options.root)).as_posix() if file else self.command.name
        )
        return f"{name}::test_script[{self.parameters.id}]"

    def requests(self, repository: Repository) -> Requests:
        return Requests(self.id, self.parameters, self.options, repository, time.monotonic())

    def other_command(self, request: Request) -> OtherSide | None:
        """`--compare-command`'s side."""
        if not (text := self.options.compare_command):
            return None
        try:
            typed = TypedCommand.of(shlex.split(text))
        except (HwbenchError, ValueError) as error:
            raise HwbenchError(f"--compare-command: {error}") from None
        if typed.words == self.command.words:
            raise HwbenchError(
                "--compare-command is the same command, so nothing would be compared"
            )
        name = shlex.join(redaction.redact_command(typed.words))
        job = replace(request.side.job, command=self._to_run(typed))
        return OtherSide.like(request, f"`{name}`", Source(command=name), job=job)

    def _to_run(self, typed: TypedCommand) -> Command:
        return Command(
            words=typed.words,
            arguments=typed.arguments,
            bare=typed.is_bare,
            starts_ranks=typed.is_bare and self.parameters.world_size > 1,
            any_world=not self.parameters.names_world_size,
        )

    def request(self, requests: Requests) -> Request:
        # The project stays as it was, so a slower case's traces go to our own cache.
        traces = cache_folder() / "traces" / file_name(str(self.options.root))
        interpreter = replace(
            Interpreter.here(), path=self.import_path, rootdir=str(self.options.root)
        )
        return requests.request(interpreter, traces, command=self._to_run(self.command))


def in_checkout(side: Side, checkout: Checkout, label: str | None) -> Side:
    """The same command, among a commit's files."""
    ours = side.interpreter
    theirs = checkout.interpreter(Path(ours.cwd), ours.environ, ours.path)
    return replace(side, interpreter=replace(theirs, writable=ours.writable), label=label)


def _read_options(given: argparse.Namespace, ini: IniFile, root: Path) -> Options:
    specs = {settings.name_of(spec.metadata["flag"]): spec for spec in _PUBLIC}
    settings.check_names(ini.values.keys() - specs.keys())

    def setting(name: str) -> Any:
        if specs[name].metadata["metavar"] is None:
            return ini.switch(name)
        return ini.lines(name) if specs[name].default == () else ini.text(name)

    return settings.read_options(
        vars(given).get,
        setting,
        root=root,
        start=Path.cwd(),
        ini_folder=ini.path.parent if ini.path else root,
        fewest_launches=CONFIRMING_LAUNCHES,
    )


def _parameters(marker: dict[str, Any], command: TypedCommand, options: Options) -> CaseParameters:
    usual: dict[str, Any] = {"batch_size": 1, "precision": command.precision or "fp32"}
    if options.hosts and not command.is_bare:
        usual["nodes"] = len(options.hosts)
    return expand((), usual | marker)[0]
