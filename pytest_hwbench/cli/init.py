"""Write a starter benchmark, and a pipeline for GitHub or GitLab that gates on it."""

import argparse
import json
import os
import shutil
from contextlib import chdir
from importlib import metadata
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from pytest_hwbench.cli.typed_command import TypedCommand
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.records.files import write_text
from pytest_hwbench.redaction import redact_command
from pytest_hwbench.registry.devices import DEVICES

_PIPELINES = {
    "github": [".github/workflows/hwbench.yml"],
    "gitlab": ["benchmarks/hwbench.gitlab-ci.yml", ".gitlab-ci.yml"],
}
_IF_KEPT = {
    "conftest.py": "If benchmarks can't import your project, set `pythonpath = .` for pytest.",
    ".gitlab-ci.yml": "Add `local: benchmarks/hwbench.gitlab-ci.yml` to its `include` list.",
}
_NEXT_STEPS = """
Next, add what your project needs to benchmarks/requirements.txt. Then, in the project's root:
  pytest benchmarks                    measure
  pytest benchmarks --hw-count         count the work, with no GPU
  pytest benchmarks --save-baseline    record what the nights are compared with, on the runner
Commit these files. Pull requests then have their work counted on hosted runners."""
_RUNNERS = "To time them too, commit baselines/ and give a runner of your own each label: {}."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "For any command: `hwbench init --script -- torchrun --nproc-per-node 2 train.py`."
    )
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path(), metavar="DIR", help="the project's root"
    )
    parser.add_argument(
        "--device",
        action="append",
        choices=list(DEVICES.all),
        help="what to benchmark on; can repeat (default: cpu)",
    )
    parser.add_argument(
        "--script",
        nargs="?",
        const="",
        metavar="TRAIN.py",
        help="benchmark this script, or the command after --, and not a small model",
    )
    parser.add_argument("--ci", choices=list(_PIPELINES), default="github")
    parser.add_argument(
        "--count-only", action="store_true", help="leave out the job that needs your own runners"
    )
    parser.add_argument(
        "--workloads", action="store_true", help="also the built-in GPT-2, BERT, ViT and ResNet"
    )


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    end = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_args(words[:end])
    arguments.command = [*filter(None, [arguments.script]), *words[end + 1 :]]
    if arguments.script == "" and not arguments.command:
        parser.error("--script needs a script, or a command after --")
    return arguments


def run(arguments: argparse.Namespace) -> int:
    devices = list(dict.fromkeys(arguments.device or ["cpu"]))
    countable = any(DEVICES[x].can_be_simulated or DEVICES[x].computes_in_caller for x in devices)
    if arguments.count_only and not countable:
        raise HwbenchError(f"--count-only: the work of {', '.join(devices)} can't be counted")
    requirement = _requirement("workloads" if arguments.workloads else "torch")
    templates = Environment(
        loader=PackageLoader(__package__, "starter"),
        undefined=StrictUndefined,
        keep_trailing_newline=True,
        variable_start_string="@{",  # A workflow has braces of its own.
        variable_end_string="}",
        line_statement_prefix="@%",
    )
    templates.globals.update(
        devices=json.dumps(devices),
        script=arguments.command and _script_call(arguments.command, arguments.folder),
        requirement=requirement,
        counts=countable,
        times=not arguments.count_only,
    )

    needs_older_cuda = "v100" in devices and not arguments.count_only
    names = ["conftest.py", "test_training.py", "requirements.txt", "ci.sh"]
    names += ["test_workloads.py"] * arguments.workloads
    names += ["requirements-v100.txt"] * needs_older_cuda
    for name in [*(f"benchmarks/{name}" for name in names), *_PIPELINES[arguments.ci]]:
        path = arguments.folder / name
        if os.path.lexists(path):
            print(f"kept {path}, which was already there. {_IF_KEPT.get(path.name, '')}".strip())
            continue
        is_script = arguments.command and path.name == "test_training.py"
        template = "test_script.py" if is_script else path.name.removeprefix(".")
        write_text(path, templates.get_template(f"{template}.template").render())
        print(f"wrote {path}")

    print(_NEXT_STEPS)
    if not arguments.count_only:
        print(_RUNNERS.format(", ".join(devices)))
    if needs_older_cuda:
        print("On a V100, install benchmarks/requirements-v100.txt: PyPI's torch can't use it.")
    if "file:" in requirement:
        print("benchmarks/requirements.txt names a path of this machine: the runner needs it too.")
    return 0


def _script_call(words: list[str], root: Path) -> str:
    """The arguments of `hwbench.script` that run a command, as Python."""
    if redact_command(words) != words:
        raise HwbenchError("the command holds a secret, which would be committed: use a variable")
    if not root.is_dir():
        raise HwbenchError(f"{root} is not a folder")
    with chdir(root):
        command = TypedCommand.of(words)
        if not (command.is_bare or shutil.which(words[0]) or Path(words[0]).is_file()):
            raise HwbenchError(f"there is no {words[0]} in {Path.cwd()} or on the PATH")
        module = []
        if words[0] == "-m" and command.file:
            module = [f"module={json.dumps(words[1], ensure_ascii=False)}"]
            words = [os.path.relpath(command.file), *words[2:]]
        elif words[0] == "-m":
            words = ["python", *words]
    return ", ".join([*(json.dumps(word, ensure_ascii=False) for word in words), *module])


def _requirement(extra: str) -> str:
    """This very release, from wherever it was installed."""
    distribution, name = metadata.distribution("pytest-hwbench"), f"pytest-hwbench[{extra}]"
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        # The pip that comes with Python 3.11 refuses a repository's URL that has no host.
        url = origin["url"].replace("file:///", "file://localhost/", 1)
        return f"{name} @ {vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{name} @ {origin['url']}" if origin else f"{name}=={distribution.version}"
