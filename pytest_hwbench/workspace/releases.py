"""Environments that are this one with other releases of some packages in front of it."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
import venv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from filelock import FileLock
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from pytest_hwbench.cache import cache_folder
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.records.baselines import file_name

_COMPLETE = "complete"
"""This file is written last, and is touched at each use."""
_KEPT_DAYS = 30
_MOST_SCRIPT_BYTES = 2**16
_SHOWN_LINES = 8
_MOST_ROUNDS = 20


@dataclass(frozen=True)
class Environment:
    """A virtual environment in our cache, which finds in the user's whatever it lacks."""

    folder: Path

    @classmethod
    def holding(cls, requirements: Sequence[str]) -> "Environment":
        for text in requirements:
            try:
                Requirement(text)
            except InvalidRequirement:
                raise HwbenchError(f"{text!r} is not a requirement such as NAME==VERSION") from None
        # What pip had to add depends on what was there.
        present = [path.name for site in _sites() for path in sorted(site.glob("*-info"))]
        identity = file_name(sys.prefix, sys.version, *present)[-10:]
        home = cache_folder() / "packages"
        environment = cls(home / file_name(*requirements, identity)[-60:])
        try:
            home.mkdir(parents=True, exist_ok=True)
            with FileLock(home / "lock"):
                if not (environment.folder / _COMPLETE).exists():
                    _forget_unused(home)
                    environment._build(requirements)
                (environment.folder / _COMPLETE).touch()
        except OSError as error:
            raise HwbenchError(f"can't make an environment in {home}: {error}") from None
        return environment

    @classmethod
    def other_than_ours(cls, requirements: Sequence[str]) -> "Environment":
        environment = cls.holding(requirements)
        if not any(environment._site.glob("*-info")):
            raise HwbenchError(
                f"this environment already has {' '.join(requirements)}, so nothing would be "
                "compared. Name the release to compare it with"
            )
        return environment

    @property
    def python(self) -> str:
        return str(self.folder / "bin" / "python")

    @property
    def _site(self) -> Path:
        return Path(sysconfig.get_path("purelib", "venv", {"base": str(self.folder)}))

    def _build(self, requirements: Sequence[str]) -> None:
        print(f"hwbench: installing {' '.join(requirements)}", file=sys.stderr, flush=True)
        venv.create(self.folder, clear=True, symlinks=True)
        # Not plain paths: the user's own .pth files must run too, for editable installs.
        lines = [f"import site; site.addsitedir({str(site)!a})\n" for site in _sites()]
        (self._site / "zz-hwbench-base.pth").write_text("".join(lines))
        if (settings := Path(sys.prefix, "pip.conf")).exists():
            (self.folder / "pip.conf").symlink_to(settings)
        self._copy_scripts()
        try:
            self._install(list(map(Requirement, requirements)))
        except HwbenchError as error:
            shutil.rmtree(self.folder)
            raise HwbenchError(f"{' '.join(requirements)} can't be installed: {error}") from None

    def _install(self, asked: list[Requirement]) -> None:
        """Add what is asked for, and then only what that lacks.

        pip's resolver would also replace whatever disagrees with a new release. For an old
        package's pin of setuptools that is torch, and the comparison would be of two torches.
        """
        needed, fixed = list(asked), {canonicalize_name(each.name) for each in asked}
        for _ in range(_MOST_ROUNDS):
            unmet = {canonicalize_name(each.name) for each in needed if not self._has(each)}
            if unmet:
                words = dict.fromkeys(str(x) for x in needed if canonicalize_name(x.name) in unmet)
                # pip leaves alone what lies outside the environment that it installs into.
                _pip("--python", self.python, "install", "--no-user", "--no-deps", *words)
            found = [x for each in needed for x in self._needs_of(each)]
            found = [x for x in found if canonicalize_name(x.name) not in fixed]
            if set(found) <= set(needed):
                return
            needed = list(dict.fromkeys([*needed, *found]))
        raise HwbenchError("its dependencies did not settle")

    def _has(self, requirement: Requirement) -> bool:
        # Only a package that came from an address is known to be the one that it names.
        sites = [self._site] if requirement.url else [self._site, *_sites()]
        found = _installed(requirement.name, sites)
        return bool(found and requirement.specifier.contains(found.version, prereleases=True))

    def _needs_of(self, requirement: Requirement) -> Iterator[Requirement]:
        """A package that the user's environment has is taken to have what it needs."""
        found = _installed(
            requirement.name, [self._site, *(_sites() if requirement.extras else ())]
        )
        for text in (found.requires if found else None) or ():
            with suppress(InvalidRequirement):
                # Older packages wrote `>=1.7.*`, which is no longer valid.
                need = Requirement(re.sub(r"([<>]=? *[\d.]+)\.\*", r"\1", text))
                extras = ["", *requirement.extras]
                if not need.marker or any(need.marker.evaluate({"extra": x}) for x in extras):
                    need.marker = None
                    yield need

    def _copy_scripts(self) -> None:
        """A program such as torchrun names its Python, and would leave this environment."""
        ours, theirs = Path(sys.executable).parent, self.folder / "bin"
        for script in ours.iterdir():
            is_small = script.is_file() and script.stat().st_size < _MOST_SCRIPT_BYTES
            text = script.read_bytes() if is_small and not (theirs / script.name).exists() else b""
            if text.startswith(b"#!") and bytes(ours / "python") in text[:1024]:
                path = re.escape(bytes(ours / "python")) + rb"[\d.]*"
                moved = re.sub(path, lambda _: os.fsencode(self.python), text, count=1)
                (theirs / script.name).write_bytes(moved)
                (theirs / script.name).chmod(0o755)


def releases_of(name: str) -> list[str]:
    """Those that the user's index has for this Python, oldest first, without pre-releases."""
    try:
        listing = _pip("index", "versions", "--", name)
    except HwbenchError as error:
        raise HwbenchError(f"can't list the releases of {name}: {error}") from None
    return listing.partition("Available versions: ")[2].partition("\n")[0].split(", ")[::-1]


def _pip(*arguments: str) -> str:
    # These would send an install somewhere else.
    environ = {k: v for k, v in os.environ.items() if k not in ("PIP_TARGET", "PIP_PREFIX")}
    done = subprocess.run(
        [
            sys.executable,
            "-P",
            "-m",
            "pip",
            "--disable-pip-version-check",
            "--no-input",
            *arguments,
        ],
        env=environ,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        lines = [x for x in done.stderr.splitlines() if x.strip() and not x.startswith("WARNING")]
        cause = next((x for x in reversed(lines) if x.lower().startswith("error")), "pip failed")
        raise HwbenchError(
            "\n  ".join([cause, *(x[:300] for x in lines[-_SHOWN_LINES:] if x != cause)])
        )
    return done.stdout


def _installed(name: str, sites: list[Path]) -> metadata.Distribution | None:
    # Not `metadata.distributions`, which remembers a folder's listing.
    for folder in (each for site in sites for each in site.glob("*-info")):
        if canonicalize_name(folder.stem.partition("-")[0]) == canonicalize_name(name):
            return metadata.Distribution.at(folder)
    return None


def _sites() -> list[Path]:
    return [Path(entry) for entry in sys.path if entry.endswith("-packages")]


def _forget_unused(home: Path) -> None:
    for mark in home.glob(f"*/{_COMPLETE}"):
        if time.time() - mark.stat().st_mtime > _KEPT_DAYS * 86400:
            shutil.rmtree(mark.parent)
