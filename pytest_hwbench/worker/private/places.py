"""The caches that libraries keep: which stay real in a launch, and which are private."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

COMPILE_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_NEURON_CACHES = (
    "NEURON_COMPILE_CACHE_URL",
    "TORCH_NEURONX_HLO_CACHE_DIR",
    "TORCH_NEURONX_NEFF_CACHE_DIR",
)
_OTHER_CACHES = (
    "CUDA_CACHE_PATH",
    "HF_DATASETS_CACHE",
    "HF_EVALUATE_CACHE",
    "HF_HOME",
    "HF_METRICS_CACHE",
    "HF_MODULES_CACHE",
    "MPLCONFIGDIR",
    "TORCH_EXTENSIONS_DIR",
    "TORCH_HOME",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "XDG_STATE_HOME",
)
CACHE_VARIABLES = (*COMPILE_CACHES, *_OTHER_CACHES)


class Places:
    """Where an environment's libraries keep their files."""

    def __init__(self, environ: Mapping[str, str], start: Path) -> None:
        self._environ = environ
        self._start = start
        self.home = self._named("HOME") or Path.home().resolve()
        self._cache = self._named("XDG_CACHE_HOME") or self.home / ".cache"
        self._hugging_face = self._named("HF_HOME") or self._cache / "huggingface"

    def downloads(self) -> list[Path]:
        """Those of Hugging Face's hub and torch's. They stay real, so that each is made once."""
        hub = self._named("HF_HUB_CACHE") or self._named("HUGGINGFACE_HUB_CACHE")
        torch = self._named("TORCH_HOME") or self._cache / "torch"
        return [(hub or self._hugging_face / "hub").resolve(), (torch / "hub").resolve()]

    def neuron_caches(self) -> list[Path]:
        """Those that the user has named. The default is in our own cache."""
        return self._all_named(*_NEURON_CACHES)

    def compile_caches(self) -> list[Path]:
        """Those that the user has named, and the usual ones that there are."""
        usual = [self._cache / "torch_extensions", self.home / ".triton", self.home / ".nv"]
        named = self._all_named(*COMPILE_CACHES, "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")
        return [*named, *(path.resolve() for path in usual if path.exists())]

    def private_caches(self) -> list[Path]:
        """What a mirror must copy for libraries to work, from the outside in."""
        usual = [self._cache, self._hugging_face, self._hugging_face / "datasets"]
        usual += [self.home / name for name in (".config", ".local", ".triton", ".nv")]
        return sorted({*(path.resolve() for path in usual), *self._all_named(*CACHE_VARIABLES)})

    def state_of_downloads(self) -> set[str]:
        """It changes when a file is downloaded, and not when one is only looked up."""
        hub, torch = self.downloads()
        found: set[str] = set()
        with suppress(OSError):
            for folder in [*hub.glob("*/blobs"), torch, torch / "checkpoints"]:
                found.update(map(str, folder.glob("*")))
        return found

    def named(self, *names: str) -> dict[str, Path]:
        """The folders in those of some variables that are set."""
        paths = {name: self._named(name) for name in names}
        return {name: path for name, path in paths.items() if path}

    def _all_named(self, *names: str) -> list[Path]:
        return list(self.named(*names).values())

    def _named(self, name: str) -> Path | None:
        value = self._environ.get(name)
        if not value or "://" in value:
            return None
        return (self._start / os.path.expanduser(value)).resolve()  # noqa: PTH111 - never raises
