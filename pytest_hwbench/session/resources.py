"""What a run opens on first use, and closes at its end. Every pytest run loads this."""

import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.options import Options

if TYPE_CHECKING:
    from pytest_hwbench.engine.hosts import Hosts, HostSettings
    from pytest_hwbench.workspace.checkout import Checkout
    from pytest_hwbench.workspace.git import Revision
    from pytest_hwbench.workspace.side import Interpreter


def host_settings(options: Options) -> "HostSettings":
    from pytest_hwbench.engine.hosts import HostSettings

    return HostSettings(
        threads=options.threads,
        cards=options.cards,
        simulate=options.simulate,
        nodes=options.hosts or (),
        launcher=options.launcher,
        count=options.count,
    )


class Machines(ExitStack):
    """The engine's hosts, as the options describe them."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options

    @cached_property
    def hosts(self) -> "Hosts":
        from pytest_hwbench.engine.hosts import Hosts

        return self.enter_context(Hosts(host_settings(self._options)))

    def check(self) -> None:
        """Refuse wrong or absent hardware before any case runs."""
        if self._options.simulate or self._options.cards:
            self.hosts.machine  # noqa: B018 - it raises for a wrong value
        for count, device in self._options.require:
            try:
                self.hosts.machine.pool(device, count)
            except HwbenchError as error:
                raise HwbenchError(f"--hw-require {count}x{device}: {error}") from None


class Repository(ExitStack):
    """The project's git repository, and one other ref that a run looks at."""

    def __init__(self, options: Options, start: Path, arguments: Sequence[str] = ()) -> None:
        """`start` is the working folder, and `arguments` are pytest's."""
        super().__init__()
        self._start = start
        self._arguments = arguments
        self._options = options
        self._at_commits: dict[str, Repository] = {}
        # As pytest started, before any test's fixtures changed them.
        self._environ = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_XDIST")}
        self._import_path = list(sys.path)
        self._added_options = self._environ.pop("PYTEST_ADDOPTS", "")

    def check(self) -> None:
        """Refuse a ref or a release that can't be found before any case runs."""
        options = self._options
        if options.compare_packages:
            self.other_python  # noqa: B018 - it raises for a release that can't be installed
        if not (options.compare_ref or options.baseline_ref):
            return
        flag = "--compare-ref" if options.compare_ref else "--hw-baseline-ref"
        try:
            tree = self.revision.tree
        except HwbenchError as error:
            raise HwbenchError(f"{flag}: {error}") from None
        folder = options.baseline_dir.resolve()
        if options.baseline_ref and not folder.is_relative_to(tree):
            raise HwbenchError(f"{flag}: {folder} is not in the repository at {tree}")

    @cached_property
    def commit(self) -> str | None:
        from pytest_hwbench.workspace import git

        return git.current_commit(self._options.root, apart_from=self._options.baseline_dir)

    @cached_property
    def other_python(self) -> str | None:
        """The other side's interpreter, if it has one of its own."""
        if not self._options.compare_packages:
            return self._options.compare_python
        from pytest_hwbench.workspace.releases import Environment

        try:
            return Environment.other_than_ours(self._options.compare_packages).python
        except HwbenchError as error:
            raise HwbenchError(f"--compare-package: {error}") from None

    def at(self, commit: str | None) -> "Repository":
        """The same, with a baseline's commit as its other ref. An error says how to mend it."""
        from pytest_hwbench.workspace import git

        revision = git.recorded_revision(self._options.root, commit)
        if revision.commit not in self._at_commits:
            other = self.enter_context(Repository(self._options, self._start, self._arguments))
            other._environ, other._import_path = self._environ, self._import_path
            other._added_options = self._added_options
            other.revision, other.ref_label = revision, "the baseline's commit"
            self._at_commits[revision.commit] = other
        return self._at_commits[revision.commit]

    @cached_property
    def revision(self) -> "Revision":
        from pytest_hwbench.workspace import git

        options = self._options
        return git.resolve(options.root, options.compare_ref or options.baseline_ref or "HEAD")

    @cached_property
    def checkout(self) -> "Checkout":
        from pytest_hwbench.workspace.checkout import Checkout

        given = [self._options.data, *self._options.writable]
        shared = [Path(path) for path in given if path.startswith("/")]
        return self.enter_context(Checkout.of(self.revision, shared))

    @property
    def command_line(self) -> list[str]:
        """All the arguments of this pytest, for one in the checkout to choose from."""
        return [*shlex.split(self._added_options), *self._arguments]

    def ref_interpreter(self) -> "Interpreter":
        return self.checkout.interpreter(self._start, self._environ, self._import_path)

    @cached_property
    def ref_label(self) -> str:
        return f"{self._options.compare_ref} ({self.revision.commit[:7]})"

    def ref_has(self, file: Path) -> bool:
        """Whether the ref has a case's file."""
        theirs = self.checkout.moved(file)
        if not theirs.is_relative_to(self.checkout.folder):
            raise HwbenchError(
                f"--compare-ref: {file} is not in the repository at {self.checkout.tree}"
            )
        return theirs.exists()

    def baseline_dir(self) -> Path:
        """Where a comparison reads its baselines."""
        options = self._options
        if not options.baseline_ref or options.approve_edits:
            return options.baseline_dir
        return self.checkout.moved(options.baseline_dir)
