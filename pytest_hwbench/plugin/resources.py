"""What a run opens on first use, and closes when pytest ends. Every pytest run loads this."""

import os
import shlex
import sys
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_hwbench.options import Options

if TYPE_CHECKING:
    from pytest_hwbench.engine.hosts import Hosts
    from pytest_hwbench.workspace.checkout import Checkout
    from pytest_hwbench.workspace.git import Revision
    from pytest_hwbench.workspace.side import Interpreter


class Machines(ExitStack):
    """The engine's hosts, as the options describe them."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options

    @cached_property
    def hosts(self) -> "Hosts":
        from pytest_hwbench.engine.hosts import Hosts, HostSettings

        options = self._options
        settings = HostSettings(
            threads=options.threads,
            cards=options.cards,
            simulate=options.simulate,
            nodes=options.hosts or (),
            launcher=options.launcher,
            count=options.count,
        )
        return self.enter_context(Hosts(settings))


class Repository(ExitStack):
    """The project's git repository, and the one other ref that a run looks at."""

    def __init__(self, config: pytest.Config, options: Options) -> None:
        super().__init__()
        self._config = config
        self._options = options
        # As pytest started, before any test's fixtures changed them.
        self._environ = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_XDIST")}
        self._import_path = list(sys.path)
        self._added_options = self._environ.pop("PYTEST_ADDOPTS", "")

    @cached_property
    def commit(self) -> str | None:
        from pytest_hwbench.workspace import git

        return git.current_commit(self._options.root)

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
        return [*shlex.split(self._added_options), *self._config.invocation_params.args]

    def ref_interpreter(self) -> "Interpreter":
        start = self._config.invocation_params.dir
        return self.checkout.interpreter(start, self._environ, self._import_path)

    def baseline_dir(self) -> Path:
        """Where a comparison reads its baselines."""
        options = self._options
        if not options.baseline_ref or options.approve_edits:
            return options.baseline_dir
        return self.checkout.moved(options.baseline_dir)
