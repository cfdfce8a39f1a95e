"""Run shell commands with the files that launches get, and with no torch."""

import argparse
import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pytest_hwbench import Case
from pytest_hwbench.worker.protocol import Command, Factory, Job
from pytest_hwbench.workspace import git
from pytest_hwbench.workspace.checkout import Checkout
from pytest_hwbench.workspace.private_files import PrivateFiles
from pytest_hwbench.workspace.side import Interpreter, Side

parser = argparse.ArgumentParser()
parser.add_argument("--ref")
parser.add_argument("--writable", action="append", default=[])
parser.add_argument("--argument", action="append", default=[])
parser.add_argument("--factory", action="store_true")
parser.add_argument("commands", nargs="+")
given = parser.parse_args()

with ExitStack() as stack:
    interpreter = Interpreter.here()
    if given.ref:
        revision = git.resolve(Path.cwd(), given.ref)
        checkout = stack.enter_context(Checkout.of(revision, map(Path, given.writable)))
        interpreter = checkout.interpreter(Path.cwd(), os.environ, [])
    job = Job(case=Case(), command=Command(words=given.argument))
    if given.factory:
        factory = Factory(module="train", name="build", file=str(Path("train.py").absolute()))
        job = Job(case=Case(), factory=factory)
    side = Side(interpreter=replace(interpreter, writable=tuple(given.writable)), job=job)
    files = stack.enter_context(PrivateFiles(side))
    for command in given.commands:
        with files.launch(job) as launched:
            subprocess.run(
                ["sh", "-c", command, "sh", *(launched.command.words if launched.command else ())],
                cwd=files.interpreter.cwd,
                env=files.interpreter.environ,
                stderr=sys.stdout,
                preexec_fn=lambda job=launched: job.view.enter(Path(job.folder, "view")),
            )
