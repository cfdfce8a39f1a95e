"""The variables that take experiment trackers offline.

An offline tracker still does its work in the step, so that its cost is still measured.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from .addresses import is_allowed

WANDB_SERVER = "https://api.wandb.ai"

_LOCAL_MODES = {
    "NEPTUNE_MODE": ("debug", "disabled", "read-only"),
    "SWANLAB_MODE": ("disabled", "local"),
    "WANDB_MODE": ("disabled",),
}
"""The modes that already publish nothing. A user who chose one keeps it."""


def offline_variables(
    environ: Mapping[str, str], folder: Path, allowed: Sequence[str]
) -> dict[str, str]:
    """Return the variables to set over the user's, so that trackers write only under `folder`."""

    def is_held_back(server_variable: str, default_server: str) -> bool:
        return not is_allowed(environ.get(server_variable) or default_server, allowed)

    # A tracker that stays online keeps local files too, so every tracker's folders move.
    variables = {
        "CLEARML_CACHE_DIR": str(folder / "clearml"),
        "COMET_OFFLINE_DIRECTORY": str(folder / "comet"),
        "NEPTUNE_DATA_DIRECTORY": str(folder / "neptune"),
        "NEPTUNE_LOG_DIRECTORY": str(folder / "neptune"),
        "SWANLAB_LOG_DIR": str(folder / "swanlab"),
        "TRACKIO_DIR": str(folder / "trackio"),
        "WANDB_CACHE_DIR": str(folder / "wandb-cache"),
        "WANDB_DATA_DIR": str(folder / "wandb-data"),
        "WANDB_DIR": str(folder),  # It adds `wandb` itself.
    }
    if is_held_back("CLEARML_API_HOST", "https://api.clear.ml"):
        variables["CLEARML_OFFLINE_MODE"] = "1"
    if is_held_back("COMET_URL_OVERRIDE", "https://www.comet.com/clientlib"):
        variables["COMET_START_ONLINE"] = "0"
    if is_held_back("DVC_STUDIO_URL", "https://studio.datachain.ai"):
        variables["DVC_STUDIO_OFFLINE"] = "true"
    # Neptune's server is written inside its token, and has no variable.
    if not is_allowed("https://app.neptune.ai", allowed):
        variables["NEPTUNE_MODE"] = "offline"
    if is_held_back("SWANLAB_API_HOST", "https://api.swanlab.cn"):
        variables["SWANLAB_MODE"] = "offline"
    if is_held_back("WANDB_BASE_URL", WANDB_SERVER):
        variables["WANDB_MODE"] = "offline"

    for name, modes in _LOCAL_MODES.items():
        if environ.get(name, "").lower() in modes:
            variables.pop(name, None)
    return variables | _mlflow_variables(environ, folder, allowed)


def mlflow_store(folder: Path) -> str:
    """Return the URI of the files that stand in for MLflow's server."""
    return (folder / "mlflow").absolute().as_uri()


def mlflow_server(uri: str) -> str:
    """Return the address of an MLflow URI, which for Databricks may be only a word."""
    scheme, _, profile = uri.partition("://")
    if scheme in ("databricks", "databricks-uc"):
        # What follows a colon is a prefix for secrets, and would be read as a port.
        return f"databricks://{profile.partition(':')[0] or 'default'}"
    return uri


def _mlflow_variables(
    environ: Mapping[str, str], folder: Path, allowed: Sequence[str]
) -> dict[str, str]:
    variables = {}
    registry = environ.get("MLFLOW_REGISTRY_URI")
    if registry and not is_allowed(mlflow_server(registry), allowed):
        variables["MLFLOW_REGISTRY_URI"] = mlflow_store(folder)
        variables["MLFLOW_ALLOW_FILE_STORE"] = "true"
    if is_allowed(mlflow_server(environ.get("MLFLOW_TRACKING_URI", "")), allowed):
        return variables

    # Files, because SQLite needs packages that mlflow-skinny lacks.
    variables["MLFLOW_TRACKING_URI"] = mlflow_store(folder)
    variables["MLFLOW_ALLOW_FILE_STORE"] = "true"
    # The server's ids mean nothing in an empty store, and MLflow would stop at them.
    if environ.get("MLFLOW_RUN_ID"):
        variables["MLFLOW_RUN_ID"] = ""
    if environ.get("MLFLOW_EXPERIMENT_ID"):
        default_experiment = "0"
        has_name = "MLFLOW_EXPERIMENT_NAME" in environ
        variables["MLFLOW_EXPERIMENT_ID"] = "" if has_name else default_experiment
    return variables
