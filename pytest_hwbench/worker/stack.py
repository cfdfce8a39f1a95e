"""The software that a worker really runs on."""

import platform
import sys

from pytest_hwbench.worker.backends import Backend

_LIBRARIES = ("torch", "torchvision", "transformers", "datasets", "numpy", "triton", "PIL")


def describe_stack(backend: Backend) -> dict[str, str]:
    loaded = {name: sys.modules[name] for name in _LIBRARIES if name in sys.modules}
    return {
        "python": platform.python_version(),
        **{name: str(getattr(module, "__version__", "")) for name, module in loaded.items()},
        **backend.versions(),
    }
