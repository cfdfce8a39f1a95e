"""A stand-in for the native flow of torch-neuronx 2.14, with its names and its rules.

Its `neuron` device trains with real values, which are CPU memory under another label.
"""

from pytest_hwbench.worker import probes
from torch_neuronx import device, group, runtime

device.install()
group.install()
probes._GPU = probes._CPU  # A chip's would take minutes here.


def autoload():
    """torch calls this as it is imported, unless TORCH_DEVICE_BACKEND_AUTOLOAD is 0."""


def get_fallback_ops():
    return sorted(runtime.fallbacks)


def clear_op_tracking():
    runtime.fallbacks.clear()
