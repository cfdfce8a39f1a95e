"""Trainium: what both of its flows need, and the native one."""

from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import torch

from pytest_hwbench.devices.neuron import compiler
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.worker.backend import Backend
from pytest_hwbench.worker.protocol import Job

_INSTALL_CURE = (
    "the package of that name on PyPI is a placeholder: uninstall it, and install torch-neuronx "
    "from AWS's index, https://pip.repos.neuron.amazonaws.com"
)


def set_up_neuron(job: Job, *, xla: bool = False) -> None:
    if not job.command:  # Its keeper has done that.
        compiler.set_variables(job)
    if xla:
        compiler.follow_recipe(job.factory)
    _import_library()
    if xla:
        compiler.guard_cache_locks()


def _import_library() -> None:
    try:
        import_module("torch_neuronx")
    except ImportError as error:
        raise HwbenchError(f"torch_neuronx can't be imported ({error}); {_INSTALL_CURE}") from error


def torch_problems(cores: list[dict[str, Any]]) -> list[str]:
    """Why torch can't use Trainium. No device is opened."""
    if not find_spec("torch_neuronx"):
        return ["torch-neuronx is not installed; install it from AWS's Neuron index"] * bool(cores)
    compiler.put_tools_on_path()
    try:
        _import_library()
    except HwbenchError as error:
        return [str(error)]
    return []


def neuron_versions() -> dict[str, str]:
    wanted = ("torch-neuronx", "neuronx-cc", "libneuronxla")
    return {name: each.version for name in wanted for each in metadata.distributions(name=name)}


class NeuronBackend(Backend):
    """One NeuronCore, through torch's own `neuron` device."""

    process_group = "neuron"

    def __init__(self, job: Job) -> None:
        self._neuron: Any = getattr(torch, "neuron", None)
        if self._neuron is None or not self._neuron.is_available():
            raise HwbenchError(
                "torch can't use the Neuron device. Trn1 needs the XLA flow (torch 2.9 with "
                "torch-xla); the native flow needs Trn2 or later"
            )
        self._library = import_module("torch_neuronx")
        self._metrics = import_module("torch_neuronx.metrics")
        self._metrics.set_enabled(True)
        self.device = torch.device("neuron")

    def compile(self, model: Any) -> Any:
        return torch.compile(model, backend="neuron", dynamic=False)

    def wait(self) -> None:
        self._neuron.synchronize()

    def peak_memory_bytes(self) -> int:
        return int(self._neuron.memory.max_memory_allocated())

    def device_memory_bytes(self) -> int:
        return int(self._neuron.memory.memory_allocated())

    def compilations(self) -> int:
        """Those found on disk count too, since loading one also stalls a step."""
        return int(self._metrics.get_counter_value("CompilationCache.InMemoryMisses") or 0)

    def take_fallbacks(self) -> list[str]:
        names = list(self._library.get_fallback_ops())
        self._library.clear_op_tracking()
        return names

    def versions(self) -> dict[str, str]:
        return neuron_versions()
