"""Acting on a module as soon as a job imports it, without importing it."""

import sys
from _thread import get_ident
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[Any], object]


def when_imported(name: str, action: Action) -> None:
    """Call `action` with a module once it has run, which may be now."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    _finder.actions.setdefault(name, []).append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    """Lets the other finders find a module, and wraps the loader that they give."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Action]] = {}
        self._searches: set[tuple[int, str]] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # The finder of another ref asks all the others too, and so comes back here.
        search = (get_ident(), name)
        if name not in self.actions or search in self._searches:
            return None
        self._searches.add(search)
        try:
            for finder in sys.meta_path:
                spec = finder.find_spec(name, path, target)
                if spec is not None and spec.loader is not None:
                    loader: Any = _Loader(spec.loader, self.actions[name])
                    spec.loader = loader
                    return spec
            return None
        finally:
            self._searches.remove(search)


class _Loader:
    """Runs a module, and then the actions that wait for it."""

    def __init__(self, loader: Any, actions: list[Action]) -> None:
        self._loader = loader
        self._actions = actions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in self._actions:
            action(module)


_finder = _Finder()
