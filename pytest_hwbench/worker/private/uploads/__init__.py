"""Hold back what a launch would publish, while its job goes on as if it had.

Every Python process of a launch loads this package, by path and under another name. So it uses only
the standard library and relative imports, and loads a client's patch only with that client.
"""

import json
import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType

from ..addresses import check_address, normalize
from ..imports import when_imported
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
    settings = json.loads(os.environ[_VARIABLE])
    guard = Guard(Path(settings["folder"]), settings["allowed"])
    for name in _PATCHES:
        when_imported(name, lambda client: _patch(client, guard))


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
