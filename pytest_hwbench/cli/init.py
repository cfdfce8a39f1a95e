"""Write a starter benchmark, and a GitHub workflow that gates on it."""

import argparse
import json
import os
import re
from importlib import metadata
from importlib.resources import files
from pathlib import Path

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.records.files import write_text
from pytest_hwbench.registry.devices import DEVICES

_TIMING_JOB = "\n  # This times the cases"
_NEXT_STEPS = """
Next, in the project's root:
  pytest benchmarks                    measure
  pytest benchmarks --hw-count         count the work, with no GPU
  pytest benchmarks --save-baseline    record what the nights are compared with, on the runner
Commit these files. Pull requests then have their work counted on GitHub's own runners."""
_RUNNERS = "To time them too, commit baselines/ and give a self-hosted runner each label: {}."


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
        "--script", type=Path, metavar="TRAIN.py", help="benchmark this script, not a small model"
    )
    parser.add_argument(
        "--count-only", action="store_true", help="leave out the job that needs your own runners"
    )
    parser.add_argument(
        "--workloads", action="store_true", help="also the built-in GPT-2, BERT, ViT and ResNet"
    )


def run(arguments: argparse.Namespace) -> int:
    devices = list(dict.fromkeys(arguments.device or ["cpu"]))
    requirement = _requirement("workloads" if arguments.workloads else "torch")
    script = arguments.script
    if script and not (arguments.folder / script).is_file():
        raise HwbenchError(f"--script: there is no {script} in {arguments.folder.absolute()}")
    countable = any(DEVICES[x].can_be_simulated or DEVICES[x].computes_in_caller for x in devices)
    if arguments.count_only and not countable:
        raise HwbenchError(f"--count-only: the work of {', '.join(devices)} can't be counted")
    needs_older_cuda = "v100" in devices and not arguments.count_only
    names = [
        "benchmarks/conftest.py",
        "benchmarks/test_training.py",
        *(["benchmarks/test_workloads.py"] if arguments.workloads else []),
        "benchmarks/requirements.txt",
        *(["benchmarks/requirements-v100.txt"] if needs_older_cuda else []),
        ".github/workflows/hwbench.yml",
    ]
    for path in (arguments.folder / name for name in names):
        if os.path.lexists(path):
            print(f"kept {path}, which was already there")
            if path.name == "conftest.py":
                print("  If benchmarks can't import your project, set `pythonpath = .` for pytest.")
            continue
        name = "test_script.py" if script and path.name == "test_training.py" else path.name
        text = files(__package__).joinpath("starter", f"{name}.template").read_text("utf-8")
        if arguments.count_only and path.suffix == ".yml":
            text = re.sub(
                r"  schedule:.*?dispatch:\n", "", text.partition(_TIMING_JOB)[0], flags=re.S
            )
        elif not countable:
            text = re.sub(r"  # This needs no GPU.*?\n\n", "", text, count=1, flags=re.S)
        text = text.replace("@{devices}", json.dumps(devices))
        text = text.replace("@{script}", json.dumps(str(script), ensure_ascii=False))
        write_text(path, text.replace("@{requirement}", requirement))
        print(f"wrote {path}")
    print(_NEXT_STEPS)
    if not arguments.count_only:
        print(_RUNNERS.format(", ".join(devices)))
    if needs_older_cuda:
        print(
            "On a V100, install benchmarks/requirements-v100.txt: PyPI's torch lacks its kernels."
        )
    if "file:" in requirement:
        print("benchmarks/requirements.txt names a path of this machine: the runner needs it too.")
    return 0


def _requirement(extra: str) -> str:
    """This very release, from wherever it was installed."""
    distribution, name = metadata.distribution("pytest-hwbench"), f"pytest-hwbench[{extra}]"
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        # The pip that comes with Python 3.11 refuses a repository's URL that has no host.
        url = origin["url"].replace("file:///", "file://localhost/", 1)
        return f"{name} @ {vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{name} @ {origin['url']}" if origin else f"{name}=={distribution.version}"
