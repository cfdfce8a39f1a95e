"""Keeping a repository's place on disk out of its cases' ids. Every pytest run loads this.

A parameter such as `str(HERE / "small.yaml")` would otherwise give a case another id in every
clone, and in the checkout of another ref.
"""

import os
import re
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pytest


def name_in_file(item: pytest.Item) -> str:
    """A node id without its file, and without what xdist may add to it."""
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return "::".join([*classes, item.name])


def is_case(item: pytest.Item) -> bool:
    if "hwbench" not in getattr(item, "fixturenames", ()):
        return False
    from pytest_hwbench.plugin.matrix import parameters_of

    return parameters_of(item) is not None


class CaseIds:
    """Gives cases their ids, with any path in them written from the top of the repository."""

    def __init__(self, root: Path, baseline_dir: Callable[[], Path] | None) -> None:
        """`baseline_dir` finds the baselines that the run compares with, if it does."""
        self._baseline_dir = baseline_dir
        self._root = root
        self._in_benchmark = False
        self._absolute: dict[tuple[Path, str, str], str] = {}

    def relative_id(self, item: pytest.Item) -> str:
        file = Path(os.path.relpath(item.path, self._root)).as_posix()
        return f"{file}::{name_in_file(item)}"

    def case_id(self, item: pytest.Item) -> str:
        """The relative id, unless the case's only baselines have its paths in full."""
        relative = self.relative_id(item)
        absolute = self._absolute_id(relative, item)
        if absolute == relative or not self._baseline_dir:
            return relative
        from pytest_hwbench.records.baselines import BaselineStore

        store = BaselineStore(self._baseline_dir())
        return absolute if store.keys_of(absolute) and not store.keys_of(relative) else relative

    def _absolute_id(self, case_id: str, item: pytest.Item) -> str:
        """A case's id with its paths in full, as older baselines have it."""
        if not isinstance(item, pytest.Function):
            return case_id
        relative = item.callspec.id
        absolute = self._absolute.get((item.path, item.originalname, relative), relative)
        return case_id.replace(f"[{relative}]", f"[{absolute}]")

    @pytest.hookimpl(wrapper=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None, None, None]:
        if "hwbench" not in metafunc.fixturenames:
            return (yield)
        self._in_benchmark = True
        try:
            yield
        finally:
            self._in_benchmark = False
        # No hook sees the ids that a test gives itself, as with `ids=str`.
        calls, test = metafunc._calls, metafunc.definition
        taken = {call.id for call in calls}
        for index, call in enumerate(calls):
            renamed = replace(call, _idlist=[self._relative(part) for part in call._idlist])
            if renamed.id not in taken:
                calls[index] = renamed
                self._absolute[test.path, test.name, renamed.id] = call.id
        return None

    @pytest.hookimpl(trylast=True)
    def pytest_make_parametrize_id(self, val: object) -> str | None:
        """pytest numbers a long string, and a path may be long in only one of two checkouts."""
        if self._in_benchmark and isinstance(val, str) and val.startswith("/"):
            return text if self._relative(text := _escaped(val)) != text else None
        return None

    def _relative(self, text: str) -> str:
        return self._top.sub(lambda match: "" if match["inside"] else ".", text)

    @cached_property
    def _top(self) -> re.Pattern[str]:
        folders = [self._root, *self._root.parents[:-1]]
        tops = (x for x in folders if os.path.lexists(x / ".git"))
        top = next(tops, self._root)
        spellings = sorted({_escaped(str(x)) for x in (top, top.resolve())}, key=len, reverse=True)
        names = "|".join(map(re.escape, spellings))
        return re.compile(rf"(?<![\w.])(?:{names})(?:(?P<inside>/(?=.))|/?$)")


def _escaped(text: str) -> str:
    """As pytest writes a string in an id."""
    return text.encode("unicode_escape").decode("ascii")
