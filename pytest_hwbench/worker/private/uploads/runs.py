"""Keep W&B and MLflow offline when the script overrides their variables."""

import fcntl
import os
from functools import wraps
from typing import Any

from ..trackers import WANDB_SERVER, mlflow_server, mlflow_store
from .guard import Guard

_WANDB_ONLINE_MODES = ("online", "run", "shared")


def patch_wandb(module: Any, guard: Guard) -> None:
    init = module.init

    @wraps(init)
    def init_offline(*arguments: Any, **keywords: Any) -> Any:
        settings = keywords.get("settings")
        server = _given(settings, "base_url") or os.environ.get("WANDB_BASE_URL") or WANDB_SERVER
        if guard.allows(server):
            return init(*arguments, **keywords)

        mode = keywords.get("mode") or _given(settings, "mode") or os.environ.get("WANDB_MODE")
        if not mode or mode in _WANDB_ONLINE_MODES:
            guard.record(server)
        # Passed even if it seems set: this argument outranks every other source of the mode.
        keywords["mode"] = "disabled" if mode == "disabled" else "offline"
        return init(*arguments, **keywords)

    module.init = init_offline


def _given(settings: Any, name: str) -> Any:
    """Return a W&B setting if the script gave it, and None if it is only the default."""
    if isinstance(settings, dict):
        return settings.get(name)
    if name in getattr(settings, "model_fields_set", ()):
        return getattr(settings, name)
    return None


def patch_mlflow(module: Any, guard: Guard) -> None:
    """Swap the store, which every client of runs and of the model registry gets from here."""
    get_store_builder = module.StoreRegistry.get_store_builder
    offline_uri = mlflow_store(guard.folder)

    @wraps(get_store_builder)
    def get_offline_builder(registry: Any, store_uri: str) -> Any:
        if store_uri != offline_uri:
            server = mlflow_server(str(store_uri))
            scheme, colon, _ = server.partition(":")
            # A store in files is as private as the launch's other files.
            is_local = not colon or "/" in scheme or scheme.partition("+")[0] in ("file", "sqlite")
            if is_local or guard.allows(server):
                return get_store_builder(registry, store_uri)
            guard.record(server)

        def build(**_: Any) -> Any:
            os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
            # Ranks start together, and one must not find the store half made by another.
            with (guard.folder / "mlflow.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                store = get_store_builder(registry, offline_uri)(store_uri=offline_uri)
            if hasattr(store, "create_experiment"):
                _stand_in_for_server(store)
            return store

        return build

    module.StoreRegistry.get_store_builder = get_offline_builder


def _stand_in_for_server(store: Any) -> None:
    create_experiment = store.create_experiment
    get_experiment = store.get_experiment

    def create_with_local_artifacts(
        name: str, artifact_location: str | None = None, tags: Any = None
    ) -> Any:
        # The location may be any remote storage, and artifacts go there without the store.
        return create_experiment(name, None, tags)

    def get_or_create(experiment_id: str | None) -> Any:
        # A script may know an experiment by the id that it has on the server.
        is_number = str(experiment_id).isdigit()
        if is_number and not store._has_experiment(str(experiment_id)):
            store._create_experiment_with_id(f"id-{experiment_id}", str(experiment_id), None, None)
        return get_experiment(experiment_id)

    store.create_experiment = create_with_local_artifacts
    store.get_experiment = get_or_create
