"""Hold back what a launch would publish, while its job goes on as if it had.

Every Python process of a launch loads this package, by path and under another name. So it uses only
the standard library and relative imports, and loads a client's patch only with that client.
"""

import json
import os
import sys
import threading
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from ..addresses import check_address, normalize
from .guard import Guard, held_back

__all__ = ["check_address", "held_back", "install", "variables"]

_VARIABLE = "HWBENCH_UPLOADS"
_PATCHES = {
    "aiobotocore.client": ("s3", "patch_aiobotocore"),
    "boto3.crt": ("s3", "patch_boto3_crt"),
    "botocore.client": ("s3", "patch_botocore"),
    "huggingface_hub.utils._http": ("hub", "patch_http"),
    "huggingface_hub.utils._xet": ("hub", "patch_xet"),
    "mlflow.tracking.registry": ("runs", "patch_mlflow"),
    "s3transfer.crt": ("s3", "patch_crt"),
    "wandb.sdk.wandb_init": ("runs", "patch_wandb"),
}
"""For a client's module, the module here and the function in it that patch it."""


def variables(folder: Path, allowed: Sequence[str]) -> dict[str, str]:
    """Return the variables that `install` reads."""
    settings = {"folder": str(folder.absolute()), "allowed": list(map(normalize, allowed))}
    return {_VARIABLE: json.dumps(settings)}


def install() -> None:
    """Patch each client when it is imported. Does nothing outside a launch."""
    if not os.environ.get(_VARIABLE):
        return
    # By a mark and not by class, since this package may be loaded under two names.
    if any(hasattr(finder, "holds_back_uploads") for finder in sys.meta_path):
        return
    settings = json.loads(os.environ[_VARIABLE])
    guard = Guard(Path(settings["folder"]), settings["allowed"])
    sys.meta_path.insert(0, _PatchingFinder(guard))
    # A .pth file may have imported a client already.
    for name in _PATCHES.keys() & sys.modules.keys():
        _patch(sys.modules[name], guard)


def _patch(client: ModuleType, guard: Guard) -> None:
    module_name, function_name = _PATCHES[client.__name__]
    patch = getattr(import_module(f".{module_name}", __name__), function_name)
    try:
        patch(client, guard)
    except AttributeError as error:
        # Not ImportError, which a job may take to mean that the client is optional and absent.
        raise RuntimeError(
            f"hwbench can't hold back what this version of {client.__name__} would publish"
        ) from error


class _PatchingFinder:
    """Lets the other finders find a client's module, and has it patched once it has run."""

    holds_back_uploads = True

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._searches: set[tuple[int, str]] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _PATCHES:
            return None
        # The finder of another ref asks all the others too, and so comes back here.
        search = (threading.get_ident(), name)
        if search in self._searches:
            return None

        self._searches.add(search)
        try:
            for finder in sys.meta_path:
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    loader: Any = _PatchingLoader(spec.loader, self._guard)
                    spec.loader = loader
                    return spec
            return None
        finally:
            self._searches.remove(search)


class _PatchingLoader:
    def __init__(self, loader: Any, guard: Guard) -> None:
        self._loader = loader
        self._guard = guard

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _patch(module, self._guard)
