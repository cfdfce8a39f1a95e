"""The software and the settings that a worker really runs with."""

import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import attrgetter

import torch

from pytest_hwbench.worker import packages, reads
from pytest_hwbench.worker.backend import Backend
from pytest_hwbench.worker.frames import own_path
from pytest_hwbench.worker.protocol import Loaded

# Whole names, never prefixes: any other variable may hold a secret.
RECORDED_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "COLLECTIVE_BUCKETSIZE_IN_MB",
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "FI_PROVIDER",
    "KMP_AFFINITY",
    "KMP_BLOCKTIME",
    "MALLOC_MMAP_THRESHOLD_",
    "MALLOC_TOP_PAD_",
    "MALLOC_TRIM_THRESHOLD_",
    "NCCL_ALGO",
    "NCCL_BUFFSIZE",
    "NCCL_DEBUG",
    "NCCL_IB_DISABLE",
    "NCCL_NET_GDR_LEVEL",
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_PROTO",
    "NCCL_SHM_DISABLE",
    "NEURON_CC_FLAGS",
    "NEURON_COMPILER_OPT_LEVEL",
    "NEURON_LAUNCH_BLOCKING",
    "NEURON_LOGICAL_NC_CONFIG",
    "NEURON_RT_STOCHASTIC_ROUNDING_EN",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_PROC_BIND",
    "OMP_WAIT_POLICY",
    "ONEDNN_MAX_CPU_ISA",
    "PJRT_DEVICE",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "TORCHDYNAMO_DISABLE",
    "TORCHINDUCTOR_MAX_AUTOTUNE",
    "TORCH_COMPILE_DISABLE",
    "TORCH_DISTRIBUTED_DEBUG",
    "TORCH_NCCL_BLOCKING_WAIT",
    "TORCH_NEURONX_ENABLE_CONCATENATION",
    "TORCH_NEURONX_ENABLE_HOST_CC",
    "TORCH_NEURONX_ENABLE_STREAMS",
    "TORCH_NEURONX_MODULE_AUTO_COMPILE",
    "XLA_DOWNCAST_BF16",
    "XLA_FLAGS",
    "XLA_USE_BF16",
)

# A variable that a baseline lacks reads as unset, and a part of the stack that it lacks as unknown.
# Some baselines lack these whether they were set or not, so they are recorded in the stack.
STACK_VARIABLES = ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "XLA_DISABLE_FUNCTIONALIZATION")


_SWITCHES: dict[str, Callable[[], object]] = {
    "torch.autograd.set_detect_anomaly": torch.is_anomaly_enabled,
    "torch.use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
    "torch.set_float32_matmul_precision": torch.get_float32_matmul_precision,
    "torch.set_num_interop_threads": torch.get_num_interop_threads,
    **{
        f"torch.backends.cuda.enable_{name}_sdp": getattr(
            torch.backends.cuda, f"{name}_sdp_enabled"
        )
        for name in ("flash", "mem_efficient", "cudnn", "math")
    },
    **{
        f"torch.backends.{name}": partial(attrgetter(name), torch.backends)
        for name in (
            *("cuda.matmul.fp32_precision", "cudnn.conv.fp32_precision"),
            *("cudnn.benchmark", "cudnn.deterministic", "cudnn.enabled", "mkldnn.enabled"),
        )
    },
}


def describe_loaded(backend: Backend) -> Loaded:
    """The stack has the version of every library that is loaded, and a few of their settings."""
    found = list(packages.imported())
    settings = {
        name: os.environ.get(name, "unset")
        for name in (*STACK_VARIABLES, *backend.settings)
        if name in os.environ or name in backend.settings
    }
    versions = {each.name: each.version for each in found}
    return Loaded(
        stack={"python": platform.python_version(), **backend.versions(), **versions, **settings},
        distributions={
            x.name: x.distribution for x in found if x.distribution != packages.normalized(x.name)
        },
        sites={each.name: each.site for each in found},
        files=sorted({*_own_modules(), *reads.files_read()}),
    )


def _own_modules() -> Iterator[str]:
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__")
        top = name.partition(".")[0]
        is_ours = top == "pytest_hwbench" and ".workloads" not in name
        may_be_own = name == "__main__" or not (is_ours or top in sys.stdlib_module_names)
        if may_be_own and isinstance(file, str) and (path := own_path(file)):
            yield path


def describe_switches() -> dict[str, str]:
    """torch's global settings, by the names that set them."""
    found = {}
    for name, read in _SWITCHES.items():
        # torch refuses to say if a job has mixed its older and newer ways to set a precision.
        with suppress(AttributeError, RuntimeError):
            found[name] = str(read())
    return found


def describe_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in RECORDED_VARIABLES if name in os.environ}
